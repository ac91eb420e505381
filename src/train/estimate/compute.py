"""The time that one micro-batch takes in a block, forward and backward, without communication."""

from typing import NamedTuple

from train.estimate.blocks import costs_of
from train.estimate.blocks.base import Op
from train.estimate.rates import Rates
from train.estimate.shards import ModelPart, RankShape
from train.traits.blocks import BLOCKS

_KERNEL_SECONDS = 3e-6  # An allowance for the device's own cost of starting and draining a kernel.


class Work(NamedTuple):
    """The seconds that a block takes. `host` is that of launching its kernels, which passes as they run."""

    math: float = 0
    traffic: float = 0
    host: float = 0

    @property
    def device(self) -> float:
        return self.math + self.traffic


def _is_captured(s: RankShape, part: ModelPart, op: Op) -> bool:
    impl, modules = s.m.cuda_graph_impl, s.m.cuda_graph_modules
    if impl in ("none", "full_iteration"):
        return impl == "full_iteration"
    block = BLOCKS.get(part.name)
    return block is not None and (not modules or block.graph_scope in modules or op.scope in modules)


def work(s: RankShape, rates: Rates, part: ModelPart, run_again: bool) -> Work:
    """A forward pass that is run again adds a third."""
    math = traffic = launches = 0.0
    for op in costs_of(part.name).ops(s, rates, part):
        times = 4 / 3 if run_again or s.recomputed.intersection(op.recomputed_by) else 1
        math += times * op.math
        moving = rates.stream if op.ours else rates.move
        traffic += times * (moving(op.moved) + op.launches * _KERNEL_SECONDS)
        launches += times * op.launches * (not _is_captured(s, part, op))
    return Work(math, traffic, launches * rates.efficiency.launch_us * 1e-6)
