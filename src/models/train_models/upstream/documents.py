"""Where document masking enters Megatron: the core of attention, and the inputs of per-layer graphs."""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from train_models.upstream.fused import replace_method

RELIES_ON = {
    "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionLayer._get_embeddings": (
        "applies a whole row's mask to the embedding's output, and then scatters it if the embedding has not"
    ),
    "megatron.core.transformer.transformer_layer_mixins:": (
        "gives a layer's graph its inputs, with an attention_mask where attention is captured"
    ),
    "megatron.core.transformer.cuda_graphs:TECudaGraphHelper._get_sample_arguments": (
        "adds the rotary table to those inputs for plain RoPE, and not for YaRN"
    ),
    "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention:"
    "DotProductAttention.forward": "holds the number of key heads against one attribute, and reads no other",
}


def attend_to_whole_sequences(core: Any, key_heads: int) -> None:
    """Transformer Engine's attention then leaves context parallelism to its caller, who splits the heads."""
    core.set_context_parallel_group(None, None, None)
    core.num_gqa_groups_per_partition = key_heads


def mask_mtp_on_whole_rows(model: nn.Module) -> None:
    """Under sequence parallelism, MTP's mask would not fit the part of a row that the embedding gives."""

    def extend(layer: MultiTokenPredictionLayer) -> None:
        stock = layer._get_embeddings

        def get_embeddings(*, embedding: Any, **inputs: Any) -> Any:
            def whole_rows(**tokens: Tensor) -> Any:
                own = embedding(**tokens)
                return gather_from_sequence_parallel_region(
                    own, tensor_parallel_output_grad=False, group=layer.tp_group
                )

            whole_rows.scatter_to_sequence_parallel = False  # type: ignore[attr-defined]
            return stock(embedding=whole_rows, **inputs)

        replace_method(layer, "_get_embeddings", get_embeddings)

    for module in model.modules():
        if isinstance(module, MultiTokenPredictionLayer) and module.config.sequence_parallel:
            extend(module)


def give_attention_graphs(model: nn.Module, name: str, make: Callable[[int, int], Tensor]) -> None:
    """An input of each layer's graph that has attention. `make` takes the sequence length and the rows."""

    def extend(layer: TransformerLayer) -> None:
        stock = layer.get_layer_static_inputs

        def static_inputs(seq_length: int, micro_batch_size: int) -> dict[str, Tensor]:
            inputs: dict[str, Tensor] = stock(seq_length, micro_batch_size)
            return (
                inputs | {name: make(seq_length, micro_batch_size)} if "attention_mask" in inputs else inputs
            )

        replace_method(layer, "get_layer_static_inputs", static_inputs)

    for module in model.modules():
        if isinstance(module, TransformerLayer):
            extend(module)
