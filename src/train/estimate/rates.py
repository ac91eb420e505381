"""What a GPU and its links deliver: the hardware's peaks, times the efficiencies of `plan.efficiencies`."""

import math
from dataclasses import dataclass, fields

from train.config.schema import Hardware
from train.job import Job

# These three are allowances, not measurements.
_COLLECTIVE_SECONDS = {"nvlink": 15e-6, "network": 40e-6}  # The latency of one, however small.
_HOST_GB_S = {"pcie": 45, "c2c": 150}  # One way. A rack-scale system has a coherent link to its CPU.
_ATTENTION_GAIN = 1.25  # The most that FP8 speeds attention up, since the softmax is no faster.
_STREAMING = 0.85  # Of the memory bandwidth, as our kernels reach it in a profile on an H100.

_STAND_INS = ((10.3, "gb300"), (10.0, "b200"), (0.0, "h100"))  # By the least compute capability.


@dataclass(frozen=True)
class Efficiency:
    """The shares of its peaks that a GPU reaches. `conf/plan/default.yaml` explains each."""

    gemm: float
    narrow: float
    blocks: float
    attention: float
    memory: float
    scan: float
    nvlink: float
    network: float
    overlap: float
    launch_us: float


NAMES = tuple(field.name for field in fields(Efficiency))


def calibrated_as(job: Job) -> str:
    """The GPU whose efficiencies are used. If it is not the job's own, the estimate is a projection."""
    hw = job.config.hw
    if hw.name in job.config.plan.efficiencies:
        return hw.name
    return next(name for least, name in _STAND_INS if (hw.capability or 0) >= least)


def efficiency_of(job: Job) -> Efficiency:
    table = job.config.plan.efficiencies
    return Efficiency(**table["all"] | table.get(calibrated_as(job), {}))


def are_known(job: Job) -> bool:
    hw = job.config.hw
    needed = [hw.peak_tflops.get("bf16"), hw.memory_gb_s]
    if job.gpus > 1:
        needed.append(hw.nvlink_gb_s)
    if job.gpus > hw.nvlink_domain:
        needed.append(hw.network_gbit_s)
    return all(needed)


@dataclass(frozen=True)
class Rates:
    """The delivered speeds of a GPU and its links. Each method gives seconds."""

    hw: Hardware
    efficiency: Efficiency

    def multiply(self, flops: float, dtype: str, block_scaled: bool) -> float:
        base = self.hw.peak_tflops["bf16"]
        gain = (self.hw.peak_tflops.get(dtype) or base) / base
        # Narrow formats reach less of their peak, since the GPU's power is the same.
        gain = gain**self.efficiency.narrow if gain > 1 else gain
        gain *= self.efficiency.blocks if block_scaled else 1
        return flops / (base * gain * 1e12 * self.efficiency.gemm)

    def attend(self, flops: float, dtype: str) -> float:
        base = self.hw.peak_tflops["bf16"]
        gain = (self.hw.peak_tflops.get(dtype) or base) / base
        return flops / (base * min(gain, _ATTENTION_GAIN) * 1e12 * self.efficiency.attention)

    def move(self, size: float) -> float:
        return size / ((self.hw.memory_gb_s or math.inf) * 1e9 * self.efficiency.memory)

    def stream(self, size: float) -> float:
        """Bytes that one of our kernels reads or writes."""
        return self.move(size) * min(self.efficiency.memory / _STREAMING, 1)

    def to_host(self, size: float) -> float:
        return size / (_HOST_GB_S["c2c" if self.hw.nvlink_domain > self.hw.gpus_per_node else "pcie"] * 1e9)

    def send(self, nvlink: float, network: float) -> float:
        """Bytes that leave this GPU by each link, at the same time."""
        near = nvlink / ((self.hw.nvlink_gb_s or math.inf) / 2 * 1e9 * self.efficiency.nvlink)
        far = network / ((self.hw.network_gbit_s or math.inf) / 8 * 1e9 * self.efficiency.network)
        latency = _COLLECTIVE_SECONDS["network" if network else "nvlink"] if nvlink or network else 0
        return max(near, far) + latency

    def neighbours(self, ranks: int, stride: int) -> int:
        """How many ranks of a group share an NVLink domain, where they lie `stride` apart."""
        return min(ranks, max(self.hw.nvlink_domain // stride, 1))

    def gather(self, size: float, ranks: int, stride: int) -> float:
        """An all-gather to `size` bytes, or a reduce-scatter from it. Neighbours share the network's work."""
        near = self.neighbours(ranks, stride)
        return self.send(size * (1 - 1 / near), size / near * (1 - near / ranks))

    def exposed(self, seconds: float, behind: float) -> float:
        """What is left of a transfer that runs beside `behind` seconds of computing."""
        return seconds - self.efficiency.overlap * min(seconds, behind)
