# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""One launch multiplies every expert's rows by its weight, or adds up every expert's weight gradient.

Both read the token counts on the device. `torch._grouped_mm` does too, but it needs the weights in one
array, and can neither add into an FP32 gradient nor take per-tensor FP8 scales.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels.launch import Stack, kernel_for, multiprocessors
from train_kernels.layout import TILE, Layout


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth_bytes: int
    stages: int
    warps: int
    pieces: int  # the result leaves through shared memory in this many slices
    per_sm: int = 1
    promote: int | None = None
    band: int = 8
    mode: int = 0


PRODUCT = Tiling(TILE, 256, 128, 4, 8, 2)
GRADIENT = Tiling(128, 256, 128, 4, 8, 4)


def _expert_rows(layout: Layout) -> list[slice]:
    return [slice(at, at + n) for at, n in zip(layout.starts.tolist(), layout.counts.tolist(), strict=False)]


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@triton.jit
def _place(tile, down, ACROSS: tl.constexpr, BAND: tl.constexpr):
    """Walk the tiles in bands of rows, so that those in flight share their operands in the L2 cache."""
    band_start = tile // (BAND * ACROSS) * BAND
    height = tl.maximum(tl.minimum(down - band_start, BAND), 1)
    within = tile % (BAND * ACROSS)
    return band_start + within % height, within // height


@triton.jit
def _halves(block):
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _write(out, block, matrix, row, column, ADD: tl.constexpr):
    if block.shape[1] > out.block_shape[2]:
        left, right = _halves(block)
        _write(out, left, matrix, row, column, ADD)
        _write(out, right, matrix, row, column + left.shape[1], ADD)
    elif ADD:
        out.atomic_add([matrix, row, column], block.to(out.dtype).reshape(out.block_shape))
    else:
        out.store([matrix, row, column], block.to(out.dtype).reshape(out.block_shape))


def multiply_reference(
    rows: Tensor,
    weights: Stack,
    layout: Layout,
    dtype: torch.dtype,
    *,
    transpose: bool,
    scales: tuple[Tensor, Stack] | None = None,
) -> Tensor:
    out = rows.new_zeros(len(rows), weights.base.shape[0 if transpose else 1], dtype=dtype)
    for expert, own in enumerate(_expert_rows(layout)):
        weight = _wide(weights.tensors[expert].view(weights.base.dtype))
        product = _wide(rows[own]) @ (weight.T if transpose else weight)
        out[own] = product * (scales[0] * scales[1].tensors[expert]) if scales else product
    return out


@triton.jit(do_not_specialize=["scale_stride"])
def _multiply(
    rows,
    weights,
    out,
    weight_index,
    tile_expert,
    used_rows,
    row_scale,
    weight_scales,
    scale_index,
    scale_stride,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BAND: tl.constexpr,
    PROMOTE: tl.constexpr,
    MODE: tl.constexpr,
):
    ROWS: tl.constexpr = rows.block_shape[0]
    STEP: tl.constexpr = rows.block_shape[1]
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down = tl.load(used_rows) // ROWS
    # Loads run a tile ahead of stores. A counter of its own keeps the two ends of the pipeline apart.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(
        tl.program_id(0), down * across, PROGRAMS, flatten=MODE == 0, warp_specialize=MODE == 2
    ):
        i, j = _place(tile, down, across, BAND)
        matrix = tl.load(weight_index + tl.load(tile_expert + i)).to(tl.int32)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(0, DEPTH, STEP):
            left = rows.load([i * ROWS, k])
            if TRANSPOSE:
                right = weights.load([matrix, j * COLUMNS, k]).reshape(COLUMNS, STEP).T
            else:
                right = weights.load([matrix, k, j * COLUMNS]).reshape(STEP, COLUMNS)
            total = tl.dot(left, right, total, input_precision="ieee", max_num_imprecise_acc=PROMOTE)
        finished += PROGRAMS
        i, j = _place(finished, down, across, BAND)
        if row_scale is not None:
            at = tl.load(scale_index + tl.load(tile_expert + i)) * scale_stride
            total *= tl.load(row_scale) * tl.load(weight_scales + at)
        _write(out, total, 0, i * ROWS, j * COLUMNS, False)


@kernel_for(multiply_reference)
def multiply(
    rows: Tensor,
    weights: Stack,
    layout: Layout,
    dtype: torch.dtype,
    *,
    transpose: bool,
    scales: tuple[Tensor, Stack] | None = None,
) -> Tensor:
    """`rows @ weight`, or `rows @ weight.T`. FP8 needs the latter, and the scales of both."""
    tiling, width = PRODUCT, weights.base.shape[0 if transpose else 1]
    step, programs = tiling.depth_bytes // rows.element_size(), multiprocessors(rows.device) * tiling.per_sm
    out = rows.new_empty(len(rows), width, dtype=dtype)
    _multiply[(programs,)](
        TensorDescriptor.from_tensor(rows, [TILE, step]),
        weights.descriptor(tiling.columns, step) if transpose else weights.descriptor(step, tiling.columns),
        TensorDescriptor.from_tensor(out.unsqueeze(0), [1, TILE, tiling.columns // tiling.pieces]),
        weights.index,
        layout.tile_expert,
        layout.used_rows,
        *((scales[0], scales[1].base, scales[1].index, scales[1].stride) if scales else (None,) * 4),
        width,
        rows.shape[1],
        transpose,
        tiling.columns,
        programs,
        tiling.band,
        tiling.promote,
        tiling.mode,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return out


def add_weight_gradients_reference(
    grad: Tensor, inputs: Tensor, totals: Stack, layout: Layout, scale: Tensor | None = None
) -> None:
    if scale is not None:
        grad, inputs = (tiles.mT.flatten(0, 1) for tiles in (grad, inputs))
    for total, own in zip(totals.tensors, _expert_rows(layout), strict=True):
        total += _wide(grad[own]).T @ _wide(inputs[own]) * (1 if scale is None else scale)


@triton.jit
def _gradient_step(grad, inputs, total, token, row, column, TILED: tl.constexpr, PROMOTE: tl.constexpr):
    if TILED:
        STEP: tl.constexpr = grad.block_shape[2]
        left = grad.load([token // STEP, row, 0]).reshape(total.shape[0], STEP)
        right = inputs.load([token // STEP, column, 0]).reshape(total.shape[1], STEP).T
    else:
        left, right = grad.load([token, row]).T, inputs.load([token, column])
    return tl.dot(left, right, total, input_precision="ieee", max_num_imprecise_acc=PROMOTE)


@triton.jit
def _add_weight_gradients(
    grad,
    inputs,
    totals,
    total_index,
    starts,
    counts,
    scale,
    EXPERTS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BAND: tl.constexpr,
    PROMOTE: tl.constexpr,
    MODE: tl.constexpr,
):
    ROWS: tl.constexpr = totals.block_shape[1]
    TILES: tl.constexpr = DOWN * ACROSS
    if MODE == 1:
        for tile in range(tl.program_id(0), EXPERTS * TILES, PROGRAMS):
            expert = tile // TILES
            i, j = _place(tile % TILES, DOWN, ACROSS, BAND)
            start, count = tl.load(starts + expert), tl.load(counts + expert)
            matrix = tl.load(total_index + expert).to(tl.int32)
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for token in range(start, start + count, STEP):
                total = _gradient_step(
                    grad, inputs, total, token, i * ROWS, j * COLUMNS, scale is not None, PROMOTE
                )
            if scale is not None:
                total *= tl.load(scale)
            _write(totals, total, matrix, i * ROWS, j * COLUMNS, True)
    else:
        # Experts differ in depth, so the loops over tiles and tokens are merged by hand: the next tile's
        # loads then overlap this tile's stores.
        every = tl.arange(0, triton.next_power_of_2(EXPERTS))
        depths = tl.maximum(tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), STEP), 1)
        before = every * TILES + (PROGRAMS - 1 - tl.program_id(0))
        mine = tl.where(every < EXPERTS, (before + TILES) // PROGRAMS - before // PROGRAMS, 0)
        tile = tl.program_id(0) - PROGRAMS
        finished = tile
        token, end, i, j = 0, 0, 0, 0
        factor = 1.0 if scale is None else tl.load(scale)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for _ in range(tl.sum(mine * depths)):
            if token >= end:
                tile += PROGRAMS
                i, j = _place(tile % TILES, DOWN, ACROSS, BAND)
                token = tl.load(starts + tile // TILES)
                end = token + tl.load(counts + tile // TILES)
            total = _gradient_step(
                grad, inputs, total, token, i * ROWS, j * COLUMNS, scale is not None, PROMOTE
            )
            token += STEP
            if token >= end:
                finished += PROGRAMS
                expert = finished // TILES
                row, column = _place(finished % TILES, DOWN, ACROSS, BAND)
                matrix = tl.load(total_index + expert).to(tl.int32)
                # An empty expert has multiplied its neighbour's rows. A store out of bounds is dropped.
                row = tl.where(tl.load(counts + expert) > 0, row, DOWN)
                _write(totals, total * factor, matrix, row * ROWS, column * COLUMNS, True)
                total = tl.zeros([ROWS, COLUMNS], tl.float32)


@kernel_for(add_weight_gradients_reference)
def add_weight_gradients(
    grad: Tensor, inputs: Tensor, totals: Stack, layout: Layout, scale: Tensor | None = None
) -> None:
    """Add each expert's `grad.T @ inputs` to its total. FP8 operands come transposed, with one `scale`."""
    tiling, (height, width) = GRADIENT, totals.base.shape
    step = tiling.depth_bytes // grad.element_size()
    down, across = triton.cdiv(height, tiling.rows), triton.cdiv(width, tiling.columns)
    programs = multiprocessors(grad.device) * tiling.per_sm or down * across * len(layout.counts)
    operands = (
        TensorDescriptor.from_tensor(operand, [step, size] if scale is None else [1, size, step])
        for operand, size in ((grad, tiling.rows), (inputs, tiling.columns))
    )
    _add_weight_gradients[(programs,)](
        *operands,
        totals.descriptor(tiling.rows, tiling.columns // tiling.pieces),
        totals.index,
        layout.starts,
        layout.counts,
        scale,
        len(layout.counts),
        down,
        across,
        tiling.columns,
        step,
        programs,
        tiling.band,
        tiling.promote,
        tiling.mode,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
