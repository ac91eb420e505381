# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""AdamW on many tensors in one launch: it clips the gradient, updates, and writes the model's copy."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.fp8 import SMALLEST_AMAX, raise_amax
from train_kernels.launch import kernel_for, pointer_at

_BLOCK, _PIECE = tl.constexpr(4096), tl.constexpr(512)
_LARGEST_E4M3 = 448.0
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.int16: tl.int16}
_COLUMNS = tl.constexpr(8)  # of the table: a shard's fields, then its size


class Shard(NamedTuple):
    """One rank's flat piece of a parameter. Its gradient and its moments are in FP32 or BF16."""

    value: Tensor  # FP32, or as int16 what is left of those bits once `copy` has been rounded from them
    grad: Tensor
    mean: Tensor
    variance: Tensor
    copy: Tensor | None = None  # the model's, in BF16 or FP8
    amax: Tensor | None = None  # for an FP8 copy, which must wait for the largest magnitude over all ranks


class Step(NamedTuple):
    """The number and the hyperparameters of one AdamW update."""

    number: int
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def adamw_reference(grad_scale: Tensor, shards: Sequence[Shard], step: Step) -> None:
    for shard in shards:
        value, split = shard.value, shard.value.dtype == torch.int16
        if split and shard.copy is not None:
            value = ((shard.copy.view(torch.int16).int() << 16) + value).view(torch.float32)
        grad = shard.grad.float() * grad_scale
        mean = shard.mean.float().lerp(grad, 1 - step.betas[0])
        variance = shard.variance.float().lerp(grad.square(), 1 - step.betas[1])
        shard.mean.copy_(mean)
        shard.variance.copy_(variance)
        mean /= 1 - step.betas[0] ** step.number
        variance /= 1 - step.betas[1] ** step.number
        value.sub_(step.lr * (mean / (variance.sqrt() + step.eps) + step.weight_decay * value))
        if shard.amax is not None:
            shard.amax.clamp_(min=value.bfloat16().abs().max().float())
        elif split and shard.copy is not None:
            shard.value.copy_(value.view(torch.int32))
            shard.copy.view(torch.int16).copy_((value.view(torch.int32) + 0x8000) >> 16)
        elif shard.copy is not None:
            shard.copy.copy_(value)


@triton.jit
def _locate(table, block_shard):
    """The table's row for this program, its span, and whether it may use whole 16-byte accesses."""
    row = table + tl.load(block_shard + tl.program_id(0)).to(tl.int64) * _COLUMNS
    size, first_block = tl.load(row + 6), tl.load(row + 7)
    start = (tl.program_id(0) - first_block) * _BLOCK
    addresses = tl.load(row) | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)
    return row, start, size, (start + _BLOCK <= size) & (addresses % 16 == 0)


@triton.jit
def _update(
    row, offset, inside, grad_scale, numbers,
    VALUE: tl.constexpr, GRAD: tl.constexpr, MEAN: tl.constexpr, VARIANCE: tl.constexpr,
):  # fmt: skip
    ALIGNED: tl.constexpr = inside is None
    lr, beta1, beta2, correction1, correction2, eps, weight_decay = numbers
    values = pointer_at(row, VALUE, ALIGNED) + offset
    means = pointer_at(row + 2, MEAN, ALIGNED) + offset
    variances = pointer_at(row + 3, VARIANCE, ALIGNED) + offset
    grad = tl.load(pointer_at(row + 1, GRAD, ALIGNED) + offset, inside).to(tl.float32) * tl.load(grad_scale)
    value = tl.load(values, inside)
    if VALUE.is_int16():
        copies = pointer_at(row + 4, tl.int16, ALIGNED) + offset
        value = ((tl.load(copies, inside).to(tl.int32) << 16) + value.to(tl.int32)).to(
            tl.float32, bitcast=True
        )
    mean = beta1 * tl.load(means, inside).to(tl.float32) + (1 - beta1) * grad
    variance = beta2 * tl.load(variances, inside).to(tl.float32) + (1 - beta2) * grad * grad
    value -= lr * (mean / correction1 / (tl.sqrt(variance / correction2) + eps) + weight_decay * value)
    tl.store(means, mean.to(MEAN), inside)
    tl.store(variances, variance.to(VARIANCE), inside)
    if VALUE.is_int16():
        bits = value.to(tl.int32, bitcast=True)
        tl.store(values, bits.to(tl.int16), inside)
        # A GPU's NaN has every bit of its mantissa set, and rounding up would carry it over into a zero.
        high = tl.where(value == value, (bits + 0x8000) >> 16, 0x7FC0)
        tl.store(copies, high.to(tl.int16), inside)
    else:
        tl.store(values, value, inside)
        if tl.load(row + 5) != 0:
            magnitudes = tl.abs(value.to(tl.bfloat16).to(tl.float32))
            if not ALIGNED:
                magnitudes = tl.where(inside, magnitudes, 0.0)
            raise_amax(pointer_at(row + 5, tl.float32, False), magnitudes)
        elif tl.load(row + 4) != 0:
            tl.store(pointer_at(row + 4, tl.bfloat16, ALIGNED) + offset, value.to(tl.bfloat16), inside)


@triton.jit
def _adamw(
    table, block_shard, grad_scale, numbers,
    VALUE: tl.constexpr, GRAD: tl.constexpr, MEAN: tl.constexpr, VARIANCE: tl.constexpr,
):  # fmt: skip
    row, start, size, whole = _locate(table, block_shard)
    if whole:
        _update(row, start + tl.arange(0, _BLOCK), None, grad_scale, numbers, VALUE, GRAD, MEAN, VARIANCE)
    else:
        for piece in range(start, tl.minimum(start + _BLOCK, size), _PIECE):
            offset = piece + tl.arange(0, _PIECE)
            _update(row, offset, offset < size, grad_scale, numbers, VALUE, GRAD, MEAN, VARIANCE)


@functools.lru_cache(maxsize=64)
def _upload(rows: tuple[tuple[int, ...], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    table = torch.tensor(rows, device="cpu")
    blocks = (table[:, -1] + _BLOCK.value - 1) // _BLOCK.value
    table = torch.cat([table, (blocks.cumsum(0) - blocks).unsqueeze(1)], 1)
    return table.to(device), torch.repeat_interleave(blocks).int().to(device)


def _table(shards: Sequence[Shard]) -> tuple[Tensor, Tensor]:
    rows = tuple(
        (*(0 if field is None else field.data_ptr() for field in shard), shard.value.numel())
        for shard in shards
    )
    return _upload(rows, shards[0].value.device)


@kernel_for(adamw_reference)
def adamw(grad_scale: Tensor, shards: Sequence[Shard], step: Step) -> None:
    """Update every shard with its gradient times `grad_scale`. FP8 copies are left to `copy_to_fp8`."""
    corrections = (1 - beta**step.number for beta in step.betas)
    numbers = tuple(map(float, (step.lr, *step.betas, *corrections, step.eps, step.weight_decay)))
    alike = defaultdict(list)
    for shard in shards:
        alike[shard.value.dtype, shard.grad.dtype, shard.mean.dtype, shard.variance.dtype].append(shard)
    for dtypes, some in alike.items():
        table, block_shard = _table(some)
        types = (_TYPES[dtype] for dtype in dtypes)
        _adamw[(len(block_shard),)](table, block_shard, grad_scale, numbers, *types, num_warps=16)


def fp8_multiplier(amax: Tensor) -> Tensor:
    """Transformer Engine's to the last bit, since it is the one that quantizes a checkpoint's weights."""
    return torch.full_like(amax, _LARGEST_E4M3) / amax.clamp(min=SMALLEST_AMAX.value)


def copy_to_fp8_reference(multipliers: Tensor, shards: Sequence[Shard]) -> None:
    for shard in shards:
        assert shard.copy is not None and shard.amax is not None
        shard.copy.copy_((shard.value.bfloat16().float() * shard.amax).clamp(-_LARGEST_E4M3, _LARGEST_E4M3))


@triton.jit
def _round(row, offset, inside):
    ALIGNED: tl.constexpr = inside is None
    multiplier = tl.load(pointer_at(row + 5, tl.float32, False))
    # Through BF16, as Transformer Engine does it.
    value = tl.load(pointer_at(row, tl.float32, ALIGNED) + offset, inside).to(tl.bfloat16).to(tl.float32)
    tl.store(
        pointer_at(row + 4, tl.float8e4nv, ALIGNED) + offset, (value * multiplier).to(tl.float8e4nv), inside
    )


@triton.jit
def _copy_to_fp8(table, block_shard):
    row, start, size, whole = _locate(table, block_shard)
    if whole:
        _round(row, start + tl.arange(0, _BLOCK), None)
    else:
        for piece in range(start, tl.minimum(start + _BLOCK, size), _PIECE):
            offset = piece + tl.arange(0, _PIECE)
            _round(row, offset, offset < size)


@kernel_for(copy_to_fp8_reference)
def copy_to_fp8(multipliers: Tensor, shards: Sequence[Shard]) -> None:
    """Write each shard's E4M3 copy. Its `amax` is a view of `multipliers`, and by now holds its own."""
    table, block_shard = _table(shards)
    _copy_to_fp8[(len(block_shard),)](table, block_shard, num_warps=4)
