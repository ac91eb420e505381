# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""FP8 as DeepSeek-V3 has it: a scale for each 128 values that a GEMM sums, or for 128 x 128 of a weight.

Scales are powers of two, as Transformer Engine's are by default. No pass must find a maximum first.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.fp8 import (
    SMALLEST_AMAX,
    is_set,
    load_tile,
    quantizing_grid,
    rows_reference,
    scale_for,
    store_weight,
)
from train_kernels.launch import Stack, kernel_for
from train_kernels.layout import TILE, ExpertLayout

BLOCK = TILE  # A tile of an expert's rows is one block of its weight gradient's sum.
_ROW_WARPS, _WEIGHT_WARPS = 4, 8


class Operands(NamedTuple):
    """A matrix, once for the sums over columns and once for those over rows."""

    data: Tensor  # [rows, columns]
    scales: Tensor  # [columns / BLOCK, rows], or one for all
    transposed: Tensor  # [rows / TILE, columns, TILE], or a dense layer's [columns, rows]
    transposed_scales: Tensor  # [rows / TILE, columns], or one for all


@triton.jit
def power_of_two_scale(amax, LARGEST: tl.constexpr):
    """The scale, and its inverse."""
    bits = (tl.maximum(amax, SMALLEST_AMAX) * (1 / LARGEST)).to(tl.int32, bitcast=True)
    # The product may be a unit too high, which must not double the scale.
    exponent = (bits + 0x7FFFF0) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


def _power_of_two_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return scale_for(amax.double(), dtype).log2().ceil().exp2().float()


def _in_blocks(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))


def block_scales_reference(values: Tensor, dtype: torch.dtype) -> Tensor:
    """For each block along the last axis."""
    return _power_of_two_scale(_in_blocks(values).abs().amax(-1), dtype)


def quantize_reference(
    values: Tensor,
    dtype: torch.dtype,
    layout: ExpertLayout,
    *,
    permute: bool = False,
    scales: Tensor | None = None,
) -> Operands:
    return operands_reference(rows_reference(values, layout, permute, scales), dtype, by_tile=True)


def operands_reference(rows: Tensor, dtype: torch.dtype, *, by_tile: bool) -> Operands:
    tiles = _in_blocks(rows.T).transpose(0, 1).contiguous()
    along, across = block_scales_reference(rows, dtype), block_scales_reference(tiles, dtype)
    data, transposed = rows / along.repeat_interleave(BLOCK, 1)[:, : rows.shape[1]], tiles / across
    if not by_tile:
        transposed = transposed.transpose(0, 1).flatten(1)[:, : len(rows)].contiguous()
    return Operands(data.to(dtype), along.T.contiguous(), transposed.to(dtype), across.squeeze(2))


@triton.jit
def store_operands(
    block, data, scales, transposed, transposed_scales, tile, across, rows, inside,
    WIDTH: tl.constexpr, LARGEST: tl.constexpr, BY_TILE: tl.constexpr,
):  # fmt: skip
    """Round one block of FP32 both ways. Without `BY_TILE`, the transpose is [columns, rows]."""
    BLOCK: tl.constexpr = block.shape[0]
    within = tl.arange(0, BLOCK)
    row, column = tile * BLOCK + within, across * BLOCK + within
    scale, inverse = power_of_two_scale(tl.max(tl.abs(block), 1), LARGEST)
    tl.store(scales + across * rows + row, scale, None if BY_TILE else row < rows)
    rounded = (block * inverse[:, None]).to(data.dtype.element_ty)
    tl.store(data + row[:, None] * WIDTH + column[None, :], rounded, inside)

    scale, inverse = power_of_two_scale(tl.max(tl.abs(block), 0), LARGEST)
    tl.store(transposed_scales + tile * WIDTH + column, scale, column < WIDTH)
    rounded = (block * inverse[None, :]).to(data.dtype.element_ty)
    if BY_TILE:
        transposed += (tile * WIDTH + column[None, :]) * BLOCK + within[:, None]
    else:
        transposed += column.to(tl.int64)[None, :] * rows + row[:, None]
    tl.store(transposed, rounded, inside)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    values, value_scales, row_route, used_rows, data, scales, transposed, transposed_scales, rows,
    WIDTH: tl.constexpr, PITCH: tl.constexpr, SLOTS: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(1).to(tl.int64), tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if tile * BLOCK >= tl.load(used_rows):
        return
    within = tl.arange(0, BLOCK)
    inside = tl.broadcast_to(across * BLOCK + within[None, :] < WIDTH, BLOCK, BLOCK)
    block = load_tile(values, value_scales, row_route, tile * BLOCK + within, across, inside, PITCH, SLOTS)
    store_operands(
        block, data, scales, transposed, transposed_scales, tile, across, rows, inside, WIDTH, LARGEST, True
    )


def new_operands(like: Tensor, rows: int, width: int, dtype: torch.dtype, *, by_tile: bool) -> Operands:
    tiles = triton.cdiv(rows, TILE)
    return Operands(
        like.new_empty(rows, width, dtype=dtype),
        like.new_empty(triton.cdiv(width, BLOCK), rows, dtype=torch.float32),
        like.new_empty((tiles, width, TILE) if by_tile else (width, rows), dtype=dtype),
        like.new_empty(tiles, width, dtype=torch.float32),
    )


@kernel_for(quantize_reference)
def quantize(
    values: Tensor,
    dtype: torch.dtype,
    layout: ExpertLayout,
    *,
    permute: bool = False,
    scales: Tensor | None = None,
) -> Operands:
    """Quantize the rows of `layout`. With `permute` they are tokens, which are packed if given `scales`."""
    rows, width = layout.rows, values.shape[1]
    out = new_operands(values, rows, width, dtype, by_tile=True)
    _quantize[quantizing_grid(values, rows)](
        values, scales, layout.row_route if permute else None, layout.used_rows, *out, rows,
        width, values.stride(0), layout.slots, torch.finfo(dtype).max, BLOCK, num_warps=_ROW_WARPS,
    )  # fmt: skip
    return out


def spread_reference(scales: Tensor, like: Tensor) -> Tensor:
    """A weight's scales, one for each of its values."""
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(like), : like.shape[1]]


def quantize_weights_reference(
    data: Tensor, transposed: Tensor, scales: Tensor, weights: Stack, skip: Tensor | None = None
) -> None:
    if skip is None or not skip.item():
        for expert, weight in enumerate(weights.tensors):
            scales[expert] = _in_blocks(block_scales_reference(weight, data.dtype).T).amax(-1).T
            data[expert] = (weight / spread_reference(scales[expert], weight)).to(data.dtype)
            transposed[expert] = data[expert].T


@triton.jit(do_not_specialize=["stride"])
def _quantize_weights(
    weights, index, stride, data, transposed, scales, skip,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if is_set(skip):
        return
    across, down, expert = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    row, column = down * BLOCK + tl.arange(0, BLOCK)[:, None], across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    weights += tl.multiple_of(tl.load(index + expert) * stride, 8)
    block = tl.load(weights + row * WIDTH + column, inside, 0.0).to(tl.float32)
    scale, inverse = power_of_two_scale(tl.max(tl.abs(block)), LARGEST)
    tl.store(scales + (expert * tl.num_programs(1) + down) * tl.num_programs(0) + across, scale)
    rounded = (block * inverse).to(data.dtype.element_ty)
    store_weight(data, transposed, rounded, expert, row, column, HEIGHT, WIDTH)


@kernel_for(quantize_weights_reference)
def quantize_weights(
    data: Tensor, transposed: Tensor, scales: Tensor, weights: Stack, skip: Tensor | None = None
) -> None:
    """Refresh all experts' FP8 copies, unless the device flag `skip` is set."""
    _quantize_weights[tuple(reversed(scales.shape))](
        weights.base, weights.index, weights.stride, data, transposed, scales, skip,
        *weights.base.shape, torch.finfo(data.dtype).max, BLOCK, num_warps=_WEIGHT_WARPS,
    )  # fmt: skip
