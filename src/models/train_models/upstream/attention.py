"""Where our kernels enter attention: after the projections, and in place of cuDNN's backward pass."""

from functools import partial
from typing import Any

import torch
from megatron.core.fusions import fused_mla_yarn_rope_apply as rope
from megatron.core.transformer import attention, multi_latent_attention
from torch import Tensor, nn

from train_kernels.mla_rope import rotate_queries
from train_kernels.qk_norm_rope import Heads, qk_norm_rope
from train_models.upstream.fused import replace_method

RELIES_ON = {
    "megatron.core.fusions.fused_qkv_qknorm_rope:fused_qkv_qknorm_rope": "is replaced by a faster one",
    "megatron.core.fusions.fused_mla_yarn_rope_apply:": (
        "has the queries' RoPE, which we replace, and two autotuned kernels whose tilings we fix"
    ),
    "transformer_engine.pytorch.attention.dot_product_attention.backends:FusedAttention.forward": (
        "is replaced, once DotProductAttention has chosen cuDNN"
    ),
}


def _attend(backend: Any, queries: Tensor, keys: Tensor, values: Tensor, **call: Any) -> Tensor:
    from train_kernels.attention import causal_attention  # It needs one release of Triton.

    if call["attn_mask_type"] != "causal" or not call["qkv_layout"].startswith("sb"):
        raise ValueError("The attention kernel takes only whole causal sequences. Use kernels=stock.")
    return causal_attention(queries, keys, values, backend.softmax_scale).flatten(2)


def attend_within_documents(
    core: Any, queries: Tensor, keys: Tensor, values: Tensor, cu_seqlens: Tensor, **_: Any
) -> Tensor:
    """In place of the whole core, which would want the rows laid end to end."""
    from train_kernels.attention import causal_attention

    return causal_attention(queries, keys, values, core.fused_attention.softmax_scale, cu_seqlens).flatten(2)


def replace_cudnn_attention(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, attention.Attention):
            backend = module.core_attention.fused_attention
            replace_method(backend, "forward", partial(_attend, backend))


def _qk_norm_rope(
    mixed: Tensor,
    angles: Tensor,
    _key_angles: Tensor,  # the same, in self-attention
    query_weight: Tensor,
    key_weight: Tensor,
    queries: int,
    eps: float,
    zero_centered: bool,
) -> Heads:
    mixed, weights = mixed.unflatten(3, (queries + 2, -1)), torch.stack([query_weight, key_weight])
    halves = angles.flatten(1)[: len(mixed), : mixed.shape[-1] // 2].float()
    return qk_norm_rope(mixed, weights.float() + 1 if zero_centered else weights, halves, eps)


def replace_qk_norm_rope() -> None:
    """For the whole process. Attention calls it only under `fused_single_qkv_rope`."""
    attention.fused_qkv_qknorm_rope = _qk_norm_rope


def _mla_rope(queries: Tensor, cosines: Tensor, sines: Tensor, _plain: int, rotary: int, *_: Any) -> Tensor:
    """The other arguments serve packed sequences, which the plan refuses."""
    return rotate_queries(queries, *(table.flatten(1)[:, : rotary // 2] for table in (cosines, sines)))


def replace_mla_rope() -> None:
    """For the whole process. MLA calls it only under `apply_rope_fusion`."""
    multi_latent_attention.fused_apply_mla_rope_for_q = _mla_rope


def skip_mla_autotuning() -> None:
    """Each process would compile and time eight tilings of each kernel for the keys and values."""
    for kernel, heads in (rope._mla_rope_fwd_kv_split_kernel, 16), (rope._mla_rope_bwd_kv_split_kernel, 32):
        kernel.configs = [config for config in kernel.configs if config.kwargs["BLOCK_H"] == heads]
