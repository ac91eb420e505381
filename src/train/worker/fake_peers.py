"""Stand in for all other ranks. Nothing is sent, and what is received is made from this rank's own data.

PyTorch's fake process group leaves most received buffers as they were allocated, so gradients turn into NaN,
and it gives every peer this rank's token counts, so one rank's experts get all the noise of its routing.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from train.worker.busy import labelled

_NOISE = 0.02


def _is_part_of(piece: Tensor, whole: Tensor) -> bool:
    return piece.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def _repeat_into(output: Tensor, source: Tensor) -> None:
    flat, values = output.view(-1), source.reshape(-1)
    if not len(values):
        flat.zero_()
    for start in range(0, len(flat) if len(values) else 0, max(len(values), 1)):
        flat[start : start + len(values)].copy_(values[: len(flat) - start])


@functools.cache
def _rolls(rank: int, size: int, length: int, device: torch.device) -> Tensor:
    """Indices that roll a vector for each peer, so that the peer's part lands in this rank's place."""
    shifts = (torch.arange(size, device=device) - rank) * (length // size)
    return ((torch.arange(length, device=device) + shifts.unsqueeze(1)) % length).flatten()


def _gather(group: dist.ProcessGroup, output: Tensor, own: Tensor) -> None:
    if _is_part_of(own, output):  # Weights. The other ranks' shards keep their initial values.
        return
    shares, own = output.view(group.size(), -1), own.reshape(-1)
    if own.dtype != torch.int64:
        shares.copy_(own)
        if own.dtype == torch.float32:  # The loss marks a label that is another rank's with -inf.
            shares.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0.0)
        return
    # Tokens for each expert. Each peer sends this rank what this rank sends that peer.
    torch.index_select(own, 0, _rolls(group.rank(), group.size(), len(own), own.device), out=output.view(-1))


def _scatter(group: dist.ProcessGroup, output: Tensor, whole: Tensor) -> None:
    if not _is_part_of(output, whole):
        output.copy_(whole.reshape(group.size(), *output.shape)[group.rank()])


def _receive(_: dist.ProcessGroup, tensors: Sequence[Tensor], _source: int) -> None:
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            tensor.normal_(0, _NOISE)
        else:
            tensor.zero_()


def _reduce(_: dist.ProcessGroup, tensors: Sequence[Tensor], options: Any) -> None:
    """FP8 weights are scaled by their largest magnitudes, of which a rank knows only those in its shard."""
    for tensor in tensors:
        if options.reduceOp == dist.ReduceOp.MAX and tensor.is_floating_point() and tensor.numel() > 1:
            tensor.masked_fill_(tensor == 0, 5 * _NOISE)


def _each(collective: Callable[..., None]) -> Callable[..., None]:
    def for_each(group: dist.ProcessGroup, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for output, source in zip(outputs, inputs, strict=True):
            collective(group, output, source)

    return for_each


def _gather_list(_: dist.ProcessGroup, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    for output in outputs[0]:
        _repeat_into(output, inputs[0])


def _exchange(_: dist.ProcessGroup, output: Tensor, source: Tensor) -> None:
    _repeat_into(output, source)


# By the name of the process group's method. Each takes that method's first two arguments.
_COLLECTIVES: dict[str, Callable[..., None]] = {
    "_allgather_base": _gather,
    "allgather_into_tensor_coalesced": _each(_gather),
    "allgather": _gather_list,
    "_reduce_scatter_base": _scatter,
    "reduce_scatter_tensor_coalesced": _each(_scatter),
    "reduce_scatter": lambda group, outputs, inputs: _repeat_into(outputs[0], inputs[0][group.rank()]),
    "allreduce": _reduce,
    "alltoall_base": _exchange,
    "alltoall": _each(_exchange),
    "recv": _receive,
}


class _Done(dist.Work):
    """The handle of a collective that has already finished."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


@dataclass
class HostClock:
    """How long the host has worked for the stand-ins."""

    seconds: float = 0


def _as_method(collective: Callable[..., None], clock: HostClock) -> Callable[..., dist.Work]:
    @torch.no_grad()
    def method(group: dist.ProcessGroup, first: Any, second: Any, *_: Any, **__: Any) -> dist.Work:
        started = time.perf_counter()
        with labelled():
            collective(group, first, second)
        clock.seconds += time.perf_counter() - started
        return _Done()

    return method


def join_fake_world(rank: int, world_size: int) -> HostClock:
    """Make this process that rank of a world with no other members. There is no way back."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    clock = HostClock()
    for name, collective in _COLLECTIVES.items():
        setattr(dist.ProcessGroup, name, _as_method(collective, clock))
    return clock
