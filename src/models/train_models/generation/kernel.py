"""Causal attention of new tokens over a cache that holds one sequence in each slot.

The cache is [slots, key heads, length, channels]. An entry starts with its key, and its value is `width`
channels from `value_start`: after the key for ordinary heads, and the key's own first channels for MLA.
Queries are [tokens, heads, key channels], in runs of `run` consecutive tokens of one sequence.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from train_kernels.launch import kernel_for

_TILE_BYTES = 40 * 1024  # Of cache entries. Three such tiles and the queries fit in shared memory.


def attend_reference(
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    run: int,
    width: int,
    value_start: int,
    scale: float,
) -> Tensor:
    length = int(positions.max()) + 1
    entries = cache[:, :, :length][slots[::run]]
    context = F.scaled_dot_product_attention(
        query.unflatten(0, (-1, run)).transpose(1, 2),
        entries[..., : query.shape[-1]],
        entries[..., value_start : value_start + width],
        attn_mask=torch.arange(length, device=query.device) <= positions.view(-1, 1, run, 1),
        scale=scale,
        enable_gqa=True,
    )
    return context.transpose(1, 2).flatten(0, 1)


@triton.jit
def _load(rows, live, START: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    channels = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + START + channels, mask=live[:, None] & (channels < COUNT), other=0.0)


@triton.jit(do_not_specialize=["length"])
def _attend(
    query, cache, slots, positions, out, length, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ENTRY: tl.constexpr,
    WIDTH: tl.constexpr, EXTRA: tl.constexpr, VALUE_START: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, BLOCK_EXTRA: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """A row of the tile is one head of one token, so all heads of a group share each read of the cache."""
    first, key_head = tl.program_id(0).to(tl.int64) * RUN, tl.program_id(1)
    row = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = row < RUN * GROUP
    token = first + row // GROUP
    head = token * HEADS + key_head * GROUP + row % GROUP
    position = tl.load(positions + token, mask=live, other=0).to(tl.int32)
    end = tl.max(position) + 1
    entries = cache + (tl.load(slots + first) * (HEADS // GROUP) + key_head) * length * ENTRY

    queries = _load(query + head * (WIDTH + EXTRA), live, 0, WIDTH, BLOCK_WIDTH)
    if EXTRA:
        extra_queries = _load(query + head * (WIDTH + EXTRA), live, WIDTH, EXTRA, BLOCK_EXTRA)
    top = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for start in range(0, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        keys = _load(entries + index * ENTRY, index < end, 0, WIDTH, BLOCK_WIDTH)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if EXTRA:
            extra_keys = _load(entries + index * ENTRY, index < end, WIDTH, EXTRA, BLOCK_EXTRA)
            scores = tl.dot(extra_queries, tl.trans(extra_keys), scores, input_precision="ieee")
        scores = tl.where(index[None, :] <= position[:, None], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = keys
        if VALUE_START:
            values = _load(entries + index * ENTRY, index < end, VALUE_START, WIDTH, BLOCK_WIDTH)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        top, mass = new_top, mass * decay + tl.sum(weights, 1)

    channels = tl.arange(0, BLOCK_WIDTH)[None, :]
    context = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + head[:, None] * WIDTH + channels, context, mask=live[:, None] & (channels < WIDTH))


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@kernel_for(attend_reference)
def attend(
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    run: int,
    width: int,
    value_start: int,
    scale: float,
) -> Tensor:
    (tokens, heads, channels), (_, key_heads, length, entry) = query.shape, cache.shape
    group, wide = heads // key_heads, width > 256
    rows = min(_block(run * group), 32 if wide else 64)
    keys = min(_block(_TILE_BYTES // (entry * cache.element_size()) // 2), 64)
    out = query.new_empty(tokens, heads, width)
    _attend[tokens // run, key_heads, triton.cdiv(run * group, rows)](
        query.contiguous(), cache, slots, positions, out, length, scale,
        heads, group, run, entry, width, channels - width, value_start,
        _block(width), _block(channels - width), rows, keys, num_warps=8 if wide else 4,
    )  # fmt: skip
    return out
