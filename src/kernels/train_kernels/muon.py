# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Muon on a batch of matrices: one pass before the Newton-Schulz steps, and one after them.

Two of a step's three products are symmetric, so only the tiles on and below their diagonals are computed.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels.launch import kernel_for, pointer_at

_BLOCK, _WARPS = 4096, 8
_SMALLEST_NORM = 1e-7
# Two programs then fit on an SM, and one multiplies while the other adds and stores.
_TILE, _STEP, _STAGES = 128, 64, 3
_UNIT_BYTES = 16  # of a descriptor's rows, and of the widest load

Coefficients = tuple[float, float, float]  # A step takes X to aX + b(XX')X + c(XX')^2 X.


class Directions(NamedTuple):
    """The matrices that are to be orthogonalized."""

    matrices: Tensor  # [batch, rows, columns]
    norms: Tensor  # [batch], from before they were rounded


def _addresses(*lists: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """A table with a row for each matrix, and whether all of them allow the widest loads."""
    table = torch.tensor(
        [[each.data_ptr() for each in row] for row in zip(*lists, strict=True)], device="cpu"
    )
    return table.to(lists[0][0].device, non_blocking=True), not (table % _UNIT_BYTES).any()


def advance_reference(
    out: Tensor, grads: Sequence[Tensor], momenta: Sequence[Tensor], beta: float, nesterov: bool
) -> Directions:
    norms = out.new_empty(len(out), dtype=torch.float32)
    for index, (grad, momentum) in enumerate(zip(grads, momenta, strict=True)):
        momentum.lerp_(grad, 1 - beta)
        direction = grad.lerp(momentum, beta) if nesterov else momentum
        out[index], norms[index] = direction, direction.norm()
    return Directions(out, norms)


@triton.jit
def _advance(
    table, out, squares, size, beta, rest, NESTEROV: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
):
    block, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(pointer_at(table + 2 * matrix, tl.float32, ALIGNED) + at, at < size, 0.0)
    momenta = pointer_at(table + 2 * matrix + 1, tl.float32, ALIGNED) + at
    momentum = tl.load(momenta, at < size, 0.0)
    momentum += rest * (grad - momentum)
    tl.store(momenta, momentum, at < size)
    direction = beta * momentum + rest * grad if NESTEROV else momentum
    tl.store(out + matrix * size + at, direction, at < size)
    tl.store(squares + matrix * tl.num_programs(0) + block, tl.sum(direction * direction))


@kernel_for(advance_reference)
def advance(
    out: Tensor, grads: Sequence[Tensor], momenta: Sequence[Tensor], beta: float, nesterov: bool
) -> Directions:
    """Move the momenta towards the gradients, both in FP32, and fill `out` with the directions."""
    size, (table, aligned) = grads[0].numel(), _addresses(grads, momenta)
    squares = out.new_empty(len(out), triton.cdiv(size, _BLOCK), dtype=torch.float32)
    _advance[squares.shape[1], len(out)](
        table, out, squares, size, float(beta), 1.0 - beta, nesterov, aligned, _BLOCK, num_warps=_WARPS
    )
    return Directions(out, squares.sum(1).sqrt())


def product_reference(
    left: Tensor, right: Tensor, scales: Tensor, addend: Tensor | None = None,
    *, alpha: float = 1.0, beta: float = 0.0, symmetric: bool = False,
) -> Tensor:  # fmt: skip
    total = left.float() @ right.float()
    total *= alpha
    if addend is not None:
        total.add_(addend, alpha=beta)
    return total.mul_(scales[:, None, None]).to(left.dtype)


@triton.jit
def _load(matrices, matrix, row, column, TRANSPOSED: tl.constexpr):
    block = matrices.load([matrix, column, row] if TRANSPOSED else [matrix, row, column])
    block = block.reshape(block.shape[1], block.shape[2])
    return block.T if TRANSPOSED else block


@triton.jit
def _product(
    left, right, addend, out, scales, alpha, beta, depth,
    LEFT_TRANSPOSED: tl.constexpr, RIGHT_TRANSPOSED: tl.constexpr, SYMMETRIC: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    column, row, matrix = tl.program_id(0) * TILE, tl.program_id(1) * TILE, tl.program_id(2)
    if SYMMETRIC and column > row:
        return
    total = tl.zeros([TILE, TILE], tl.float32)
    for k in range(0, depth, STEP):
        rows = _load(left, matrix, row, k, LEFT_TRANSPOSED)
        total = tl.dot(rows, _load(right, matrix, k, column, RIGHT_TRANSPOSED), total)
    total *= alpha
    if addend is not None:
        total += beta * _load(addend, matrix, row, column, False).to(tl.float32)
    rounded = (total * tl.load(scales + matrix)).to(out.dtype)
    out.store([matrix, row, column], rounded.reshape(out.block_shape))
    if SYMMETRIC and column < row:
        out.store([matrix, column, row], rounded.T.reshape(out.block_shape))


def _blocks(matrices: Tensor, rows: int, columns: int) -> TensorDescriptor:
    if matrices.is_contiguous():
        return TensorDescriptor.from_tensor(matrices, [1, rows, columns])
    return TensorDescriptor.from_tensor(matrices.mT, [1, columns, rows])


@kernel_for(product_reference)
def product(
    left: Tensor, right: Tensor, scales: Tensor, addend: Tensor | None = None,
    *, alpha: float = 1.0, beta: float = 0.0, symmetric: bool = False,
) -> Tensor:  # fmt: skip
    """`scale * (alpha * left @ right + beta * addend)` for each matrix, rounded once to BF16."""
    (batch, height, depth), width = left.shape, right.shape[2]
    out = left.new_empty(batch, height, width)
    _product[triton.cdiv(width, _TILE), triton.cdiv(height, _TILE), batch](
        _blocks(left, _TILE, _STEP), _blocks(right, _STEP, _TILE),
        None if addend is None else _blocks(addend, _TILE, _TILE), _blocks(out, _TILE, _TILE),
        scales, float(alpha), float(beta), depth,
        not left.is_contiguous(), not right.is_contiguous(), symmetric, _TILE, _STEP, num_stages=_STAGES,
    )  # fmt: skip
    return out


def fits_descriptors(shape: Sequence[int]) -> bool:
    return all(size * torch.bfloat16.itemsize % _UNIT_BYTES == 0 for size in shape)


def orthogonalize(directions: Directions, steps: Iterable[Coefficients]) -> Tensor:
    """The first step also divides each matrix by its norm. In FP32, the products are PyTorch's."""
    x, scales = directions.matrices, 1 / directions.norms.clamp(min=_SMALLEST_NORM)
    multiply = product if x.dtype == torch.bfloat16 else product_reference
    tall, ones = x.shape[1] > x.shape[2], torch.ones_like(scales)
    for a, b, c in steps:
        gram = multiply(*((x.mT, x) if tall else (x, x.mT)), scales.square(), symmetric=True)
        gram = multiply(gram, gram, ones, gram, alpha=c, beta=b, symmetric=True)
        x, scales = multiply(*((x, gram) if tall else (gram, x)), scales, x, beta=a), ones
    return x


def descend_reference(updates: Tensor, weights: Sequence[Tensor], kept: float, rate: float) -> None:
    for update, weight in zip(updates, weights, strict=True):
        weight.mul_(kept).sub_(update, alpha=rate)


@triton.jit
def _descend(table, updates, size, kept, rate, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    at, matrix = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    weights = pointer_at(table + matrix, tl.float32, ALIGNED) + at
    update = tl.load(updates + matrix * size + at, at < size).to(tl.float32)
    tl.store(weights, tl.load(weights, at < size) * kept - rate * update, at < size)


@kernel_for(descend_reference)
def descend(updates: Tensor, weights: Sequence[Tensor], kept: float, rate: float) -> None:
    """Each FP32 weight becomes `kept * weight - rate * update`."""
    size, (table, aligned) = weights[0].numel(), _addresses(weights)
    _descend[triton.cdiv(size, _BLOCK), len(weights)](
        table, updates, size, float(kept), float(rate), aligned, _BLOCK, num_warps=_WARPS
    )
