"""The time of a step, from computing, memory traffic, the host, collectives and the pipeline's bubble."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from train.estimate import communication, compute, state
from train.estimate.compute import Work
from train.estimate.flops import flops_per_token
from train.estimate.memory import fully_recomputed
from train.estimate.parameters import weights_of
from train.estimate.rates import Efficiency, Rates, are_known, calibrated_as, efficiency_of
from train.estimate.shards import ModelPart, RankShape
from train.job import Job
from train.traits.kernels import Kernel

_LINKS = ("tensor", "context", "expert", "data")
# Host and device time combine as a p-norm, a smooth maximum. The lower p is for a host that has to wait.
_RUNNING_AHEAD, _STOPPING_TO_READ = 4, 2
_OPTIMIZER_PASSES, _FUSED_ADAM_PASSES = 4, 3  # Over the state. Our kernel also casts the weights as it goes.
_OFFLOADED_BYTES = 8  # For each parameter, an FP32 gradient to the host and an FP32 weight back.


@dataclass(frozen=True)
class Speed:
    """A job's predicted step time and throughput."""

    # Milliseconds of a step on the slowest rank: compute, memory, host, tensor, context, expert, pipeline,
    # data, offload, bubble and optimizer. The host and transfers count where computing does not hide them.
    split_ms: dict[str, float]
    alone_ms: tuple[float, ...]  # Each pipeline rank's step with no communication and no waiting.
    busy_ms: tuple[float, ...]  # The part of that in which its GPU runs a kernel.
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    projected_from: str | None  # Another GPU, where the job's own has no measurement.

    @property
    def step_ms(self) -> float:
        return sum(self.split_ms.values())


class _Use(NamedTuple):
    part: ModelPart
    run_again: bool = False
    on_host: bool = False


class _Cost(NamedTuple):
    work: Work
    links: dict[str, float]
    offloaded: float


def _uses(s: RankShape, rank: int) -> Counter[_Use]:
    """What a micro-batch passes through on a pipeline rank."""
    m, uses = s.m, Counter[_Use]()
    for stage in s.stages(rank):
        layers = s.layers(stage)
        redone, on_host = fully_recomputed(s, len(layers)), m.cpu_offloading * m.cpu_offloading_num_layers
        uses.update(
            _Use(part, index < redone, index < on_host)
            for index, layer in enumerate(layers)
            for part in layer
        )
        if stage.mtp:
            uniform = m.recompute_granularity == "full" and m.recompute_method != "block"
            uses.update(_Use(part, uniform) for part in s.mtp() * stage.mtp)
        uses[_Use(ModelPart("embedding"))] += stage.embedding + stage.mtp
        uses[_Use(s.head())] += stage.loss * (1 + (m.mtp_num_layers or 0))
    return +uses


def _cost(s: RankShape, rates: Rates, use: _Use) -> _Cost:
    work = compute.work(s, rates, use.part, use.run_again)
    links = communication.of_part(s, rates, use.part, work, use.run_again)
    return _Cost(work, links, communication.offloaded_bytes(s, use.part, use.on_host))


def _waiting_for_host(s: RankShape, host: float, device: float) -> float:
    """The host runs ahead of the device, but starts from behind after each read of the experts' loads."""
    m = s.m
    fixed_shapes = m.moe_expert_rank_capacity_factor or m.moe_pad_expert_input_to_capacity
    local = Kernel.EXPERTS in s.kernels and s.ep * s.etp == 1
    sharpness = _STOPPING_TO_READ if m.num_moe_experts and not (fixed_shapes or local) else _RUNNING_AHEAD
    return (host**sharpness + device**sharpness) ** (1 / sharpness) - device


def _micro_batch(
    s: RankShape, rates: Rates, rank: int, cost_of: Callable[[_Use], _Cost]
) -> tuple[dict[str, float], float, float]:
    """Its seconds on a pipeline rank, their sum if the rank were alone, and those of its kernels."""
    costs = [(cost_of(use), count) for use, count in _uses(s, rank).items()]
    work = Work(*(sum(cost.work[index] * count for cost, count in costs) for index in range(3)))
    links = {name: sum(cost.links[name] * count for cost, count in costs) for name in _LINKS}
    if s.m.overlap_moe_expert_parallel_comm:
        links["expert"] = rates.exposed(links["expert"], work.device)
    links["data"] = rates.exposed(links["data"], work.device)
    links["pipeline"] = communication.between_stages(s, rates, len(s.stages(rank)), work.device)
    # Copy engines do the offloading, so it costs nothing while it keeps up with the forward pass.
    offloading = rates.to_host(sum(cost.offloaded * count for cost, count in costs))
    links["offload"] = max(offloading - work.device / 2, 0)
    host = _waiting_for_host(s, work.host, work.device + sum(links.values()))
    alone = work.device + _waiting_for_host(s, work.host, work.device) + links["offload"]
    return {"compute": work.math, "memory": work.traffic, "host": host, **links}, alone, work.device


def _optimizer(s: RankShape, rates: Rates, parts: Counter[ModelPart]) -> float:
    """Gradients are zeroed, scaled and measured, and the state and the weights are read and written."""
    held = [(state.of_part(s, part), count) for part, count in parts.items()]
    passes = _FUSED_ADAM_PASSES if Kernel.ADAM in s.kernels else _OPTIMIZER_PASSES
    moved = sum(count * (2 * each.gradients + passes * each.optimizer + each.weights) for each, count in held)
    on_host = s.m.optimizer_offload_fraction * s.m.optimizer_cpu_offload
    shard = sum(count * s.weights(part).held for part, count in parts.items()) / s.replicas(None)
    flops = sum(count * _orthogonalizing(s, part) for part, count in parts.items())
    muon = rates.multiply(flops, "bf16", block_scaled=False)
    moving = rates.stream if {Kernel.ADAM, Kernel.MUON} & set(s.kernels) else rates.move
    return moving(moved) + rates.to_host(_OFFLOADED_BYTES * shard * on_host) + muon


def _orthogonalizing(s: RankShape, part: ModelPart) -> float:
    """The FLOPs of Muon's Newton-Schulz steps. Each tensor-parallel rank takes them on the whole matrix."""
    matrices = s.weights(part).matrices
    if not (s.job.optimizer_traits.orthogonalizes and all(map(state.is_in_a_layer, matrices))):
        return 0.0
    flops = 0.0
    for matrix, whole in zip(matrices, weights_of(s.m, part.name).linears, strict=True):
        short, long = sorted((whole.outputs, whole.inputs))
        sharers = 1 if state.sharding(s, matrix) == "no_shard" else s.replicas(matrix)
        batched = Kernel.MUON in s.kernels and (s.etp if matrix.routed else s.tp) == 1
        symmetric = (2 * short**2 * long + 2 * short**3) / (2 if batched else 1)  # Ours compute half.
        flops += (symmetric + 2 * short**2 * long) * matrix.copies / sharers
    return flops * s.m.muon_num_ns_steps


def estimate_speed(job: Job, efficiency: Efficiency | None = None) -> Speed | None:
    """None where the hardware's rates are unknown, or the precision is emulated."""
    if not are_known(job) or job.emulated:
        return None
    s, rates = RankShape(job), Rates(job.config.hw, efficiency or efficiency_of(job))
    cost_of = functools.cache(functools.partial(_cost, s, rates))
    splits, alone, busy = zip(*(_micro_batch(s, rates, rank, cost_of) for rank in range(s.pp)), strict=True)
    totals = [sum(split.values()) for split in splits]
    slowest = totals.index(max(totals))
    held = [s.held_parts(rank) for rank in range(s.pp)]
    updates = [_optimizer(s, rates, parts) for parts in held]

    step = {name: seconds * job.num_microbatches for name, seconds in splits[slowest].items()}
    step["data"] += communication.once_a_step(s, rates, held[0], totals[0])  # The first rank ends last.
    step["bubble"] = (sum(totals) - totals[slowest]) / (job.config.parallel.vpp or 1)
    step["optimizer"] = max(updates)
    tokens = job.num_microbatches * job.micro_batch_size * job.data_parallel_size * job.seq_length
    rate = tokens / sum(step.values()) / job.gpus

    def for_a_step(seconds: tuple[float, ...]) -> tuple[float, ...]:
        pairs = zip(seconds, updates, strict=True)
        return tuple(1e3 * (each * job.num_microbatches + update) for each, update in pairs)

    return Speed(
        {name: 1e3 * seconds for name, seconds in step.items()},
        for_a_step(alone),
        for_a_step(busy),
        rate,
        rate * flops_per_token(job) / 1e12,
        None if calibrated_as(job) == job.config.hw.name else calibrated_as(job),
    )
