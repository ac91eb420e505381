# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""RoPE on the last channels of MLA's queries, in place. Neighbours are rotated, and leave as two halves."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.launch import kernel_for

_HEADS = 32


def rotate_queries_reference(queries: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    plain, rotary = queries.tensor_split([queries.shape[-1] - 2 * cosines.shape[1]], -1)
    even, odd = rotary.to(torch.promote_types(queries.dtype, torch.float32)).unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = (table[: len(queries), None, None] for table in (cosines, sines))
    return torch.cat([plain, even * cos - odd * sin, odd * cos + even * sin], -1).to(queries.dtype)


@triton.jit
def _rotate_queries(
    queries, cosines, sines, table_stride, batch, heads,
    WIDTH: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    angle = token // batch * table_stride + tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(cosines + angle).to(tl.float32), tl.load(sines + angle).to(tl.float32)
    # Whole rows move at once, and the channels change places in registers.
    queries += (token.to(tl.int64) * heads + head + 1) * WIDTH - 2 * HALF + tl.arange(0, 2 * HALF)[None, :]
    block = tl.load(queries, head < heads).to(tl.float32)
    if BACKWARD:
        low, high = block.reshape(HEADS, 2, HALF).permute(0, 2, 1).split()
        block = tl.join(low * cos + high * sin, high * cos - low * sin)
    else:
        even, odd = block.reshape(HEADS, HALF, 2).split()
        block = tl.join(even * cos - odd * sin, odd * cos + even * sin).permute(0, 2, 1)
    tl.debug_barrier()  # Each thread overwrites what others read.
    tl.store(queries, block.reshape(HEADS, 2 * HALF), head < heads)


def _launch(queries: Tensor, cosines: Tensor, sines: Tensor, *, backward: bool) -> Tensor:
    length, batch, heads, width = queries.shape
    _rotate_queries[length * batch, triton.cdiv(heads, _HEADS)](
        queries, cosines, sines, cosines.stride(0), batch, heads, width, cosines.shape[1], _HEADS, backward
    )
    return queries


class _RotateQueries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.save_for_backward(cosines, sines)
        return _launch(queries, cosines, sines, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _launch(grad.contiguous(), *ctx.saved_tensors, backward=True), None, None


@kernel_for(rotate_queries_reference)
def rotate_queries(queries: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """For [sequence, batch, heads, channels], with tables of [sequence, pairs] that have equal strides.

    The queries are overwritten, and so is their gradient. Nothing else may hold either.
    """
    return _RotateQueries.apply(queries.contiguous(), cosines, sines)
