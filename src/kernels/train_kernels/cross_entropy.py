# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Cross-entropy and its gradient on a chunk of logits, which may be one rank's share of the vocabulary.

A label outside the share matches no column.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.fp8 import SMALLEST_AMAX
from train_kernels.launch import kernel_for

# Most probabilities are tiny, so the gradient needs E5M2's range. A power of two keeps -1 exact.
_FP8_ONE = tl.constexpr(2.0**15)
_BLOCK, _WARPS = 8192, 16
_FP8_BLOCK = 4096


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
) -> tuple[Tensor, Tensor]:
    scale = _fp8_scale(weights)
    return _gradient(logits, labels, weights / scale, log_sum).to(torch.float8_e5m2), scale


def _fp8_scale(weights: Tensor) -> Tensor:
    return weights.abs().amax(0, keepdim=True).float().clamp(min=SMALLEST_AMAX.value) / _FP8_ONE.value


@triton.jit
def _differentiate_fp8(
    logits, labels, weights, log_sums, data, scale, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, inside = token.to(tl.int64) * VOCABULARY + column, column < VOCABULARY
    probabilities = tl.exp(tl.load(logits + at, inside, 0.0).to(tl.float32) - tl.load(log_sums + token))
    hot = tl.where(column == tl.load(labels + token).to(tl.int32), 1.0, 0.0)
    gradient = (probabilities - hot) * (tl.load(weights + token) / tl.load(scale))
    tl.store(data + at, gradient.to(data.dtype.element_ty), inside)


@kernel_for(differentiate_fp8_reference)
def differentiate_fp8(
    logits: Tensor, labels: Tensor, weights: Tensor, log_sum: Tensor
) -> tuple[Tensor, Tensor]:
    """The same gradient in FP8, and its scale."""
    tokens, vocabulary = logits.shape
    out = torch.empty_like(logits, dtype=torch.float8_e5m2), _fp8_scale(weights)
    _differentiate_fp8[triton.cdiv(vocabulary, _FP8_BLOCK), tokens](
        logits, labels, weights, log_sum, *out, vocabulary, _FP8_BLOCK
    )
    return out
