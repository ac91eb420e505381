"""Corrections and stand-ins that Megatron's modules need on every device."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp.utils import find_megatron_fsdp
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.ssm import mamba_mixer
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver

from train_models.mamba import GroupNorm

RELIES_ON = {
    "megatron.core.transformer.mla_qk_norm_config:QKNormConfigResolver._resolve_mla_qk_layernorm": (
        "adds a norm in front of an uncompressed query projection, which Moonlight does not have"
    ),
    "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication.backward": (
        "takes one GEMM from Apex to accumulate the output layer's gradient"
    ),
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:"
    "YarnRotaryEmbedding.get_cached_cos_sin": "hands out views of buffers, which a backward pass keeps",
    "transformer_engine.pytorch.module.layernorm_linear:_layernorm_linear_backward_impl": (
        "returns a placeholder gradient of the wrong shape for a sharded weight"
    ),
    "megatron.core.extensions.transformer_engine:_resolve_is_first_microbatch": (
        "lets a step's first call overwrite the weight's gradient, unless the layer is marked as repeated"
    ),
    "megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp:MegatronFSDP._register_fsdp_hooks": (
        "reduces a gradient after each backward call, unless its weight is marked as shared"
    ),
    "megatron.core.ssm.mamba_mixer:MambaMixer.__init__": "refuses to build without mamba-ssm's norm",
    "megatron.core.ssm.mamba_mixer:MambaMixer.train": "copies weights into a cache that only decoding reads",
}

HAVE_MAMBA_KERNELS: bool = mamba_mixer.HAVE_MAMBA_SSM and mamba_mixer.causal_conv1d_fn is not None


@functools.cache
def leave_uncompressed_queries_unnormalized() -> None:
    resolve = QKNormConfigResolver._resolve_mla_qk_layernorm

    def resolve_as_published(resolver: QKNormConfigResolver) -> dict[str, Any]:
        modules = resolve(resolver)
        return modules if resolver.has_q_lora else modules | {"linear_q_proj": resolver.linear_impl}

    QKNormConfigResolver._resolve_mla_qk_layernorm = resolve_as_published


@functools.cache
def let_captures_rewrite_rotary_tables() -> None:
    """A local graph's capture copies each buffer's old value back, which autograd takes for a change."""
    tables = YarnRotaryEmbedding.get_cached_cos_sin

    def untracked(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(table.data for table in tables(*args, **kwargs))

    YarnRotaryEmbedding.get_cached_cos_sin = untracked


def _accumulate_weight_gradient(inputs: torch.Tensor, grad_output: torch.Tensor, total: torch.Tensor) -> None:
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    general_gemm(inputs, grad_output, total.dtype, layout="NT", out=total, accumulate=True, grad=True)


def accumulate_gradients_without_apex() -> None:
    if not layers._grad_accum_fusion_available:
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=_accumulate_weight_gradient,
            wgrad_gemm_accum_fp16=_accumulate_weight_gradient,
        )


@functools.cache
def give_sharded_weights_gradients_of_their_shape() -> None:
    """Under GTP, the placeholder that `LayerNormLinear` hands to autograd has the gathered weight's shape."""
    from transformer_engine.pytorch.module import layernorm_linear

    backward = layernorm_linear._layernorm_linear_backward_impl

    def backward_for_shard(args: Any) -> tuple[Any, ...]:
        weight = args.origin_weight_ref and args.origin_weight_ref()
        *before, placeholder, after = backward(args)
        if weight is not None and placeholder is not None:
            placeholder = placeholder[: len(weight)]
        return *before, placeholder, after

    layernorm_linear._layernorm_linear_backward_impl = backward_for_shard


def add_up_the_heads_gradients(output_layer: Any) -> None:
    """MTP calls the output layer before the main head does, and so comes last in the backward pass.

    Under `fp8_output_proj`, it would then overwrite the main head's gradient of a step's first micro-batch.
    """
    output_layer.is_repeated_layer = True


def reduce_the_embedding_last(wrapped: Any) -> None:
    """Under EP overlap, MTP and the first layer reach the embedding in two backward calls.

    FSDP would reduce its bucket after the first, and then wait for that bucket's other gradients again.
    """
    for weight, name in find_megatron_fsdp(wrapped).param_and_grad_buffer.param_to_name.items():
        if name.endswith("word_embeddings.weight"):
            weight._is_shared = True


def build_mamba_without_mamba_ssm(norm: type[GroupNorm]) -> None:
    mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.ExtendedRMSNorm = True, norm


def leave_mambas_decoding_cache_empty(model: torch.nn.Module) -> None:
    """`eval()` would fill it from weights that FSDP gathers only during a forward pass."""
    for mixer in (module for module in model.modules() if isinstance(module, mamba_mixer.MambaMixer)):
        mixer.refresh_cache = lambda: None
