"""Causal attention with a backward pass of our own. Over whole sequences, the forward pass is cuDNN's.

Tensors are [sequence, batch, heads, channels], in BF16. Queries and keys have 128 or 192 channels, and
values 128. The order in which the queries' gradient is summed varies from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from train_kernels.attention.backward import attention_backward, heads_first
from train_kernels.attention.documents import Documents, attend_within, locate, visible_reference
from train_kernels.launch import kernel_for


def _forward_reference(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, documents: Documents | None
) -> tuple[Tensor, Tensor]:
    dtype, heads = torch.promote_types(queries.dtype, torch.float32), queries.shape[2]
    q, k, v = (
        heads_first(t.repeat_interleave(heads // t.shape[2], 2).to(dtype)) for t in (queries, keys, values)
    )
    scores = (q @ k.mT * scale).where(visible_reference(len(queries), documents, q.device), -torch.inf)
    return _sequence_first((scores.softmax(-1) @ v).to(queries.dtype)), scores.logsumexp(-1)


def _sequence_first(out: Tensor) -> Tensor:
    return out.permute(2, 0, 1, 3).contiguous()


@kernel_for(_forward_reference)
def _forward(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, documents: Documents | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps."""
    if documents is not None:
        return attend_within(queries, keys, values, scale, documents)
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(heads_first, (queries, keys, values)),
        None,
        compute_log_sumexp=True,
        is_causal=True,
        scale=scale,
    )
    return _sequence_first(out), log_sums  # No copy: cuDNN follows the queries' layout.


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float, cu_seqlens: Tensor | None
    ) -> Tensor:
        documents = None if cu_seqlens is None else locate(cu_seqlens, *queries.shape[:2])
        out, log_sums = _forward(queries, keys, values, scale, documents)
        ctx.scale = scale
        ctx.save_for_backward(queries, keys, values, out, log_sums, *(documents or ()))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out, log_sums, *bounds = ctx.saved_tensors
        documents = Documents(*bounds) if bounds else None
        return (
            *attention_backward(grad, queries, keys, values, out, log_sums, ctx.scale, documents),
            None,
            None,
        )


def causal_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, cu_seqlens: Tensor | None = None
) -> Tensor:
    """A run of query heads shares each head of the keys and values.

    With `cu_seqlens`, the bounds of documents in the rows laid end to end, a token sees only its own.
    """
    heads = queries.contiguous(), keys.contiguous(), values.contiguous()
    return _CausalAttention.apply(*heads, scale, cu_seqlens)
