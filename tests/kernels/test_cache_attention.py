"""Attention over the sampler's cache, against its definition, one token and head at a time."""

import pytest
import torch

from train_models.generation.kernel import attend

SHAPES = {
    "grouped": {"heads": 6, "key_heads": 2, "width": 24, "extra": 0},
    "latent": {"heads": 5, "key_heads": 1, "width": 32, "extra": 8},
}


@pytest.mark.parametrize("run", [1, 16])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_attention_reads_its_own_slot_up_to_its_position(shape, run, device):
    heads, key_heads, width, extra = shape.values()
    value_start = 0 if extra else width
    cache = torch.randn(4, key_heads, 96, value_start + width + extra)
    slots = torch.tensor([2, 0]).repeat_interleave(run)
    positions = (torch.tensor([[0], [70]]) + torch.arange(run)).flatten()
    query = torch.randn(len(slots), heads, width + extra)

    found = attend(
        *(each.to(device) for each in (query, cache, slots, positions)), run, width, value_start, 0.3
    )

    for token in range(len(slots)):
        for head in range(heads):
            entries = cache[slots[token], head // (heads // key_heads), : positions[token] + 1]
            weights = (entries[:, : width + extra] @ query[token, head] * 0.3).softmax(0)
            expected = weights @ entries[:, value_start : value_start + width]
            torch.testing.assert_close(found[token, head].cpu(), expected, atol=1e-4, rtol=1e-4)
