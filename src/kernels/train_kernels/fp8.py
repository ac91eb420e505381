# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""FP8 with current scaling: a tensor's scale comes from its own largest magnitude.

Hopper multiplies FP8 only along contiguous axes, so one pass writes both a matrix and its transpose.
Test any new tiling on a GPU: where Triton transposes freshly rounded values byte by byte, ptxas 12.8 and
12.9 lose every second one.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.launch import Stack, kernel_for, multiprocessors
from train_kernels.layout import TILE, ExpertLayout
from train_kernels.permute import permute_reference

# Keeps the scale of an all-zero tensor finite.
SMALLEST_AMAX = tl.constexpr(1e-30)
_COLUMNS, _WARPS = 128, 8
_FEW_REPEATS = 1.25  # rows for each token


class Fp8Matrix(NamedTuple):
    """A matrix in FP8, with its transpose and their one scale."""

    data: Tensor
    transposed: Tensor  # for an expert's rows, tile by tile: [rows / TILE, columns, TILE]
    scale: Tensor  # the value is data * scale


@triton.jit
def raise_amax(amax, magnitudes):
    # Floats that are not negative order as their bits do. Most programs find no need for the atomic.
    bits, largest = amax.to(tl.pointer_type(tl.int32)), tl.max(magnitudes).to(tl.int32, bitcast=True)
    if largest > tl.load(bits):
        tl.atomic_max(bits, largest, sem="relaxed")


@triton.jit
def scale_of(amax, LARGEST: tl.constexpr):
    return tl.maximum(amax, SMALLEST_AMAX) / LARGEST


@triton.jit
def is_set(flag):
    return False if flag is None else tl.load(flag) != 0


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return amax.clamp(min=SMALLEST_AMAX.value) / torch.finfo(dtype).max


def cast_reference(values: Tensor, amax: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest, scale = torch.finfo(dtype).max, scale_for(amax, dtype)
    return (values.float() * (1 / scale)).clamp(-largest, largest).to(dtype), scale


def find_amax_reference(values: Tensor) -> Tensor:
    return torch.cat([values.flatten().abs().float(), torch.zeros(1, device=values.device)]).amax(0, True)


@triton.jit(do_not_specialize=["stride"])
def _find_amax(values, amax, index, stride, skip, size, BLOCK: tl.constexpr):
    if is_set(skip):
        return
    if index is not None:
        values += tl.multiple_of(tl.load(index + tl.program_id(1)) * stride, 8)
    largest = tl.zeros([BLOCK], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        offset = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(values + offset, offset < size, 0.0).to(tl.float32)))
    raise_amax(amax + tl.program_id(1), largest)


@kernel_for(find_amax_reference)
def find_amax(values: Tensor) -> Tensor:
    amax = values.new_zeros(1, dtype=torch.float32)
    _find_amax[(8 * multiprocessors(values.device),)](values, amax, None, 0, None, values.numel(), 4096)
    return amax


def rows_reference(values: Tensor, layout: ExpertLayout, permute: bool, scales: Tensor | None) -> Tensor:
    values = values.float()
    if scales is not None:
        values = values * scales.repeat_interleave(_COLUMNS, 1)[:, : values.shape[1]]
    return permute_reference(values, layout) if permute and layout.row_route is not None else values


def quantize_reference(
    values: Tensor, amax: Tensor, dtype: torch.dtype, layout: ExpertLayout | None = None,
    *, permute: bool = False, scales: Tensor | None = None,
) -> Fp8Matrix:  # fmt: skip
    if layout is None:
        data, scale = cast_reference(values, amax, dtype)
        return Fp8Matrix(data, data.T.contiguous(), scale)
    data, scale = cast_reference(rows_reference(values, layout, permute, scales), amax, dtype)
    return Fp8Matrix(data, transpose_tiles_reference(data), scale)


@triton.jit
def load_tile(values, scales, row_route, row, across, inside, PITCH: tl.constexpr, SLOTS: tl.constexpr):
    """In FP32. With `row_route` each row is read from its token, and with `scales` that token is packed."""
    column = across * inside.shape[1] + tl.arange(0, inside.shape[1])
    if row_route is not None:
        route = tl.load(row_route + row).to(tl.int64)
        row, inside = route // SLOTS, inside & (route >= 0)[:, None]
    block = tl.load(values + row[:, None] * PITCH + column[None, :], inside, 0.0).to(tl.float32)
    if scales is not None:
        block *= tl.load(scales + row * (PITCH // 2) + across, route >= 0, 0.0).to(tl.float32)[:, None]
    return block


@triton.jit
def _quantize(
    values, value_scales, amax, data, transposed, scale_out, row_route, used_rows, rows,
    WIDTH: tl.constexpr, PITCH: tl.constexpr, SLOTS: tl.constexpr, LARGEST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(1).to(tl.int64), tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    own_rows = tile * ROWS + tl.arange(0, ROWS)
    row, column = own_rows[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scale = scale_of(tl.load(amax), LARGEST)
    if tile + across == 0:
        tl.store(scale_out, scale)
    if used_rows is None:
        inside = (row < rows) & (column < WIDTH)
        transposed += column.to(tl.int64) * rows + row
    else:
        if tile * ROWS >= tl.load(used_rows):
            return
        inside = tl.broadcast_to(column < WIDTH, ROWS, COLUMNS)
        transposed += (tile * WIDTH + column) * ROWS + tl.arange(0, ROWS)[:, None]
    block = load_tile(values, value_scales, row_route, own_rows, across, inside, PITCH, SLOTS)
    rounded = (block * (1 / scale)).to(data.dtype.element_ty)
    tl.store(data + row * WIDTH + column, rounded, inside)
    tl.store(transposed, rounded, inside)


def quantizing_grid(values: Tensor, rows: int) -> tuple[int, int, int]:
    """Whole rows are read fastest. In narrow strips, a token stays in the cache for its other experts."""
    across = triton.cdiv(values.shape[1], _COLUMNS)
    strip = math.gcd(across, 4) if rows > _FEW_REPEATS * len(values) else across
    return strip, triton.cdiv(rows, TILE), across // strip


@kernel_for(quantize_reference)
def quantize(
    values: Tensor, amax: Tensor, dtype: torch.dtype, layout: ExpertLayout | None = None,
    *, permute: bool = False, scales: Tensor | None = None,
) -> Fp8Matrix:  # fmt: skip
    """Quantize a matrix, or the rows of `layout`.

    With `permute`, those rows are read from tokens, which are packed if they have `scales`.
    """
    rows, width = layout.rows if layout else len(values), values.shape[1]
    out = Fp8Matrix(
        values.new_empty(rows, width, dtype=dtype),
        values.new_empty((rows // TILE, width, TILE) if layout else (width, rows), dtype=dtype),
        torch.empty_like(amax),
    )
    row_route, slots = (layout.row_route, layout.slots) if layout and permute else (None, 1)
    _quantize[quantizing_grid(values, rows)](
        values, scales, amax, *out, row_route, layout.used_rows if layout else None, rows,
        width, values.stride(0), slots, torch.finfo(dtype).max, TILE, _COLUMNS, num_warps=_WARPS,
    )  # fmt: skip
    return out


def transpose_tiles_reference(data: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(data.view(torch.uint8), (0, 0, 0, -len(data) % TILE))
    return padded.unflatten(0, (-1, TILE)).mT.contiguous().view(data.dtype)


@triton.jit
def _transpose_tiles(data, transposed, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile, row = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (tile * ROWS + row < rows) & (column < WIDTH)
    block = tl.load(data + (tile * ROWS + row) * WIDTH + column, inside, 0)
    tl.store(transposed + (tile * WIDTH + column) * ROWS + row, block, column < WIDTH)


@kernel_for(transpose_tiles_reference)
def transpose_tiles(data: Tensor) -> Tensor:
    """[rows / TILE, columns, TILE], with zeros after the last row."""
    rows, width = data.shape
    out = data.new_empty(triton.cdiv(rows, TILE), width, TILE)
    _transpose_tiles[triton.cdiv(width, _COLUMNS), len(out)](
        data.view(torch.uint8), out.view(torch.uint8), rows, width, TILE, _COLUMNS
    )
    return out


def quantize_weights_reference(
    data: Tensor, transposed: Tensor, scales: Tensor, weights: Stack, skip: Tensor | None = None
) -> None:
    if skip is None or not skip.item():
        for expert, weight in enumerate(weights.tensors):
            quantized = quantize_reference(weight, find_amax_reference(weight), data.dtype)
            data[expert], transposed[expert], scales[expert] = quantized


@triton.jit
def store_weight(data, transposed, rounded, expert, row, column, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    inside = (row < HEIGHT) & (column < WIDTH)
    tl.store(data + expert * (HEIGHT * WIDTH) + row * WIDTH + column, rounded, inside)
    tl.store(transposed + expert * (HEIGHT * WIDTH) + column * HEIGHT + row, rounded, inside)


@triton.jit(do_not_specialize=["stride"])
def _quantize_weights(
    weights,
    index,
    stride,
    amax,
    data,
    transposed,
    scales,
    skip,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    if is_set(skip):
        return
    expert = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    scale = scale_of(tl.load(amax + expert), LARGEST)
    tl.store(scales + expert, scale)
    weights += tl.multiple_of(tl.load(index + expert) * stride, 8)
    block = tl.load(weights + row * WIDTH + column, inside, 0.0)
    rounded = (block.to(tl.float32) * (1 / scale)).to(data.dtype.element_ty)
    store_weight(data, transposed, rounded, expert, row, column, HEIGHT, WIDTH)


@kernel_for(quantize_weights_reference)
def quantize_weights(
    data: Tensor, transposed: Tensor, scales: Tensor, weights: Stack, skip: Tensor | None = None
) -> None:
    """Refresh all experts' FP8 copies, each with its own scale, unless the device flag `skip` is set."""
    experts, height, width = data.shape
    amax, source = torch.zeros_like(scales), (weights.index, weights.stride)
    programs = triton.cdiv(16 * multiprocessors(data.device), experts)
    _find_amax[(programs, experts)](weights.base, amax, *source, skip, height * width, 4096)
    _quantize_weights[(triton.cdiv(width, _COLUMNS), triton.cdiv(height, TILE), experts)](
        weights.base,
        *source,
        amax,
        data,
        transposed,
        scales,
        skip,
        height,
        width,
        torch.finfo(data.dtype).max,
        TILE,
        _COLUMNS,
        num_warps=_WARPS,
    )
