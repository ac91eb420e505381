"""Build this rank's part of a model: `GPTModel`, or `HybridModel` where there is a layer pattern."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.backends import get_backend_from_config
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import MoETransformerLayer, get_transformer_layer_offset

from train_models.blocks import all_modules, with_submodules
from train_models.upstream import modules, nccl_ep, without_te
from train_models.user_modules import adopt


@dataclass(frozen=True)
class Architecture:
    """What a model's constructor takes besides its `TransformerConfig`."""

    vocab_size: int
    max_sequence_length: int
    share_embeddings_and_output_weights: bool
    position_embedding_type: str
    rotary_base: float
    rope_scaling_factor: float | None = None
    hybrid_layer_pattern: str | None = None
    rotary_percent: float = 1.0
    layer_spec: Callable[[ModuleSpec, int], ModuleSpec] | None = None  # The user's, given each layer's index.


def build_chunks(config: TransformerConfig, architecture: Architecture) -> list[LanguageModule]:
    """One chunk for each virtual pipeline stage of this rank."""
    modules.leave_uncompressed_queries_unnormalized()
    if config.cuda_graph_impl == "local":
        modules.let_captures_rewrite_rotary_tables()
    if (config.moe_token_dispatcher_type, config.moe_flex_dispatcher_backend) == ("flex", "ncclep"):
        nccl_ep.call_without_custom_ops()
    if config.transformer_impl == "local":
        without_te.install()
    elif config.gradient_accumulation_fusion:
        modules.accumulate_gradients_without_apex()

    build = _build_hybrid if architecture.hybrid_layer_pattern else _build_gpt
    virtual_stages = config.virtual_pipeline_model_parallel_size
    stages = list(range(virtual_stages)) if virtual_stages else [None]
    chunks = [build(config, architecture, stage) for stage in stages]
    for chunk in chunks:
        if config.mtp_num_layers and chunk.post_process:
            modules.add_up_the_heads_gradients(chunk.output_layer)
        if config.freeze_base_model_for_mtp:
            _freeze_all_but_mtp(chunk)
    return chunks


def _freeze_all_but_mtp(chunk: LanguageModule) -> None:
    """The model only runs its decoder without gradients. It leaves the rest to the training loop."""
    for name, parameter in chunk.named_parameters():
        parameter.requires_grad_(name.startswith("mtp.layers."))
    for module in chunk.decoder.modules():
        if hasattr(module, "frozen_expert_bias"):
            module.frozen_expert_bias = True


def _common_arguments(architecture: Architecture, stage: int | None) -> dict[str, Any]:
    return {
        "vocab_size": architecture.vocab_size,
        "max_sequence_length": architecture.max_sequence_length,
        "share_embeddings_and_output_weights": architecture.share_embeddings_and_output_weights,
        "position_embedding_type": architecture.position_embedding_type,
        "rotary_base": architecture.rotary_base,
        "rotary_percent": architecture.rotary_percent,
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        "vp_stage": stage,
    }


def _capturable(config: TransformerConfig, layer: ModuleSpec) -> ModuleSpec:
    """Local graphs capture a plain layer whole. The hybrid models' MoE layer leaves its experts out."""
    has_experts = layer.submodules.mlp.func is MoELayer
    return (
        replace(layer, module=MoETransformerLayer)
        if has_experts and config.cuda_graph_impl == "local"
        else layer
    )


def _gpt_layer(config: TransformerConfig, layer: ModuleSpec, index: int) -> ModuleSpec:
    for block in all_modules().values():
        layer = block.gpt_layer(config, layer, index)
    return _capturable(config, layer)


def _build_gpt(config: TransformerConfig, architecture: Architecture, stage: int | None) -> GPTModel:
    plain = copy.copy(config)  # Megatron's specs have softmax attention alone. `_gpt_layer` exchanges it.
    plain.experimental_attention_variant = None
    block = gpt_layer_specs.get_gpt_decoder_block_spec(plain, use_transformer_engine=True, vp_stage=stage)
    mtp_block = None
    if config.mtp_num_layers:
        last_layer = gpt_layer_specs.get_gpt_decoder_layer_specs(plain, use_transformer_engine=True)[-1]
        mtp_block = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, last_layer, use_transformer_engine=True, vp_stage=stage
        )
        for depth in mtp_block.layer_specs if mtp_block else ():
            depth.submodules.mtp_model_layer = _gpt_layer(config, last_layer, config.num_layers - 1)
    first = get_transformer_layer_offset(config, vp_stage=stage)
    layers = [_gpt_layer(config, spec, index) for index, spec in enumerate(block.layer_specs, first)]
    if change := architecture.layer_spec:  # Layers share their specs, which the user may change in place.
        layers = [change(copy.deepcopy(spec), index) for index, spec in enumerate(layers, first)]
    model = GPTModel(
        config,
        replace(block, layer_specs=layers),
        mtp_block_spec=mtp_block,
        rope_scaling=architecture.rope_scaling_factor is not None,
        rope_scaling_factor=architecture.rope_scaling_factor,
        **_common_arguments(architecture, stage),
    )
    if architecture.layer_spec:
        adopt(model.decoder, config, on_own_tokens=config.sequence_parallel)
    return model


def _build_hybrid(config: TransformerConfig, architecture: Architecture, stage: int | None) -> LanguageModule:
    # Imported here, since the Mamba stack adds to every other model's start-up.
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    return HybridModel(
        config,
        _hybrid_stack(config),
        hybrid_layer_pattern=architecture.hybrid_layer_pattern,
        **_common_arguments(architecture, stage),
    )


def _hybrid_stack(config: TransformerConfig) -> ModuleSpec:
    """Megatron's stack, with its hard-coded modules exchanged for those of the config's backend."""
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec_for_backend

    backend, stock = get_backend_from_config(config), hybrid_stack_spec.submodules
    layers: dict[str, ModuleSpec] = {}
    for block in all_modules().values():
        layers |= block.hybrid_layers(config, stock)
    mtp_layer = get_mtp_layer_spec_for_backend(None, backend, rms_norm=True)
    return with_submodules(
        hybrid_stack_spec,
        mtp_block_spec=with_submodules(stock.mtp_block_spec, layer_specs=[mtp_layer]),
        final_norm=backend.layer_norm(rms_norm=True),
        **layers,
    )
