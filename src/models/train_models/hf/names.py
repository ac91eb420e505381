"""Where each tensor of a Megatron checkpoint is in a Hugging Face model.

Every tensor of ours is a run of row ranges of theirs, so one table serves both directions, and either can
move a slice without the rest.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from train_models.hf.architectures import model_type, normalized
from train_models.hf.read_config import Values

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

# These tables take a module's name in Megatron to its name in the published checkpoints.
_ATTENTION = {
    "linear_proj": "o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
}
_MLP = {"router": "gate", "linear_fc1": "up_proj", "linear_fc2": "down_proj"}
_NORMS = {
    "input_layernorm.weight": "input_layernorm",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
    "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm",
    "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm",
    "pre_mlp_layernorm.weight": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
    "mixer.in_proj.layer_norm_weight": "norm",
}
_LAYER = re.compile(r"(decoder|mtp)\.layers\.(?:(\d+)\.)?(.+)")
_PREDICTION_BLOCK = re.compile(r"(?:transformer_layer|mtp_model_layer)\.(?:layers\.(\d+)\.)?(.+)")


class Rows(NamedTuple):
    name: str
    start: int
    length: int


class Names:
    def __init__(self, values: Values) -> None:
        self._values, self._kind = normalized(values), model_type(values)
        self._hybrid = self._kind == "nemotron_h"
        self._trunk = "backbone" if self._hybrid else "model"
        self._prediction_pattern = (values["hybrid_layer_pattern"] or "").partition("/")[2].partition("/")[0]

    def rows(self, key: str, stacked: Sequence[int], length: int) -> list[Rows]:
        """For a tensor of `length` rows. `stacked` is its place on the axes that count layers and experts.

        Rows that the answer does not cover pad the vocabulary. It is empty if the family has no such tensor.
        """
        if key == EMBEDDING:
            name = "backbone.embeddings" if self._hybrid else "model.embed_tokens"
            return [Rows(f"{name}.weight", 0, self._values["vocab_size"])]
        if key == HEAD:
            return [Rows("lm_head.weight", 0, self._values["vocab_size"])]
        if key in ("decoder.final_layernorm.weight", "decoder.final_norm.weight"):
            return [Rows("backbone.norm_f.weight" if self._hybrid else "model.norm.weight", 0, length)]
        if not (match := _LAYER.fullmatch(key)):
            return []
        layer, *expert = [int(match[2]), *stacked] if match[2] else stacked
        if match[1] == "mtp":
            return self._prediction(layer, match[3], expert, length)
        return self._layer(f"{self._trunk}.layers.{layer}", match[3], expert, length)

    def _prediction(self, depth: int, key: str, expert: list[int], length: int) -> list[Rows]:
        """DeepSeek numbers these after its other layers. Nemotron gives each block of them a number."""
        block = _PREDICTION_BLOCK.fullmatch(key)
        if self._hybrid:
            blocks = len(self._prediction_pattern)
            place = int(block[1]) if block else blocks - 1 if key == "final_layernorm.weight" else 0
            layer = f"mtp.layers.{depth * blocks + place}"
        elif self._kind == "deepseek_v3":
            layer = f"model.layers.{self._values['num_layers'] + depth}"
            key = key.replace("final_layernorm", "shared_head.norm")
        else:
            return []
        return self._layer(layer, block[2], expert, length) if block else [Rows(f"{layer}.{key}", 0, length)]

    def _layer(self, layer: str, key: str, expert: list[int], length: int) -> list[Rows]:
        if key in _NORMS:
            return [Rows(f"{layer}.{'norm' if self._hybrid else _NORMS[key]}.weight", 0, length)]
        block, _, key = key.partition(".")
        if block == "self_attention":
            return self._attention(f"{layer}.{'mixer' if self._hybrid else 'self_attn'}", key, length)
        if block == "mlp":
            return self._mlp(f"{layer}.{'mixer' if self._hybrid else 'mlp'}", key, expert, length)
        return self._mamba(f"{layer}.mixer", key, length) if block == "mixer" else []

    def _attention(self, block: str, key: str, length: int) -> list[Rows]:
        module, _, leaf = key.rpartition(".")
        if module != "linear_qkv":
            return [Rows(f"{block}.{_ATTENTION[module]}.{leaf}", 0, length)] if module in _ATTENTION else []
        # Megatron keeps each group's queries beside its key and value.
        groups, head = self._values["num_query_groups"], self._values["kv_channels"]
        sizes = {"q": head * self._values["num_attention_heads"] // groups, "k": head, "v": head}
        return [
            Rows(f"{block}.{part}_proj.{leaf}", group * size, size)
            for group in range(groups)
            for part, size in sizes.items()
        ]

    def _mlp(self, block: str, key: str, expert: list[int], length: int) -> list[Rows]:
        *owner, module, leaf = key.split(".")
        if owner:
            block += f".experts.{expert[0]}" if expert else f".{owner[0]}"
        if module == "linear_fc1" and self._values["gated_linear_unit"]:
            return [Rows(f"{block}.{part}_proj.{leaf}", 0, length // 2) for part in ("gate", "up")]
        leaf = leaf.replace("expert_bias", "e_score_correction_bias")
        return [Rows(f"{block}.{_MLP.get(module, module)}.{leaf}", 0, length)]

    def _mamba(self, block: str, key: str, length: int) -> list[Rows]:
        """Megatron stores the sections of the projection and the convolution apart."""
        whole, _, section = key.rpartition(".")
        if not whole.startswith(("in_proj.", "conv1d.")):
            return [Rows(f"{block}.{key}", 0, length)]
        values = self._values
        inner = values["mamba_num_heads"] * values["mamba_head_dim"]
        state = values["mamba_num_groups"] * values["mamba_state_dim"]
        sizes = {
            "z": inner if whole.startswith("in_proj") else 0,
            "x": inner,
            "B": state,
            "C": state,
            "dt": 0,
        }
        starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        return [Rows(f"{block}.{whole}", starts[section], length)]
