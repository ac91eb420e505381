# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Cross-entropy and its gradient on a chunk of logits, which may be one rank's share of the vocabulary.

A label outside the share matches no column.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.fp8 import SMALLEST_AMAX, Quantized
from train_kernels.launch import kernel_for
from train_kernels.layout import TILE

# Most probabilities are tiny, so the gradient needs E5M2's range. A power of two keeps -1 exact.
_FP8_ONE = tl.constexpr(2.0**15)
_BLOCK, _WARPS = 8192, 16
_FP8_TILING = 64, 8


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _one_hot(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)


def _gradient(logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor) -> Tensor:
    probabilities = (_wide(logits) - log_sum.unsqueeze(1)).exp()
    return (probabilities - _one_hot(logits, labels).float()) * weights.unsqueeze(1)


def measure_reference(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    wide = _wide(logits)
    measures = torch.stack([wide.logsumexp(1), torch.where(_one_hot(logits, labels), wide, 0).sum(1)])
    if weights is not None:
        differentiate_reference(logits, labels, weights, measures[0])
    return measures


def differentiate_reference(logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor) -> None:
    logits.copy_(_gradient(logits, labels, weights, log_sum))


@triton.jit
def _cross_entropy(logits, labels, weights, log_sums, targets, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    logits += token.to(tl.int64) * VOCABULARY
    label = tl.load(labels + token)
    if targets is None:
        log_sum = tl.load(log_sums + token)
    else:
        tl.store(targets + token, tl.load(logits + label, (label >= 0) & (label < VOCABULARY), 0.0))
        # A running maximum for every eight neighbours stays inside one thread, so the loop has no barrier.
        peaks = tl.full([BLOCK // 8], -1e30, tl.float32)
        sums = tl.zeros([BLOCK // 8], tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            column = first + tl.arange(0, BLOCK)
            block = tl.load(logits + column, column < VOCABULARY, float("-inf"))
            block = block.to(tl.float32).reshape(BLOCK // 8, 8)
            raised = tl.maximum(peaks, tl.max(block, 1))
            sums = sums * tl.exp(peaks - raised) + tl.sum(tl.exp(block - raised[:, None]), 1)
            peaks = raised
        peak = tl.max(peaks)
        log_sum = peak + tl.log(tl.sum(sums * tl.exp(peaks - peak)))
        tl.store(log_sums + token, log_sum)
    if weights is not None:
        weight, hot = tl.load(weights + token), label.to(tl.int32)
        # Backwards, since the end of the row is still in the cache.
        blocks: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
        for step in range(blocks):
            at = (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            row = tl.load(logits + at, at < VOCABULARY, 0.0, eviction_policy="evict_first").to(tl.float32)
            gradient = (tl.exp(row - log_sum) - tl.where(at == hot, 1.0, 0.0)) * weight
            tl.store(logits + at, gradient, at < VOCABULARY, eviction_policy="evict_first")


@kernel_for(measure_reference)
def measure(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """[2, tokens]: each row's log-sum-exp, and its label's logit. With `weights`, also `differentiate`."""
    measures = logits.new_empty(2, triton.cdiv(len(logits), 4) * 4, dtype=torch.float32)[:, : len(logits)]
    _cross_entropy[(len(logits),)](
        logits, labels, weights, *measures, logits.shape[1], _BLOCK, num_warps=_WARPS
    )
    return measures


@kernel_for(differentiate_reference)
def differentiate(logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor) -> None:
    """Overwrite the logits with the gradient of the losses' weighted sum."""
    _cross_entropy[(len(logits),)](
        logits, labels, weights, log_sum, None, logits.shape[1], _BLOCK, num_warps=_WARPS
    )


def differentiate_fp8_reference(
    logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor
) -> Quantized:
    scale = _fp8_scale(weights)
    data = _gradient(logits, labels, weights / scale, log_sum).to(torch.float8_e5m2)
    padded = torch.nn.functional.pad(data.view(torch.uint8), (0, 0, 0, -len(data) % TILE))
    return Quantized(data, padded.unflatten(0, (-1, TILE)).mT.contiguous().view(data.dtype), scale)


def _fp8_scale(weights: Tensor) -> Tensor:
    return weights.abs().amax(0, keepdim=True).float().clamp(min=SMALLEST_AMAX.value) / _FP8_ONE.value


@triton.jit
def _differentiate_fp8(
    logits, labels, weights, log_sums, data, transposed, scale, tokens,
    VOCABULARY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token = tile * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + token, token < tokens, 0).to(tl.int32)[:, None]
    weight = (tl.load(weights + token, token < tokens, 0.0) / tl.load(scale))[:, None]
    log_sum = tl.load(log_sums + token, token < tokens, 0.0)[:, None]
    offset, inside = token[:, None] * VOCABULARY + column, (token < tokens)[:, None] & (column < VOCABULARY)
    probabilities = tl.exp(tl.load(logits + offset, inside, 0.0).to(tl.float32) - log_sum)
    rounded = ((probabilities - tl.where(column == label, 1.0, 0.0)) * weight).to(data.dtype.element_ty)
    tl.store(data + offset, rounded, inside)
    # Read back from the cache. Given `rounded`, Triton would compute it all again in the other layout.
    tl.debug_barrier()
    written = tl.load(data.to(tl.pointer_type(tl.uint8)) + offset, inside, 0)
    place = (tile * VOCABULARY + column) * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(transposed.to(tl.pointer_type(tl.uint8)) + place, written, column < VOCABULARY)


@kernel_for(differentiate_fp8_reference)
def differentiate_fp8(logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor) -> Quantized:
    """The same gradient in FP8, with its transpose tile by tile."""
    (tokens, vocabulary), (columns, warps) = logits.shape, _FP8_TILING
    tiles = triton.cdiv(tokens, TILE)
    out = Quantized(
        torch.empty_like(logits, dtype=torch.float8_e5m2),
        logits.new_empty(tiles, vocabulary, TILE, dtype=torch.float8_e5m2),
        _fp8_scale(weights),
    )
    _differentiate_fp8[(triton.cdiv(vocabulary, columns), tiles)](
        logits, labels, weights, log_sum, *out, tokens, vocabulary, TILE, columns, num_warps=warps
    )
    return out
