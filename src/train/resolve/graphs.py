"""Derive what a CUDA graph captures."""

from train.layers import decoder_layers
from train.resolve.draft import Draft
from train.resolve.kernels import moe_stays_on_device


def derive_graphs(draft: Draft) -> None:
    per_layer = draft["graphs.impl"] in ("local", "transformer_engine")
    draft.fill("graphs.modules", _capturable(draft) if per_layer else [], "the parts that can be captured")
    draft.derive("use_te_rng_tracker", draft["graphs.impl"] != "none", "graphs replay random numbers")


def _capturable(draft: Draft) -> list[str]:
    m = draft.megatron
    if draft["graphs.impl"] == "transformer_engine" and moe_stays_on_device(m, draft["kernels.use"]):
        return []
    blocks = {block for layer in decoder_layers(m, draft["model.hybrid_layer_pattern"]) for block in layer}
    modules = [block for block in ("attn", "mamba", "mlp") if block in blocks]
    if "moe" not in blocks:
        return modules
    if m.moe_pad_expert_input_to_capacity:
        return [*modules, "moe"]
    # Dropless experts read their token counts on the host, so only the work before that is captured.
    reads_early = m.moe_router_padding_for_quantization or m.moe_expert_capacity_factor is not None
    if m.moe_token_dispatcher_type == "allgather" or (
        m.moe_token_dispatcher_type == "alltoall" and reads_early
    ):
        return modules if draft["graphs.impl"] == "local" else [*modules, "moe_router"]
    return [*modules, "moe_router", "moe_preprocess"]
