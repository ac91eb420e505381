"""Attention that stays within each document of a packed row.

Only the core of attention learns of the documents. Everything else keeps its [sequence, batch] layout, and so
its kernels, graphs and auxiliary losses. RoPE depends only on the distance between two tokens, so a document
gets the same scores as if its positions started at zero.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.attention import Attention
from torch import Tensor

from train_models.portable import CausalAttention
from train_models.upstream.attention import attend_within_documents
from train_models.upstream.documents import (
    attend_to_whole_sequences,
    give_attention_graphs,
    mask_mtp_on_whole_rows,
)
from train_models.upstream.fused import replace_method


def boundaries(starts: Tensor, count: int | None = None) -> Tensor:
    """The `cu_seqlens` of rows laid end to end. Empty documents bring their number up to `count`."""
    first = (starts == torch.arange(starts.shape[1], device=starts.device)).flatten().nonzero().flatten()
    return F.pad(first, (0, (count or len(first)) + 1 - len(first)), value=starts.numel()).int()


def mask_documents(model: Any, most_documents: int | None, *, by_our_kernel: bool = False) -> None:
    """From now on the model takes `boundaries` as its `attention_mask`. Graphs need their number fixed."""
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        core, group = attention.core_attention, attention.pg_collection.cp
        forward = partial(attend_within_documents, core) if by_our_kernel else _masked(core, group)
        replace_method(core, "forward", forward)
    mask_mtp_on_whole_rows(model)

    def whole_rows(length: int, rows: int) -> Tensor:
        return boundaries(torch.zeros(rows, length, device=torch.cuda.current_device()), most_documents)

    if most_documents:
        give_attention_graphs(model, "attention_mask", whole_rows)


def _masked(core: Any, group: Any) -> Callable[..., Tensor]:
    if isinstance(core, CausalAttention):
        core.context_group = None
        return partial(_within_documents, partial(_one_by_one, core.forward), group)
    if group.size() > 1:
        attend_to_whole_sequences(core, _key_heads(core.num_gqa_groups_per_partition, group) // group.size())
    return partial(_within_documents, partial(_packed, core.forward), group)


def _within_documents(
    attend: Callable[..., Tensor],
    group: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    **call: Any,
) -> Tensor:
    """Takes [sequence, batch, heads, channels]. Context-parallel ranks trade their tokens for heads."""
    heads = [query, key, value]
    if group.size() > 1:
        heads = [_whole_sequences(each, group) for each in heads]
    length, rows = heads[0].shape[:2]
    packed = [each.transpose(0, 1).flatten(0, 1) for each in heads]
    context = attend(packed, cu_seqlens, length, call).view(rows, length, -1).transpose(0, 1)
    return _own_tokens(context, group) if group.size() > 1 else context.contiguous()


def _packed(forward: Any, heads: list[Tensor], cu_seqlens: Tensor, longest: int, call: Any) -> Tensor:
    """Transformer Engine's THD format. As Megatron does for it, values are padded to the keys' width."""
    query, key, value = (each.contiguous() for each in heads)
    width = value.shape[-1]
    if width < key.shape[-1]:
        value = F.pad(value, (0, key.shape[-1] - width))
    documents = PackedSeqParams(
        "thd", cu_seqlens, cu_seqlens, max_seqlen_q=longest, max_seqlen_kv=longest, pad_between_seqs=False
    )
    context: Tensor = forward(query, key, value, None, **call | {"packed_seq_params": documents})
    return context.view(*query.shape[:2], -1)[..., :width].contiguous()


def _one_by_one(forward: Any, heads: list[Tensor], cu_seqlens: Tensor, longest: int, call: Any) -> Tensor:
    lengths = [length for length in cu_seqlens.diff().tolist() if length]
    documents = zip(*(each.unsqueeze(1).split(lengths) for each in heads), strict=True)
    return torch.cat([forward(*document, None, **call) for document in documents])


def _key_heads(heads: int, group: Any) -> int:
    """Heads that cannot be shared out evenly are repeated first."""
    return math.lcm(heads, group.size())


def _held_pieces(group: Any, device: torch.device) -> Tensor:
    """Rank by rank: each holds one piece from the front of a row, and its mirror from the back."""
    front = torch.arange(group.size(), device=device)
    return torch.stack([front, 2 * group.size() - 1 - front], dim=1).flatten()


def _whole_sequences(heads: Tensor, group: Any) -> Tensor:
    """From [sequence / ranks, batch, heads, channels] to [sequence, batch, heads / ranks, channels]."""
    if (copies := _key_heads(heads.shape[2], group) // heads.shape[2]) > 1:
        heads = heads.repeat_interleave(copies, dim=2)
    by_rank = heads.unflatten(2, (group.size(), -1)).movedim(2, 0).flatten(0, 1).contiguous()
    pieces: Tensor = all_to_all(group, by_rank).unflatten(0, (2 * group.size(), -1))
    return pieces[_held_pieces(group, heads.device).argsort()].flatten(0, 1)


def _own_tokens(context: Tensor, group: Any) -> Tensor:
    """From [sequence, batch, channels / ranks] to [sequence / ranks, batch, channels]."""
    pieces = context.unflatten(0, (2 * group.size(), -1))[_held_pieces(group, context.device)]
    by_rank: Tensor = all_to_all(group, pieces.flatten(0, 1).contiguous()).unflatten(0, (group.size(), -1))
    return by_rank.movedim(0, 2).flatten(2)
