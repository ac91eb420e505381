# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The two GEMMs beside the experts' activation, with it or its gradient in their epilogues.

In BF16 they can also gather their rows from the tokens as they load. Both ideas are SonicMoE's (Guo et al.,
2025). The results are those of `grouped_gemm.multiply` and `activation`, with one pass less over each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels.activation import (
    Activated,
    Gradients,
    Routing,
    activate_backward_reference,
    activate_reference,
    activation_of,
    load_probs,
    squared_relu_gradient,
    swiglu_gradients,
)
from train_kernels.fp8 import raise_amax
from train_kernels.grouped_gemm import (
    ROWS,
    STEP_BYTES,
    Tiling,
    halves,
    is_deep,
    multiply_reference,
    place,
    product,
    programs_of,
    rescaled,
    scale_arguments,
    write,
)
from train_kernels.launch import Stack, kernel_for
from train_kernels.layout import TILE, ExpertLayout
from train_kernels.permute import permute_reference

Scales = tuple[Tensor, Stack] | None  # In FP8, those of the rows and of the weights.
_FORWARD = Tiling(TILE, 256, stages=4, warps=8, pieces=2, tiles_each=2)
_BACKWARD = Tiling(TILE, 256, stages=4, warps=8, pieces=4, tiles_each=2)
_IN_FP32 = Tiling(TILE, 64, stages=2, warps=8, pieces=2)
_GATHERED_WIDTH = 1024


def gathering_pays(layout: ExpertLayout, width: int) -> bool:
    """It slows the GEMMs by more than a permute takes, unless the experts are narrow and have few tokens."""
    return width <= _GATHERED_WIDTH and not is_deep(layout)


def _left_operand(rows: Tensor, step: int, gather: bool) -> Tensor | TensorDescriptor:
    return rows if gather else TensorDescriptor.from_tensor(rows, [TILE, step])


def _by_half(matrix: Tensor, width: int, columns: int) -> TensorDescriptor:
    """As [halves, rows, width], so that no block reaches from the gate's half into the other."""
    return TensorDescriptor.from_tensor(matrix.unflatten(1, (-1, width)).transpose(0, 1), [1, TILE, columns])


def project_and_activate_reference(
    rows: Tensor, weights: Stack, routing: Routing, dtype: torch.dtype,
    *, gated: bool, gather: bool = False, scales: Scales = None, shares_gpu: bool = False,
) -> tuple[Tensor, Activated]:  # fmt: skip
    rows = permute_reference(rows, routing.layout) if gather else rows
    hidden = multiply_reference(rows, weights, routing.layout, dtype, transpose=True, scales=scales)
    return hidden, activate_reference(hidden, gated, routing)


@triton.jit
def _finish_forward(gate, linear, hidden, out, prob, row, column):
    """Returns the largest magnitude of each row."""
    if gate.shape[1] > out.block_shape[2]:
        left, right = halves(gate)
        linear_left, linear_right = (None, None) if linear is None else halves(linear)
        largest = _finish_forward(left, linear_left, hidden, out, prob, row, column)
        others = _finish_forward(right, linear_right, hidden, out, prob, row, column + left.shape[1])
        return tl.maximum(largest, others)
    else:
        write(hidden, gate, 0, row, column, False)
        if linear is not None:
            write(hidden, linear, 1, row, column, False)
        values = activation_of(gate, linear) * prob
        write(out, values, 0, row, column, False)
        return tl.max(tl.abs(values), 1)


@triton.jit(do_not_specialize=["scale_stride"])
def _project_and_activate(
    rows, gather_by, weights, hidden, out, amax, probs, row_route, weight_index, tile_expert, used_rows,
    row_scale, weight_scales, scale_index, scale_stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SLOTS: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    OWN: tl.constexpr = COLUMNS // (1 + GATED)  # columns of the activation, in a tile
    across: tl.constexpr = (WIDTH + OWN - 1) // OWN
    down, programs = tl.load(used_rows) // ROWS, tl.num_programs(0)
    finished, largest = tl.program_id(0) - programs, tl.zeros([ROWS], tl.float32)
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        i, j = place(tile, down, across)
        matrix = tl.load(weight_index + tl.load(tile_expert + i)).to(tl.int32)
        total = product(rows, gather_by, weights, matrix, i * ROWS, j * OWN, DEPTH, SLOTS, True, COLUMNS)
        finished += programs
        i, j = place(finished, down, across)
        _, prob = load_probs(probs, row_route, i * ROWS + tl.arange(0, ROWS))
        total = rescaled(total, tl.load(tile_expert + i), row_scale, weight_scales, scale_index, scale_stride)
        gate, linear = halves(total) if GATED else (total, None)
        largest = tl.maximum(largest, _finish_forward(gate, linear, hidden, out, prob, i * ROWS, j * OWN))
    if row_scale is not None:
        raise_amax(amax, largest)


@kernel_for(project_and_activate_reference)
def project_and_activate(
    rows: Tensor, weights: Stack, routing: Routing, dtype: torch.dtype,
    *, gated: bool, gather: bool = False, scales: Scales = None, shares_gpu: bool = False,
) -> tuple[Tensor, Activated]:  # fmt: skip
    """`rows @ weight.T`, and its activation. Only FP8, which has `scales`, gets the largest magnitude."""
    tiling, layout = _IN_FP32 if dtype == torch.float32 else _FORWARD, routing.layout
    (height, depth), step = weights.base.shape, STEP_BYTES // rows.element_size()
    width, own, piece = height // (1 + gated), tiling.columns // (1 + gated), tiling.columns // tiling.pieces
    hidden = rows.new_empty(layout.rows, height, dtype=dtype)
    out = Activated(hidden.new_empty(layout.rows, width), _new_amax(rows, scales))
    _project_and_activate[(programs_of(tiling, hidden, triton.cdiv(width, own), shares_gpu),)](
        _left_operand(rows, step, gather), layout.row_route if gather else None,
        weights.descriptor(tiling.columns, step, halved=gated),
        _by_half(hidden, width, piece), _by_half(out.values, width, piece), out.amax,
        routing.probs, layout.row_route, weights.index, layout.tile_expert, layout.used_rows,
        *scale_arguments(scales), width, depth, layout.slots, gated, tiling.columns,
        num_stages=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return hidden, out


def _new_amax(rows: Tensor, scales: Scales) -> Tensor:
    return (rows.new_zeros if scales else rows.new_empty)(1, dtype=torch.float32)


def project_back_reference(
    grad: Tensor, weights: Stack, hidden: Tensor, routing: Routing,
    *, gated: bool, gather: bool = False, scales: Scales = None, shares_gpu: bool = False,
) -> tuple[Gradients, Tensor | None]:  # fmt: skip
    rows, in_fp8 = permute_reference(grad, routing.layout) if gather else grad, scales is not None
    values = multiply_reference(rows, weights, routing.layout, hidden.dtype, transpose=in_fp8, scales=scales)
    gradients = activate_backward_reference(values, hidden, gated, routing, restore=not in_fp8)
    return gradients, None if in_fp8 else values


@triton.jit
def _finish_backward(
    upstream, hidden, grad_hidden, activated, prob, row, column,
    WIDTH: tl.constexpr, GATED: tl.constexpr, PIECE: tl.constexpr,
):  # fmt: skip
    """Returns the largest magnitude of each row, and this tile's part of its probability's gradient."""
    if upstream.shape[1] > PIECE:
        left, right = halves(upstream)
        tensors = hidden, grad_hidden, activated
        largest, part = _finish_backward(left, *tensors, prob, row, column, WIDTH, GATED, PIECE)
        column += left.shape[1]
        others, other_part = _finish_backward(right, *tensors, prob, row, column, WIDTH, GATED, PIECE)
        return tl.maximum(largest, others), part + other_part
    else:
        rows, columns = (
            (row + tl.arange(0, ROWS)[:, None]).to(tl.int64),
            column + tl.arange(0, PIECE)[None, :],
        )
        at_gate, inside = rows * (WIDTH * (1 + GATED)) + columns, columns < WIDTH
        upstream = upstream.to(tl.float32)
        gate = tl.load(hidden + at_gate, inside, 0.0).to(tl.float32)
        if GATED:
            linear = tl.load(hidden + at_gate + WIDTH, inside, 0.0).to(tl.float32)
            values = activation_of(gate, linear)
            grad_gate, grad_linear = swiglu_gradients(upstream * prob, gate, linear)
            tl.store(grad_hidden + at_gate + WIDTH, grad_linear, inside)
            magnitudes = tl.maximum(tl.abs(grad_gate), tl.abs(grad_linear))
        else:
            values, grad_gate = activation_of(gate, None), squared_relu_gradient(upstream * prob, gate)
            magnitudes = tl.abs(grad_gate)
        tl.store(grad_hidden + at_gate, grad_gate, inside)
        if activated is not None:
            tl.store(activated + rows * WIDTH + columns, values * prob, inside)
        return tl.max(magnitudes, 1), tl.sum(upstream * values, 1)


@triton.jit(do_not_specialize=["scale_stride", "routes"])
def _project_back(
    rows, gather_by, weights, hidden, grad_hidden, activated, amax, grad_probs, routes, probs, row_route,
    weight_index, tile_expert, used_rows, row_scale, weight_scales, scale_index, scale_stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SLOTS: tl.constexpr, GATED: tl.constexpr,
    COLUMNS: tl.constexpr, PIECE: tl.constexpr,
):  # fmt: skip
    IN_FP8: tl.constexpr = row_scale is not None
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down, programs = tl.load(used_rows) // ROWS, tl.num_programs(0)
    finished, largest = tl.program_id(0) - programs, tl.zeros([ROWS], tl.float32)
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        i, j = place(tile, down, across)
        matrix = tl.load(weight_index + tl.load(tile_expert + i)).to(tl.int32)
        total = product(
            rows, gather_by, weights, matrix, i * ROWS, j * COLUMNS, DEPTH, SLOTS, IN_FP8, COLUMNS
        )
        finished += programs
        i, j = place(finished, down, across)
        route, prob = load_probs(probs, row_route, i * ROWS + tl.arange(0, ROWS))
        total = rescaled(total, tl.load(tile_expert + i), row_scale, weight_scales, scale_index, scale_stride)
        magnitudes, part = _finish_backward(
            total.to(hidden.dtype.element_ty), hidden, grad_hidden, activated, prob, i * ROWS, j * COLUMNS,
            WIDTH, GATED, PIECE,
        )  # fmt: skip
        tl.store(grad_probs + j.to(tl.int64) * routes + route, part, route >= 0)
        largest = tl.maximum(largest, magnitudes)
    if IN_FP8:
        raise_amax(amax, largest)


@kernel_for(project_back_reference)
def project_back(
    grad: Tensor, weights: Stack, hidden: Tensor, routing: Routing,
    *, gated: bool, gather: bool = False, scales: Scales = None, shares_gpu: bool = False,
) -> tuple[Gradients, Tensor | None]:  # fmt: skip
    """From the gradient of the second layer's output to that of `hidden`.

    BF16 also gets the activation again. FP8 has kept that, and gives the transposed weights.
    """
    tiling, layout, probs = _IN_FP32 if hidden.dtype == torch.float32 else _BACKWARD, *routing
    width, step = hidden.shape[1] // (1 + gated), STEP_BYTES // grad.element_size()
    across, grad_hidden = triton.cdiv(width, tiling.columns), torch.empty_like(hidden)
    activated, amax = None if scales else hidden.new_empty(len(hidden), width), _new_amax(grad, scales)
    grad_probs = routing.new_gradient_parts(across)
    _project_back[(programs_of(tiling, hidden, across, shares_gpu),)](
        _left_operand(grad, step, gather), layout.row_route if gather else None,
        weights.descriptor(tiling.columns, step) if scales else weights.descriptor(step, tiling.columns),
        hidden, grad_hidden, activated, amax, grad_probs, probs.numel(), probs, layout.row_route,
        weights.index, layout.tile_expert, layout.used_rows, *scale_arguments(scales),
        width, grad.shape[1], layout.slots, gated,
        tiling.columns, tiling.columns // tiling.pieces,
        num_stages=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return Gradients(grad_hidden, amax, grad_probs.sum(0)), activated
