"""Choose tokens from logits, with random numbers that the caller supplies."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    bounds = weights.cumsum(-1, dtype=torch.float64)
    index = torch.searchsorted(bounds, uniform[:, None] * bounds[:, -1:], right=True)
    return index[:, 0].clamp(max=weights.shape[1] - 1)  # Only NaN gets past the end.


def sample(logits: Tensor, temperature: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability. Temperature 0 takes the likeliest.

    A row's two `uniforms` pick a block of the vocabulary and a token in it, which spares a running sum over
    the whole. The token thus depends on no other row, and on no generator's state.
    """
    scaled = logits if temperature in (0, 1) else logits.float() / temperature
    probabilities = scaled.softmax(-1, dtype=torch.float32)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        rows, vocabulary = probabilities.shape
        size = min(math.isqrt(vocabulary), 128)
        padded = F.pad(probabilities, (0, -vocabulary % size)) if vocabulary % size else probabilities
        blocks = padded.view(rows, -1, size)
        block = _pick(blocks.sum(-1), uniforms[:, 0])
        within = _pick(blocks[torch.arange(rows, device=block.device), block], uniforms[:, 1])
        tokens = (block * size + within).clamp(max=vocabulary - 1)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()
