# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Tokens on their way to other ranks: as they are, or in FP8 with a scale for each 128 values.

A packed row holds its values, then their scales in BF16. Each scale is a power of two, so whoever
receives the row can bring it to any other such scale without rounding it again.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.blockwise import BLOCK, block_scales_reference, power_of_two_scale
from train_kernels.launch import kernel_for

_ROW_UNIT = 16  # Bytes, so that every row can be read in whole vectors.


class Packed(NamedTuple):
    """Two views of the same rows."""

    data: Tensor  # [rows, width]
    scales: Tensor  # [rows, width / BLOCK]


def packed_bytes(width: int) -> int:
    return triton.cdiv(width + 2 * triton.cdiv(width, BLOCK), _ROW_UNIT) * _ROW_UNIT


def unpack(rows: Tensor, width: int, dtype: torch.dtype) -> Packed:
    scales = rows[:, width : width + 2 * triton.cdiv(width, BLOCK)]
    return Packed(rows[:, :width].view(dtype), scales.view(torch.bfloat16))


def contents(envelope: Tensor) -> Tensor:
    """The packed rows at the start of a tensor that has the shape and type of the tokens themselves.

    Autograd gives a gradient the shape and type of its tensor, and one direction travels unpacked. So
    packed rows pass through autograd, and through Megatron's schedule, in such an envelope.
    """
    rows, width = envelope.shape
    pitch = packed_bytes(width)
    return envelope.detach().view(torch.uint8).view(-1)[: rows * pitch].view(rows, pitch)


def _new_rows(tokens: Tensor, rows: int, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return tokens.new_empty(rows, tokens.shape[1])
    return tokens.new_empty(rows, packed_bytes(tokens.shape[1]), dtype=torch.uint8)


def scatter_reference(
    tokens: Tensor, route_row: Tensor, rows: int, dtype: torch.dtype | None = None
) -> Tensor:
    out, taken, width = _new_rows(tokens, rows, dtype), route_row >= 0, tokens.shape[1]
    if dtype is not None:
        scales = block_scales_reference(tokens, dtype)
        data = (tokens / scales.repeat_interleave(BLOCK, 1)[:, :width]).to(dtype)
        tokens = torch.cat([data.view(torch.uint8), scales.bfloat16().view(torch.uint8)], 1)
        tokens = F.pad(tokens, (0, out.shape[1] - tokens.shape[1]))
    out[route_row[taken]] = tokens[taken.nonzero()[:, 0]]
    return out


@triton.jit
def _scatter(
    tokens, route_row, data, scales,
    WIDTH: tl.constexpr, PITCH: tl.constexpr, ROUTES: tl.constexpr, LARGEST: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(tokens + token * WIDTH + column, column < WIDTH, 0.0)
    if scales is not None:
        scale, inverse = power_of_two_scale(tl.max(tl.abs(values.to(tl.float32)), 1), LARGEST)
        values = (values.to(tl.float32) * inverse[:, None]).to(data.dtype.element_ty)
    for route in tl.static_range(ROUTES):
        row = tl.load(route_row + token * ROUTES + route).to(tl.int64)
        tl.store(data + row * PITCH + column, values, (row >= 0) & (column < WIDTH))
        if scales is not None:
            tl.store(scales + row * (PITCH // 2) + block, scale, (row >= 0) & (block * BLOCK < WIDTH))


@kernel_for(scatter_reference)
def scatter(tokens: Tensor, route_row: Tensor, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    """Copy each token to the rows of its routes, which must fill all `rows`. With `dtype`, pack it."""
    out, width, blocks = _new_rows(tokens, rows, dtype), tokens.shape[1], 16
    _scatter[len(tokens), triton.cdiv(width, blocks * BLOCK)](
        tokens, route_row, *(unpack(out, width, dtype) if dtype else (out, None)),
        width, out.shape[1], route_row.shape[1], dtype and torch.finfo(dtype).max, blocks, BLOCK,
    )  # fmt: skip
    return out
