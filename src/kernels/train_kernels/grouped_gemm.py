# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""One launch multiplies every expert's rows by its weight, or adds up every expert's weight gradient.

Both read the token counts on the device. `torch._grouped_mm` does too, but it needs the weights in one
array, and can neither add into an FP32 gradient nor take per-tensor FP8 scales.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels.launch import Stack, kernel_for, multiprocessors
from train_kernels.layout import TILE, ExpertLayout
from train_kernels.permute import permute_reference

Gathered = Literal["grad", "inputs"] | None  # The operand of a weight gradient that comes as tokens.


@dataclass(frozen=True)
class Tiling:
    """The tile shape and the pipelining of one grouped GEMM."""

    rows: int
    columns: int
    stages: int
    warps: int
    pieces: int  # a tile leaves through shared memory in this many slices
    tiles_each: int = 1  # for one program, where programs do not stay to the end


STEP_BYTES = 128  # of each row, for one step along the sum
ROWS = tl.constexpr(TILE)
_BAND = tl.constexpr(8)
# Hopper sums FP8 products in a short accumulator, so a longer sum over tokens is split, and added in FP32.
_FP8_STEPS = 32
# A BF16 total would be rounded after each part. Up to this many tokens are summed at once, as the forward
# pass sums DeepSeek-V3's 7168 columns. For more, every step is added to a second accumulator in FP32.
_FP8_ROWS_AT_ONCE = 8192
_PRODUCT = Tiling(TILE, 256, stages=4, warps=8, pieces=2, tiles_each=2)
_FP32_PRODUCT = Tiling(TILE, 64, stages=2, warps=8, pieces=1)
# With few tokens an expert's gradient is bound by memory, and two programs on each SM hide more of that.
_SHALLOW_GRADIENT = Tiling(128, 128, stages=3, warps=4, pieces=4)
# Loading the routes takes two stages of its own.
_GATHERING_GRADIENT = Tiling(128, 128, stages=5, warps=4, pieces=4)
_DEEP_GRADIENT = Tiling(128, 256, stages=4, warps=8, pieces=4, tiles_each=4)
_DEEP_ROWS = 1536
_TWO_ACCUMULATORS = Tiling(128, 128, stages=5, warps=8, pieces=2, tiles_each=4)


def _expert_rows(layout: ExpertLayout) -> list[slice]:
    return [slice(at, at + n) for at, n in zip(layout.starts.tolist(), layout.counts.tolist(), strict=False)]


def is_deep(layout: ExpertLayout) -> bool:
    """Whether an expert has so many tokens that its weight gradient is bound by the tensor cores."""
    return layout.rows >= _DEEP_ROWS * len(layout.counts)


def programs_for(tiles: int, tiles_each: int | None, device: torch.device) -> int:
    """Alone on the GPU, each SM can keep one program to the end.

    A collective would have to wait for those, or else hold one back until the others are done, which takes
    twice the time. With `tiles_each`, programs come in waves, and SMs are free again after so many tiles.
    """
    wave = multiprocessors(device)
    return wave if tiles_each is None else wave * triton.cdiv(tiles, wave * tiles_each)


def programs_of(tiling: Tiling, out: Tensor, across: int, shares_gpu: bool) -> int:
    """For a product with `across` tiles in each row of tiles."""
    return programs_for(len(out) // TILE * across, tiling.tiles_each if shares_gpu else None, out.device)


def scale_arguments(scales: tuple[Tensor, Stack] | None) -> tuple[Tensor | int | None, ...]:
    return (scales[0], scales[1].base, scales[1].index, scales[1].stride) if scales else (None,) * 4


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@triton.jit
def place(tile, down, ACROSS: tl.constexpr):
    """Walk the tiles in bands of rows, so that those in flight share their operands in the L2 cache."""
    band_start = tile // (_BAND * ACROSS) * _BAND
    height = tl.maximum(tl.minimum(down - band_start, _BAND), 1)
    within = tile - band_start * ACROSS
    return band_start + within % height, within // height


@triton.jit
def halves(block):
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def write(out, block, matrix, row, column, ADD: tl.constexpr):
    if block.shape[1] > out.block_shape[2]:
        left, right = halves(block)
        write(out, left, matrix, row, column, ADD)
        write(out, right, matrix, row, column + left.shape[1], ADD)
    elif ADD and out.dtype == tl.float32:
        out.atomic_add([matrix, row, column], block.reshape(out.block_shape))
    else:
        if ADD:  # The copy engine's own addition would round the block first, and then the sum.
            block += out.load([matrix, row, column]).reshape(block.shape).to(tl.float32)
        out.store([matrix, row, column], block.to(out.dtype).reshape(out.block_shape))


@triton.jit
def load_rows(tokens, route, first_column, WIDTH: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr):
    """Gather the tokens of these routes. Hopper's copy engine cannot, so each thread loads its part."""
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (route >= 0)[:, None]
    if WIDTH % COLUMNS:
        inside &= column < WIDTH
    return tl.load(tokens + (route // SLOTS).to(tl.int64)[:, None] * WIDTH + column, inside, 0.0)


@triton.jit
def product(
    rows, gather_by, weights, matrix, row, column,
    DEPTH: tl.constexpr, SLOTS: tl.constexpr, TRANSPOSE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One tile. With `gather_by`, which has each row's route, `rows` points to the tokens.

    A descriptor of four axes reads the same columns of a gated weight's two halves, side by side.
    """
    STEP: tl.constexpr = weights.block_shape[len(weights.block_shape) - (1 if TRANSPOSE else 2)]
    if gather_by is not None:
        route = tl.load(gather_by + row + tl.arange(0, ROWS))
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, DEPTH, STEP):
        left = rows.load([row, k]) if gather_by is None else load_rows(rows, route, k, DEPTH, SLOTS, STEP)
        if len(weights.block_shape) == 4:
            right = weights.load([matrix, 0, column, k]).reshape(COLUMNS, STEP).T
        elif TRANSPOSE:
            right = weights.load([matrix, column, k]).reshape(COLUMNS, STEP).T
        else:
            right = weights.load([matrix, k, column]).reshape(STEP, COLUMNS)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def rescaled(total, expert, row_scale, weight_scales, scale_index, scale_stride):
    if row_scale is not None:
        total *= tl.load(row_scale) * tl.load(weight_scales + tl.load(scale_index + expert) * scale_stride)
    return total


def multiply_reference(
    rows: Tensor,
    weights: Stack,
    layout: ExpertLayout,
    dtype: torch.dtype,
    *,
    transpose: bool,
    scales: tuple[Tensor, Stack] | None = None,
    shares_gpu: bool = False,
) -> Tensor:
    out = rows.new_zeros(len(rows), weights.base.shape[0 if transpose else 1], dtype=dtype)
    for expert, own in enumerate(_expert_rows(layout)):
        weight = _wide(weights.tensors[expert].view(weights.base.dtype))
        product = _wide(rows[own]) @ (weight.T if transpose else weight)
        out[own] = product * (scales[0] * scales[1].tensors[expert]) if scales else product
    return out


@triton.jit(do_not_specialize=["scale_stride"])
def _multiply(
    rows, weights, out, weight_index, tile_expert, used_rows,
    row_scale, weight_scales, scale_index, scale_stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down, programs = tl.load(used_rows) // ROWS, tl.num_programs(0)
    # Loads run a tile ahead of stores. A counter of its own keeps the two ends of the pipeline apart.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        i, j = place(tile, down, across)
        matrix = tl.load(weight_index + tl.load(tile_expert + i)).to(tl.int32)
        total = product(rows, None, weights, matrix, i * ROWS, j * COLUMNS, DEPTH, 1, TRANSPOSE, COLUMNS)
        finished += programs
        i, j = place(finished, down, across)
        total = rescaled(total, tl.load(tile_expert + i), row_scale, weight_scales, scale_index, scale_stride)
        write(out, total, 0, i * ROWS, j * COLUMNS, False)


@kernel_for(multiply_reference)
def multiply(
    rows: Tensor,
    weights: Stack,
    layout: ExpertLayout,
    dtype: torch.dtype,
    *,
    transpose: bool,
    scales: tuple[Tensor, Stack] | None = None,
    shares_gpu: bool = False,
) -> Tensor:
    """`rows @ weight`, or `rows @ weight.T`. FP8 needs the latter, and the scales of both."""
    tiling = _FP32_PRODUCT if dtype == torch.float32 else _PRODUCT
    step = STEP_BYTES // rows.element_size()
    out = rows.new_empty(len(rows), weights.base.shape[0 if transpose else 1], dtype=dtype)
    _multiply[(programs_of(tiling, out, triton.cdiv(out.shape[1], tiling.columns), shares_gpu),)](
        TensorDescriptor.from_tensor(rows, [TILE, step]),
        weights.descriptor(tiling.columns, step) if transpose else weights.descriptor(step, tiling.columns),
        TensorDescriptor.from_tensor(out.unsqueeze(0), [1, TILE, tiling.columns // tiling.pieces]),
        weights.index, layout.tile_expert, layout.used_rows, *scale_arguments(scales),
        out.shape[1], rows.shape[1], transpose, tiling.columns,
        num_stages=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return out


def add_weight_gradients_reference(
    grad: Tensor, inputs: Tensor, totals: Stack, layout: ExpertLayout,
    grad_scales: Tensor | None = None, input_scales: Tensor | None = None, *, gather: Gathered = None,
) -> None:  # fmt: skip
    grad = permute_reference(grad, layout) if gather == "grad" else grad
    inputs = permute_reference(inputs, layout) if gather == "inputs" else inputs
    if grad_scales is not None and input_scales is not None:
        grad = (grad.float() * grad_scales.unsqueeze(-1)).mT.flatten(0, 1)
        inputs = (inputs.float() * input_scales.unsqueeze(-1)).mT.flatten(0, 1)
    for total, own in zip(totals.tensors, _expert_rows(layout), strict=True):
        total += _wide(grad[own]).T @ _wide(inputs[own])


@triton.jit
def _add_weight_gradients(
    grad, inputs, totals, total_index, starts, counts, grad_scales, input_scales, row_route,
    GATHER: tl.constexpr, SLOTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, PROGRAMS: tl.constexpr, PART: tl.constexpr,
    PROMOTE: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = totals.block_shape[1]
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    start, steps = tl.load(starts + tl.program_id(1)), tl.cdiv(tl.load(counts + tl.program_id(1)), STEP)
    if steps == 0:
        return
    matrix = tl.load(total_index + tl.program_id(1))
    factor = 1.0 if grad_scales is None else tl.load(grad_scales) * tl.load(input_scales)
    finished = 0
    parts = 1 if PART is None else tl.cdiv(steps, PART)
    for job in tl.range(tl.cdiv(down * across - tl.program_id(0), PROGRAMS) * parts, flatten=True):
        i, j = place(tl.program_id(0) + job // parts * PROGRAMS, down, across)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(tl.cdiv(steps, parts)):
            if grad_scales is None:
                if GATHER is not None:
                    route = tl.load(row_route + start + step * STEP + tl.arange(0, STEP))
                if GATHER == "grad":
                    left = load_rows(grad, route, i * ROWS, HEIGHT, SLOTS, ROWS).T
                else:
                    left = grad.load([start + step * STEP, i * ROWS]).T
                if GATHER == "inputs":
                    right = load_rows(inputs, route, j * COLUMNS, WIDTH, SLOTS, COLUMNS)
                else:
                    right = inputs.load([start + step * STEP, j * COLUMNS])
            else:
                tile = step * parts + job % parts
                tile = tl.where(tile < steps, start // STEP + tile, -1)  # out of bounds reads as zero
                left = grad.load([tile, i * ROWS, 0]).reshape(ROWS, STEP)
                right = inputs.load([tile, j * COLUMNS, 0]).reshape(COLUMNS, STEP).T
            if PROMOTE:
                total = tl.dot(left, right, total, max_num_imprecise_acc=STEP)
            else:
                total = tl.dot(left, right, total, input_precision="ieee")
        i, j = place(tl.program_id(0) + finished // parts * PROGRAMS, down, across)
        finished += 1  # noqa: SIM113
        write(totals, total * factor, matrix.to(tl.int32), i * ROWS, j * COLUMNS, True)


@kernel_for(add_weight_gradients_reference)
def add_weight_gradients(
    grad: Tensor, inputs: Tensor, totals: Stack, layout: ExpertLayout,
    grad_scales: Tensor | None = None, input_scales: Tensor | None = None, *, gather: Gathered = None,
) -> None:  # fmt: skip
    """Add each expert's `grad.T @ inputs` to its total, which is rounded once if it is in BF16.

    FP8 operands come transposed, each with its scale.
    """
    in_fp8 = grad_scales is not None
    in_parts = in_fp8 and totals.base.dtype == torch.float32
    promote = in_fp8 and not in_parts and layout.longest > _FP8_ROWS_AT_ONCE
    plain = _DEEP_GRADIENT if is_deep(layout) else _SHALLOW_GRADIENT
    tiling = _TWO_ACCUMULATORS if promote else _GATHERING_GRADIENT if gather else plain
    (height, width), step = totals.base.shape, STEP_BYTES // grad.element_size()
    tiles = triton.cdiv(height, tiling.rows) * triton.cdiv(width, tiling.columns)
    programs = triton.cdiv(tiles, tiling.tiles_each)
    operands = (
        operand
        if gather == name
        else TensorDescriptor.from_tensor(operand, [1, size, step] if in_fp8 else [step, size])
        for name, operand, size in (("grad", grad, tiling.rows), ("inputs", inputs, tiling.columns))
    )
    _add_weight_gradients[(programs, len(layout.counts))](
        *operands, totals.descriptor(tiling.rows, tiling.columns // tiling.pieces),
        totals.index, layout.starts, layout.counts, grad_scales, input_scales,
        *((layout.row_route, gather, layout.slots) if gather else (None, None, 1)),
        height, width, tiling.columns, step, programs, _FP8_STEPS if in_parts else None, promote,
        num_stages=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
