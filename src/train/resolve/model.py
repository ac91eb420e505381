"""Derive the parts of an architecture that follow from its depth and widths."""

from itertools import cycle, islice

from train.config.origins import Tier
from train.resolve.draft import Draft
from train_models.pattern import LayerPattern


def derive_depth(draft: Draft) -> None:
    if not draft["model.mtp_num_layers"]:
        draft.rewrite("model.mtp_num_layers", None, "Megatron spells no MTP as null")
    if draft["model.hybrid_layer_pattern"]:
        _derive_hybrid_depth(draft)
    draft.fill("model.num_layers", 1, "the model states no depth")
    if not draft["model.num_moe_experts"]:
        _forget_experts(draft)
    elif not draft["model.hybrid_layer_pattern"]:
        depth = draft["model.num_layers"]
        dense = min(draft["model.first_dense_layers"], depth - 1)
        frequency = [0] * dense + [1] * (depth - dense) if dense else 1
        draft.fill("model.moe_layer_freq", frequency, f"experts follow {dense} dense layers")


def _forget_experts(draft: Draft) -> None:
    """What a model's file says of its experts goes with them."""
    for key in [key for key in draft.settings if key.startswith("model.moe_")]:
        if draft.tier(key) < draft.tier("model.num_moe_experts"):
            draft.rewrite(key, None, "the model has no experts")


def _derive_hybrid_depth(draft: Draft) -> None:
    """Of a pattern and a depth that disagree, the one set with more force wins."""
    key = "model.hybrid_layer_pattern"
    pattern, depth = LayerPattern.parse(draft[key]), draft["model.num_layers"]
    if depth not in (None, len(pattern.letters)) and draft.tier("num_layers") > draft.tier(key):
        pattern = pattern.with_stages("".join(islice(cycle(pattern.letters), depth)))
    elif depth and draft.tier("num_layers") < draft.tier(key):
        draft.rewrite("model.num_layers", max(len(pattern.letters), 1), "one for each letter of the pattern")
    depths, each = pattern.depths if any(pattern.depths) else (), draft["model.mtp_hybrid_override_pattern"]
    if each and not depths:
        depths = (each,) * (draft["model.mtp_num_layers"] or 0)
    if depths and not draft.is_stated("model.mtp_num_layers"):
        draft.derive("model.mtp_num_layers", len(depths), "one for each slash of the pattern")
    whole = LayerPattern(pattern.stages, depths)
    draft.rewrite(key, str(whole), "the pattern at this depth, with its MTP layers")
    draft.fill("model.num_layers", max(len(whole.letters), 1), "one for each letter of the pattern")
    draft.derive("is_hybrid_model", True, "the model has a layer pattern")


def derive_widths(draft: Draft) -> None:
    hidden, heads = draft["model.hidden_size"], draft["model.num_attention_heads"]
    draft.fill("model.ffn_hidden_size", 4 * hidden, "four times the hidden size")
    draft.fill("model.num_query_groups", heads, "one for each head")
    draft.fill("model.kv_channels", max(hidden // heads, 1), "the hidden size over the heads")
    context = "model.max_position_embeddings"  # An export declares it.
    draft.fill(context, draft["seq_length"], "the sequence length")
    if draft.tier(context) == Tier.SELECTION and draft[context] < draft["seq_length"]:
        draft.rewrite(context, draft["seq_length"], "the model now trains on longer sequences")
    if draft["model.num_moe_experts"]:
        draft.fill("model.moe_ffn_hidden_size", draft["model.ffn_hidden_size"], "as wide as the dense MLP")
