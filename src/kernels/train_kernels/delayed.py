# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""SwiGLU straight to FP8, for delayed scaling: the scale is known, so the result never exists in BF16."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.activation import (
    activate_backward_reference,
    activate_reference,
    activation_of,
    swiglu_gradients,
)
from train_kernels.fp8 import raise_amax
from train_kernels.launch import kernel_for

_TILING = 16, 256, 4  # rows, columns, warps


class DelayedScale(NamedTuple):
    """What a kernel needs to quantize one tensor under delayed scaling."""

    multiplier: Tensor
    amax: Tensor  # is raised to this tensor's, for later steps
    dtype: torch.dtype


def swiglu_to_fp8_reference(
    hidden: Tensor, scale: DelayedScale, grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if grad is None:
        values, amax = activate_reference(hidden.float(), True)
    else:
        values, amax, _ = activate_backward_reference(grad.float(), hidden.float(), True)
    scale.amax.clamp_(min=amax.view_as(scale.amax))
    largest = torch.finfo(scale.dtype).max
    return (values * scale.multiplier).clamp(-largest, largest).to(scale.dtype), 1 / scale.multiplier.view(1)


@triton.jit
def _swiglu_to_fp8(
    hidden, grad, multiplier, amax, data, scale, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at_gate = (row < rows) & (column < WIDTH), row * (2 * WIDTH) + column
    factor = tl.load(multiplier)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, 1 / factor)
    gate = tl.load(hidden + at_gate, inside, 0.0).to(tl.float32)
    linear = tl.load(hidden + at_gate + WIDTH, inside, 0.0).to(tl.float32)
    if grad is None:
        values = activation_of(gate, linear)
        tl.store(data + row * WIDTH + column, (values * factor).to(data.dtype.element_ty), inside)
        raise_amax(amax, tl.abs(values))
    else:
        upstream = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
        grad_gate, grad_linear = swiglu_gradients(upstream, gate, linear)
        tl.store(data + at_gate, (grad_gate * factor).to(data.dtype.element_ty), inside)
        tl.store(data + at_gate + WIDTH, (grad_linear * factor).to(data.dtype.element_ty), inside)
        raise_amax(amax, tl.maximum(tl.abs(grad_gate), tl.abs(grad_linear)))


@kernel_for(swiglu_to_fp8_reference)
def swiglu_to_fp8(hidden: Tensor, scale: DelayedScale, grad: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The activation or, given its gradient, the gradient of `hidden`: as data, and the scale of that."""
    (block_rows, block_columns, warps), rows, width = _TILING, len(hidden), hidden.shape[1] // 2
    data = hidden.new_empty(rows, width if grad is None else 2 * width, dtype=scale.dtype)
    inverse = hidden.new_empty(1, dtype=torch.float32)
    _swiglu_to_fp8[(triton.cdiv(width, block_columns), triton.cdiv(rows, block_rows))](
        hidden, grad, scale.multiplier, scale.amax, data, inverse, rows, width, block_rows, block_columns,
        num_warps=warps,
    )  # fmt: skip
    return data, inverse
