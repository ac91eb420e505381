# mypy: allow-untyped-defs
"""What every kernel shares: the choice between it and its reference, and tables of addresses."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def kernel_for[**P, R](reference: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Pair a launcher with its plain PyTorch reference, which runs when the first argument is on a CPU."""

    def pair(launcher: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(launcher)
        def run(*args: Any, **kwargs: Any) -> R:
            return (launcher if runs_triton(args[0]) else reference)(*args, **kwargs)

        return run

    return pair


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@triton.jit
def pointer_at(entry, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    """The address that an entry of a table holds. One that is aligned allows 16-byte accesses."""
    pointer = tl.load(entry).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@dataclass(frozen=True)
class Stack:
    """Tensors of one shape that lie anywhere in memory, addressed as one array.

    Megatron keeps each expert's weight and gradient as a tensor of its own, with gaps between buckets.
    Tensor `i` starts `index[i] * stride` elements after `base`, so one descriptor reaches them all.
    """

    tensors: Sequence[Tensor]
    base: Tensor
    stride: int
    length: int
    index: Tensor

    @staticmethod
    def of(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> "Stack":
        """`dtype` is how to read tensors that are stored as bytes."""
        addresses = tuple(tensor.data_ptr() for tensor in tensors)
        first, step, length, index = _index_addresses(addresses, tensors[0].device)
        base = tensors[first] if dtype is None else tensors[first].view(dtype)
        return Stack(tensors, base, step // base.element_size() or base.numel(), length, index)

    def descriptor(self, block_rows: int, block_columns: int, *, halved: bool = False) -> TensorDescriptor:
        """With `halved`, a block takes half of its rows from each half of a matrix."""
        if self.length >= 2**31:
            raise RuntimeError("The experts' tensors lie too far apart in memory; use kernels=stock.")
        rows, columns = self.base.shape
        if halved:
            shape, strides = (
                [self.length, 2, rows // 2, columns],
                [self.stride, rows // 2 * columns, columns, 1],
            )
            return TensorDescriptor(self.base, shape, strides, [1, 2, block_rows // 2, block_columns])
        shape, strides = [self.length, rows, columns], [self.stride, columns, 1]
        return TensorDescriptor(self.base, shape, strides, [1, block_rows, block_columns])


# Never evicted: a CUDA graph keeps reading the table, and could not copy a new one from the host.
@functools.cache
def _index_addresses(addresses: tuple[int, ...], device: torch.device) -> tuple[int, int, int, Tensor]:
    lowest = min(addresses)
    step = math.gcd(*(address - lowest for address in addresses))
    index = [(address - lowest) // (step or 1) for address in addresses]
    return addresses.index(lowest), step, max(index) + 1, torch.tensor(index, device=device)
