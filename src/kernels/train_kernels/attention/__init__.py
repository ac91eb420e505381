"""Causal attention: cuDNN's forward pass, and a backward pass of our own.

Tensors are [sequence, batch, heads, channels], in BF16. Queries and keys have 128 or 192 channels, and
values 128. The order in which the queries' gradient is summed varies from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from train_kernels.attention.backward import attention_backward, heads_first
from train_kernels.launch import kernel_for


def _forward_reference(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    dtype, heads = torch.promote_types(queries.dtype, torch.float32), queries.shape[2]
    q, k, v = (
        heads_first(t.repeat_interleave(heads // t.shape[2], 2).to(dtype)) for t in (queries, keys, values)
    )
    scores = q @ k.mT * scale
    scores += torch.full_like(scores, -torch.inf).triu(1)
    return (scores.softmax(-1) @ v).to(queries.dtype), scores.logsumexp(-1)


@kernel_for(_forward_reference)
def _forward(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, with its heads first, and the log-sum-exps."""
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(heads_first, (queries, keys, values)),
        None,
        compute_log_sumexp=True,
        is_causal=True,
        scale=scale,
    )
    return out, log_sums


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        out, log_sums = _forward(queries, keys, values, scale)
        out, ctx.scale = out.permute(2, 0, 1, 3).contiguous(), scale  # cuDNN follows the queries' layout.
        ctx.save_for_backward(queries, keys, values, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out, log_sums = ctx.saved_tensors
        return *attention_backward(grad, queries, keys, values, out, log_sums, ctx.scale), None


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """A run of query heads shares each head of the keys and values."""
    return _CausalAttention.apply(queries.contiguous(), keys.contiguous(), values.contiguous(), scale)
