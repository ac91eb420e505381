# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""SwiGLU straight to FP8, for delayed scaling: the scale is known, so the result never exists in BF16."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.activation import activate_backward_reference, activate_reference, swiglu_gradients
from train_kernels.fp8 import Quantized, raise_amax
from train_kernels.launch import kernel_for

_TILING = 64, 128, 8  # rows, columns, warps


class DelayedScale(NamedTuple):
    multiplier: Tensor
    amax: Tensor  # is raised to this tensor's, for later steps
    dtype: torch.dtype


def swiglu_to_fp8_reference(hidden: Tensor, scale: DelayedScale, grad: Tensor | None = None) -> Quantized:
    if grad is None:
        values, amax = activate_reference(hidden.float(), True)
    else:
        values, amax, _ = activate_backward_reference(grad.float(), hidden.float(), True)
    scale.amax.clamp_(min=amax.view_as(scale.amax))
    largest = torch.finfo(scale.dtype).max
    data = (values * scale.multiplier).clamp(-largest, largest).to(scale.dtype)
    return Quantized(data, data.T.contiguous(), 1 / scale.multiplier.view(1))


@triton.jit
def _emit(scaled, data, transposed, row, column, inside, rows, WIDTH: tl.constexpr):
    rounded = scaled.to(data.dtype.element_ty)
    tl.store(data + row * WIDTH + column, rounded, inside)
    tl.store(transposed + column.to(tl.int64) * rows + row, rounded, inside)


@triton.jit
def _swiglu_to_fp8(
    hidden, grad, multiplier, amax, data, transposed, scale, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    factor = tl.load(multiplier)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, 1 / factor)
    gate = tl.load(hidden + row * (2 * WIDTH) + column, inside, 0.0).to(tl.float32)
    linear = tl.load(hidden + row * (2 * WIDTH) + WIDTH + column, inside, 0.0).to(tl.float32)
    if grad is None:
        values = gate * tl.sigmoid(gate) * linear
        _emit(values * factor, data, transposed, row, column, inside, rows, WIDTH)
        raise_amax(amax, tl.abs(values))
    else:
        upstream = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
        grad_gate, grad_linear = swiglu_gradients(upstream, gate, linear)
        _emit(grad_gate * factor, data, transposed, row, column, inside, rows, 2 * WIDTH)
        _emit(grad_linear * factor, data, transposed, row, column + WIDTH, inside, rows, 2 * WIDTH)
        raise_amax(amax, tl.maximum(tl.abs(grad_gate), tl.abs(grad_linear)))


@kernel_for(swiglu_to_fp8_reference)
def swiglu_to_fp8(hidden: Tensor, scale: DelayedScale, grad: Tensor | None = None) -> Quantized:
    """The activation or, given its gradient, the gradient of `hidden`."""
    (block_rows, block_columns, warps), rows, width = _TILING, len(hidden), hidden.shape[1] // 2
    columns = width if grad is None else 2 * width
    out = Quantized(
        hidden.new_empty(rows, columns, dtype=scale.dtype),
        hidden.new_empty(columns, rows, dtype=scale.dtype),
        hidden.new_empty(1, dtype=torch.float32),
    )
    _swiglu_to_fp8[(triton.cdiv(width, block_columns), triton.cdiv(rows, block_rows))](
        hidden,
        grad,
        scale.multiplier,
        scale.amax,
        *out,
        rows,
        width,
        block_rows,
        block_columns,
        num_warps=warps,
    )
    return out
