# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The forward pass of causal attention within documents. It reads only the blocks of keys that count.

cuDNN can do that too, but for rows laid end to end, which would take a copy of each tensor in each pass.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from train_kernels.attention.loop import BODY, KEYS, LOG2_E, TAIL

# Queries, keys, warps and stages, by the width of a head. Two programs fit on an SM, and take turns.
_TILINGS = {128: (64, 64, 4, 3), 192: (64, 64, 4, 2)}


class Documents(NamedTuple):
    """Where each token's document starts and ends in its row. Its last token's fill up whole blocks."""

    starts: Tensor
    ends: Tensor


def locate(cu_seqlens: Tensor, length: int, batch: int) -> Documents:
    """`cu_seqlens` has the bounds of the documents of all rows, laid end to end.

    A local graph warms up on zeros in their place, so any values must give bounds within the row.
    """
    options: dict[str, Any] = {"dtype": cu_seqlens.dtype, "device": cu_seqlens.device}
    row_starts = torch.arange(0, batch * length, length, **options).unsqueeze(1)
    tokens = torch.arange(length + -length % KEYS.value, **options).clamp_(max=length - 1)
    document = torch.searchsorted(cu_seqlens[1:-1], row_starts + tokens, right=True)
    starts, ends = (bounds[document] - row_starts for bounds in (cu_seqlens, cu_seqlens[1:]))
    return Documents(starts.clamp_(min=0), ends.maximum(tokens + 1))


def visible_reference(length: int, documents: Documents | None, device: torch.device) -> Tensor:
    """[batch or 1, 1, queries, keys]"""
    token = torch.arange(length, device=device)
    first = 0 if documents is None else documents.starts[:, None, :length, None]
    return ((token <= token[:, None]) & (token >= first)).view(-1, 1, length, length)


@triton.jit
def _add_block(state, queries, keys, values, first_key, head, scale, visible, WIDTH: tl.constexpr):
    """One step of the online softmax. Queries and keys are pairs of a body and a tail."""
    total, largest, weight = state
    scores = tl.dot(queries[0], keys[0].load([first_key, head * WIDTH]).T)
    if WIDTH > BODY:
        scores = tl.dot(queries[1], keys[1].load([first_key, head * WIDTH + BODY]).T, scores)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    raised = tl.maximum(largest, tl.max(scores, 1) * scale)
    probabilities, shrinkage = tl.exp2(scores * scale - raised[:, None]), tl.exp2(largest - raised)
    block = values.load([first_key, head * BODY])
    total = tl.dot(probabilities.to(block.dtype), block, total * shrinkage[:, None])
    return total, raised, weight * shrinkage + tl.sum(probabilities, 1)


@triton.jit(do_not_specialize=["length"])
def _attend_within_documents(
    query_body, query_tail, key_body, key_tail, values, out, log_sums, starts, scale, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    QUERIES: tl.constexpr = query_body.block_shape[0]
    STEP: tl.constexpr = key_body.block_shape[0]
    # The longest walks start first.
    first_query, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    query = first_query + tl.arange(0, QUERIES)
    starts += head // HEADS * tl.cdiv(length, KEYS) * KEYS
    start = tl.load(starts + query)[:, None]
    first = tl.load(starts + first_query) // STEP * STEP
    seen_by_all = tl.minimum(tl.cdiv(tl.load(starts + first_query + QUERIES - 1), STEP) * STEP, first_query)

    body = query_body.load([first_query, head * WIDTH])
    queries = body, query_tail.load([first_query, head * WIDTH + BODY]) if WIDTH > BODY else body
    keys, scale = (key_body, key_tail), scale * LOG2_E
    # The maximum starts finite, since a query may see nothing in its first blocks.
    state = (
        tl.zeros([QUERIES, BODY], tl.float32),
        tl.full([QUERIES], -1e30, tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )
    for first_key in range(seen_by_all, first_query, STEP):
        state = _add_block(state, queries, keys, values, first_key, head // GROUP, scale, None, WIDTH)
    for place in range(first, seen_by_all + QUERIES, STEP):  # The blocks before those, and the diagonal.
        first_key = tl.where(place < seen_by_all, place, place - seen_by_all + first_query)
        key = first_key + tl.arange(0, STEP)[None, :]
        visible = (key >= start) & (key <= query[:, None])
        state = _add_block(state, queries, keys, values, first_key, head // GROUP, scale, visible, WIDTH)

    total, largest, weight = state
    out.store([first_query, head * BODY], (total * (1 / weight)[:, None]).to(out.dtype))
    tl.store(
        log_sums + head.to(tl.int64) * length + query, (largest + tl.log2(weight)) / LOG2_E, query < length
    )


def attend_within(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, documents: Documents
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps as [batch, heads, sequence]."""
    length, batch, heads, width = queries.shape
    rows, step, warps, stages = _TILINGS[width]
    out = queries.new_empty(length, batch, heads, BODY.value)
    log_sums = queries.new_empty(batch, heads, length, dtype=torch.float32)
    blocks = (
        (queries, rows, BODY), (queries, rows, TAIL), (keys, step, BODY), (keys, step, TAIL),
        (values, step, BODY), (out, rows, BODY),
    )  # fmt: skip
    _attend_within_documents[triton.cdiv(length, rows), batch * heads](
        *(TensorDescriptor.from_tensor(tensor.flatten(1), [n, part.value]) for tensor, n, part in blocks),
        log_sums, documents.starts, scale, length, heads, heads // keys.shape[2], width,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out, log_sums
