"""Where generation enters Megatron's attention, and the parts of it that generation calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import rope_utils
from torch import Tensor, nn

RELIES_ON = {
    "megatron.core.transformer.attention:Attention.forward_pre_attn_and_core_attn": (
        "is replaced by attention over a cache, which must compute the same"
    ),
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention.get_query_key_value_tensors": (
        "is replaced by attention over cached latents, which must compute the same"
    ),
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention._qkv_down_projection": "is called",
    "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd": (
        "is called, since the public function warns that it cannot fuse MLA's order of channels"
    ),
    "megatron.core.tensor_parallel.random:CudaRNGStatesTracker.fork": (
        "sets the generator's state, which a CUDA graph cannot capture"
    ),
    "transformer_engine.pytorch.module.base:_is_weight_workspace_valid": (
        "keeps a blockwise weight that was cached without the transpose that a backward pass needs"
    ),
}


@contextmanager
def _replaced(owners: Mapping[Any, Callable[..., Any]], method: str) -> Iterator[None]:
    own = {owner: vars(owner)[method] for owner in owners if method in vars(owner)}
    for owner, replacement in owners.items():
        setattr(owner, method, replacement)
    try:
        yield
    finally:
        for owner in owners:
            setattr(owner, method, own[owner]) if owner in own else delattr(owner, method)


@contextmanager
def attending_with(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each attention module runs the given function. There must be no dropout."""
    no_fork = {tensor_parallel.get_cuda_rng_tracker(): nullcontext}
    with _replaced(forwards, "forward"), _replaced(no_fork, "fork"):
        yield


def compress(attention: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """MLA's compressed query, and its latent joined with the key's unrotated position channels."""
    return attention._qkv_down_projection(hidden)


def rotate_interleaved(channels: Tensor, angles: Tensor, scale: float) -> Tensor:
    return rope_utils._apply_rotary_pos_emb_bshd(channels, angles, mla_rotary_interleaved=True, mscale=scale)


def forget_quantized_weights(chunk: nn.Module) -> None:
    """Before training. A copy first made without gradients would never quantize its transpose."""
    for module in chunk.modules():
        getattr(module, "_fp8_workspaces", {}).clear()
