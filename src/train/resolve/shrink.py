"""Make a model smaller while it keeps every kind of layer that it has."""

from collections.abc import Callable
from itertools import cycle, islice

from train.config import keys
from train.config.origins import Tier
from train.data import BYTE_VOCAB_SIZE
from train.resolve.draft import Draft

_SMALLER = "a smaller model"


def _depth(draft: Draft) -> int:
    pattern = draft["model.hybrid_layer_pattern"]
    return draft["model.num_layers"] or len((pattern or "t").partition("/")[0].replace("|", ""))


def _least_depth(draft: Draft) -> int:
    kinds = set((draft["model.hybrid_layer_pattern"] or "").partition("/")[0]) - {"|"}
    dense_and_sparse = 2 if draft["model.first_dense_layers"] else 1
    return max(len(kinds), dense_and_sparse, draft["parallel.pp"] * (draft["parallel.vpp"] or 1))


def _set_depth(draft: Draft, depth: int) -> None:
    draft.drop("model.moe_layer_freq", _SMALLER, up_to=Tier.GROUP)
    if draft["model.first_dense_layers"]:
        draft.adapt("model.first_dense_layers", 1, "one dense layer")
    pattern = draft["model.hybrid_layer_pattern"]
    if pattern and draft.tier("model.hybrid_layer_pattern") == Tier.KEY:
        return
    draft.adapt("model.num_layers", depth, _SMALLER)
    if pattern:
        main, slash, prediction = pattern.partition("/")
        kinds = dict.fromkeys(main.replace("|", ""))
        short = "".join(islice(cycle(kinds), draft["model.num_layers"]))
        draft.adapt("model.hybrid_layer_pattern", short + slash + prediction, "each kind of layer in turn")
    for key in ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"):
        if draft["first_last_layers_bf16"] and draft[key] > 1:
            draft.adapt(key, 1, "leaves layers to quantize")


def _set_experts(draft: Draft, experts: int) -> None:
    """Each group keeps two experts or more, and the chosen groups still offer a choice."""
    draft.adapt("model.num_moe_experts", max(experts, draft["parallel.ep"]), _SMALLER)
    groups, chosen = draft["model.moe_router_num_groups"], draft["model.moe_router_group_topk"]
    if groups and chosen and groups > 1:
        fewer = max(min(groups, draft["model.num_moe_experts"] // 4), 1)
        while draft["model.num_moe_experts"] % fewer:
            fewer -= 1
        draft.adapt("model.moe_router_num_groups", fewer, "groups of four experts or more")
        fewer = draft["model.moe_router_num_groups"]
        needed = -(-draft.megatron.moe_router_topk * fewer // draft["model.num_moe_experts"])
        # DeepSeek ranks a group by its best two experts, and Megatron by top-k over the chosen groups.
        chosen = min(max(min(chosen * fewer // groups, draft.megatron.moe_router_topk // 2), needed), fewer)
        draft.adapt("model.moe_router_group_topk", chosen, "the same share of the groups")


def apply_sizes(draft: Draft) -> None:
    """Apply `proxy.sizes` to the parts that the model has."""
    source, tiny = "from proxy.sizes", draft["proxy.kind"] == "tiny"
    sizes = {k: keys.checked(k, v, source) for k, v in keys.leaves("", draft["proxy.sizes"], source)}
    depth, experts = sizes.pop("model.num_layers", None), sizes.pop("model.num_moe_experts", None)
    grouped_queries = draft["num_query_groups"] not in (None, draft["num_attention_heads"])
    draft.drop("micro_batch_size", "derived again for the smaller model", up_to=Tier.GROUP)
    for key, value in sizes.items():
        if draft[key] is not None or not key.startswith("model."):
            draft.adapt(key, value, _SMALLER)
    if draft["global_batch_size"] % ((draft["micro_batch_size"] or 1) * draft["gpus"]):
        draft.adapt("micro_batch_size", None, "derived again for these ranks")
    if depth:
        _set_depth(draft, max(depth if tiny else min(depth, _depth(draft)), _least_depth(draft)))
    if experts and draft["model.num_moe_experts"]:
        _set_experts(draft, min(experts, draft["model.num_moe_experts"]))
    if tiny:
        heads = draft["model.num_attention_heads"]
        shared = grouped_queries and heads % 2 == 0
        draft.adapt("model.num_query_groups", heads // 2 if shared else heads, _SMALLER)
    reads_bytes = draft["data.tokenizer"] == "bytes" or not (draft["data.paths"] or draft["data.tokenizer"])
    if tiny and reads_bytes:
        draft.adapt("model.vocab_size", BYTE_VOCAB_SIZE, "the data is bytes")


def until(draft: Draft, fits: Callable[[Draft], bool]) -> None:
    """Cut the depth, and on one GPU then the experts, until the job fits or nothing is left to cut."""
    for depth in range(_depth(draft) - 1, _least_depth(draft) - 1, -1):
        if fits(draft):
            return
        _set_depth(draft, depth)
    while draft["proxy.kind"] == "gpu" and (experts := draft["model.num_moe_experts"]) and not fits(draft):
        if experts // 2 >= draft.megatron.moe_router_topk:
            _set_experts(draft, experts // 2)
        if draft["model.num_moe_experts"] == experts:
            return
