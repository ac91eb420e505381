# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""SwiGLU or squared ReLU, times the router's probability where the rows are an expert's.

The backward pass gives the activation again, so it need not be kept. Each result comes with its
largest magnitude, which spares FP8 a pass over it.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.fp8 import raise_amax
from train_kernels.launch import kernel_for
from train_kernels.layout import ExpertLayout

_LOG2_E = tl.constexpr(math.log2(math.e))


class Routing(NamedTuple):
    """The experts' row layout, with the router's probabilities."""

    layout: ExpertLayout
    probs: Tensor  # [tokens, layout.slots]

    def new_gradient_parts(self, count: int) -> Tensor:
        """For programs that each see some columns. Atomic additions would come in another order each run."""
        return self.probs.new_zeros(count, *self.probs.shape, dtype=torch.float32)


class Activated(NamedTuple):
    """An activation's values, with their largest magnitude."""

    values: Tensor
    amax: Tensor


class Gradients(NamedTuple):
    """The gradients of an activation's input and of the router's probabilities."""

    hidden: Tensor
    amax: Tensor
    probs: Tensor | None


def _formula(hidden: Tensor, gated: bool, routing: Routing | None) -> Tensor:
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    gate, linear = wide.chunk(2, 1)
    values = F.silu(gate) * linear if gated else F.relu(wide).square()
    if routing is not None:
        probs, row_route = routing.probs.flatten(), routing.layout.row_route
        values = values * (probs if row_route is None else F.pad(probs, (0, 1))[row_route]).unsqueeze(1)
    return values.to(hidden.dtype)


def activate_reference(hidden: Tensor, gated: bool, routing: Routing | None = None) -> Activated:
    values = _formula(hidden, gated, routing)
    return Activated(values, values.abs().max().float().reshape(1))


def activate_backward_reference(
    grad: Tensor, hidden: Tensor, gated: bool, routing: Routing | None = None, *, restore: bool = False
) -> Gradients:
    with torch.enable_grad():
        hidden = hidden.detach().requires_grad_()
        if routing is not None:
            routing = Routing(routing.layout, routing.probs.detach().requires_grad_())
        values = _formula(hidden, gated, routing)
        grads = torch.autograd.grad(values, [hidden, routing.probs] if routing else [hidden], grad)
    if restore:
        grad.copy_(values.detach())
    return Gradients(grads[0], grads[0].abs().max().float().reshape(1), grads[1] if routing else None)


@triton.jit
def _sigmoid(values):
    """In five instructions. `tl.sigmoid` takes twice as many, to keep results below 1e-38."""
    root = tl.rsqrt(1 + tl.exp2(values * -_LOG2_E))
    return root * root


@triton.jit
def swiglu_gradients(upstream, gate, linear):
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return upstream * linear * (sigmoid + silu * (1 - sigmoid)), upstream * silu


@triton.jit
def activation_of(gate, linear):
    """Squared ReLU where `linear` is None."""
    return tl.where(gate < 0, 0.0, gate * gate) if linear is None else gate * _sigmoid(gate) * linear


@triton.jit
def squared_relu_gradient(upstream, gate):
    return tl.where(gate < 0, 0.0, upstream * 2 * gate)


@triton.jit
def load_probs(probs, row_route, rows):
    """Where the probabilities of these rows are, and their values as a column. Padding has zero."""
    route = rows if row_route is None else tl.load(row_route + rows)
    return route, tl.load(probs + route, route >= 0, 0.0).to(tl.float32)[:, None]


@triton.jit
def _activate(
    hidden,
    out,
    amax,
    probs,
    row_route,
    used_rows,
    rows,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first_row = tl.program_id(0) * ROWS
    if probs is not None:
        rows = tl.load(used_rows)
    if first_row < rows:
        row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        prob = 1.0
        if probs is not None:
            _, prob = load_probs(probs, row_route, first_row + tl.arange(0, ROWS))
        largest = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_column in range(0, WIDTH, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            inside = (row < rows) & (column < WIDTH)
            source = hidden + row * (WIDTH * (1 + GATED)) + column
            gate = tl.load(source, inside, 0.0).to(tl.float32)
            linear = tl.load(source + WIDTH, inside, 0.0).to(tl.float32) if GATED else None
            values = activation_of(gate, linear) * prob
            tl.store(out + row * WIDTH + column, values, inside)
            largest = tl.maximum(largest, tl.abs(values))
        raise_amax(amax, largest)


@triton.jit
def _activate_backward(
    grad,
    hidden,
    grad_hidden,
    amax,
    grad_probs,
    probs,
    row_route,
    used_rows,
    rows,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    RESTORE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first_row = tl.program_id(0) * ROWS
    if probs is not None:
        rows = tl.load(used_rows)
    if first_row < rows:
        row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        prob = 1.0
        if probs is not None:
            route, prob = load_probs(probs, row_route, first_row + tl.arange(0, ROWS))
        largest = tl.zeros([ROWS, COLUMNS], tl.float32)
        grad_prob = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_column in range(0, WIDTH, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            inside = (row < rows) & (column < WIDTH)
            offset = row * (WIDTH * (1 + GATED)) + column
            upstream = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
            gate = tl.load(hidden + offset, inside, 0.0).to(tl.float32)
            if GATED:
                linear = tl.load(hidden + offset + WIDTH, inside, 0.0).to(tl.float32)
                values = activation_of(gate, linear)
                grad_gate, grad_linear = swiglu_gradients(upstream * prob, gate, linear)
                tl.store(grad_hidden + offset + WIDTH, grad_linear, inside)
                largest = tl.maximum(largest, tl.abs(grad_linear))
            else:
                values, grad_gate = activation_of(gate, None), squared_relu_gradient(upstream * prob, gate)
            tl.store(grad_hidden + offset, grad_gate, inside)
            largest = tl.maximum(largest, tl.abs(grad_gate))
            grad_prob += upstream * values
            if RESTORE:
                tl.store(grad + row * WIDTH + column, values * prob, inside)
        raise_amax(amax, largest)
        if probs is not None:
            tl.store(grad_probs + route, tl.sum(grad_prob, 1), route >= 0)


_BLOCK = 1024


def _block(width: int) -> tuple[int, int]:
    """Rows and columns that give each thread 16 bytes of every operand, and waste no column."""
    columns = max(min(width & -width, 1024), 64)
    return _BLOCK // columns, columns


def route_arguments(routing: Routing | None) -> tuple[Tensor | None, ...]:
    if routing is None:
        return None, None, None
    return routing.probs, routing.layout.row_route, routing.layout.used_rows


@kernel_for(activate_reference)
def activate(hidden: Tensor, gated: bool, routing: Routing | None = None) -> Activated:
    rows, width = len(hidden), hidden.shape[1] // (1 + gated)
    out = Activated(hidden.new_empty(rows, width), hidden.new_zeros(1, dtype=torch.float32))
    block = _block(width)
    _activate[(triton.cdiv(rows, block[0]),)](
        hidden, *out, *route_arguments(routing), rows, width, gated, *block
    )
    return out


@kernel_for(activate_backward_reference)
def activate_backward(
    grad: Tensor, hidden: Tensor, gated: bool, routing: Routing | None = None, *, restore: bool = False
) -> Gradients:
    """With `restore`, `grad` is overwritten with the activation."""
    rows, width = grad.shape
    grad_probs = torch.zeros_like(routing.probs) if routing else None
    out = Gradients(torch.empty_like(hidden), hidden.new_zeros(1, dtype=torch.float32), grad_probs)
    block = _block(width)
    _activate_backward[(triton.cdiv(rows, block[0]),)](
        grad, hidden, *out, *route_arguments(routing), rows, width, gated, restore, *block
    )
    return out
