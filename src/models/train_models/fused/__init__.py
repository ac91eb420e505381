"""Route a built model's hot paths, and its optimizer's, through our kernels.

Modules, parameters and optimizer state stay Megatron's own, so a checkpoint is the same either way.
"""

from collections.abc import Collection
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.moe.moe_layer import MoELayer

from train_models.fused.adam import fuse_adam
from train_models.fused.experts import experts_run_in_fp8, fuse_experts
from train_models.fused.head import fuse_head, mean_token_loss
from train_models.fused.mlp import dense_mlps, fuse_mlp
from train_models.upstream import attention

__all__ = ["experts_run_in_fp8", "fuse_model", "fuse_optimizer", "mean_token_loss"]


def fuse_model(model: LanguageModule, kernels: Collection[str]) -> None:
    """`kernels` are the names that the plan found to apply."""
    if "experts" in kernels:
        for layer in model.modules():
            if isinstance(layer, MoELayer):
                fuse_experts(layer)
    if "mlp" in kernels:
        for mlp in dense_mlps(model):
            fuse_mlp(mlp)
    if "attention" in kernels:
        attention.replace_cudnn_attention(model)
    if "qk_norm_rope" in kernels:
        attention.replace_qk_norm_rope()
    if "mla_rope" in kernels:
        attention.replace_mla_rope()
    if "quick_start" in kernels and model.config.multi_latent_attention and model.config.apply_rope_fusion:
        attention.skip_mla_autotuning()
    if "head" in kernels and model.post_process:
        fuse_head(model, use_fp8="fp8_head" in kernels)


def fuse_optimizer(optimizer: Any, kernels: Collection[str]) -> None:
    if "adam" in kernels:
        for part in getattr(optimizer, "chained_optimizers", [optimizer]):
            if not part.is_stub_optimizer:
                fuse_adam(part)
