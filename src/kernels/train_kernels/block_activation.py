# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The activation, or its gradient, straight to block-scaled FP8: the result never exists in BF16.

With a `routing` the rows are the experts'. Without one they are a dense layer's, and the result is laid out
as Transformer Engine has it. The activation's width is a multiple of the block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.activation import (
    Routing,
    activate_backward_reference,
    activate_reference,
    activation_of,
    load_probs,
    route_arguments,
    squared_relu_gradient,
    swiglu_gradients,
)
from train_kernels.blockwise import BLOCK, Operands, new_operands, operands_reference, store_operands
from train_kernels.launch import kernel_for

_WARPS = 8


def activate_to_blocks_reference(
    hidden: Tensor,
    gated: bool,
    dtype: torch.dtype,
    routing: Routing | None = None,
    grad: Tensor | None = None,
) -> tuple[Operands, Tensor | None]:
    if grad is None:
        values, grad_probs = activate_reference(hidden.float(), gated, routing).values, None
    else:
        values, _, grad_probs = activate_backward_reference(grad.float(), hidden.float(), gated, routing)
    return operands_reference(values, dtype, by_tile=routing is not None), grad_probs


@triton.jit(do_not_specialize=["routes"])
def _activate_to_blocks(
    hidden, grad, data, scales, transposed, transposed_scales, grad_probs, routes, probs, row_route,
    used_rows, rows, WIDTH: tl.constexpr, GATED: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One block of the result. Those of a gate and its linear part are neighbours, which read the same."""
    ROUTED: tl.constexpr = probs is not None
    HALVES: tl.constexpr = 2 if GATED and grad is not None else 1
    across, half, tile = tl.program_id(0) // HALVES, tl.program_id(0) % HALVES, tl.program_id(1).to(tl.int64)
    row, column = tile * BLOCK + tl.arange(0, BLOCK), across * BLOCK + tl.arange(0, BLOCK)[None, :]
    prob = 1.0
    if ROUTED:
        if tile * BLOCK >= tl.load(used_rows):
            return
        route, prob = load_probs(probs, row_route, row)
    inside = tl.broadcast_to(row[:, None] < rows, BLOCK, BLOCK)
    at_gate = hidden + row[:, None] * (WIDTH * (1 + GATED)) + column
    gate = tl.load(at_gate, inside, 0.0).to(tl.float32)
    linear = tl.load(at_gate + WIDTH, inside & (half == 0), 0.0).to(tl.float32) if GATED else None
    if grad is None:
        result = activation_of(gate, linear) * prob
    else:
        upstream = tl.load(grad + row[:, None] * WIDTH + column, inside, 0.0).to(tl.float32)
        if ROUTED:
            part = tl.sum(upstream * activation_of(gate, linear), 1)
            tl.store(grad_probs + across.to(tl.int64) * routes + route, part, (route >= 0) & (half == 0))
        if GATED:
            grad_gate, grad_linear = swiglu_gradients(upstream * prob, gate, linear)
            result = tl.where(half == 0, grad_gate, grad_linear)
        else:
            result = squared_relu_gradient(upstream * prob, gate)
    store_operands(
        result, data, scales, transposed, transposed_scales, tile, across + half * (WIDTH // BLOCK), rows,
        inside, WIDTH * HALVES, LARGEST, ROUTED,
    )  # fmt: skip


@kernel_for(activate_to_blocks_reference)
def activate_to_blocks(
    hidden: Tensor,
    gated: bool,
    dtype: torch.dtype,
    routing: Routing | None = None,
    grad: Tensor | None = None,
) -> tuple[Operands, Tensor | None]:
    """The activation or, given its gradient, the gradients of `hidden` and of the probabilities."""
    rows, width = len(hidden), hidden.shape[1] // (1 + gated)
    columns, across = width if grad is None else hidden.shape[1], width // BLOCK
    out = new_operands(hidden, rows, columns, dtype, by_tile=routing is not None)
    parts = routing.new_gradient_parts(across) if routing and grad is not None else None
    _activate_to_blocks[columns // BLOCK, triton.cdiv(rows, BLOCK)](
        hidden, grad, *out, parts, routing.probs.numel() if routing else 0, *route_arguments(routing),
        rows, width, gated, torch.finfo(dtype).max, BLOCK, num_warps=_WARPS,
    )  # fmt: skip
    return out, None if parts is None else parts.sum(0)
