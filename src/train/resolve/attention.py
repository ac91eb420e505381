"""Derive what sliding windows, attention sinks and linear attention need."""

from train.config.machine import installed_release
from train.config.megatron_fields import Fields
from train.resolve.draft import Draft
from train.traits.kernels import is_hopper


def fla_obstacle(m: Fields, capability: float | None) -> str | None:
    if capability is None:
        return "FLA's kernels need a GPU"
    if is_hopper(capability):  # fla-core 0.5.1 raises an error that says so, from Triton 3.4 on.
        return "FLA's Triton kernel for the backward pass is wrong on Hopper"
    return "FLA's kernels are not deterministic" if m.deterministic_mode else None


def derive_linear_attention(draft: Draft) -> None:
    if not draft["linear_attention_freq"]:
        return
    draft.derive("experimental_attention_variant", "gdn", "linear_attention_freq is set")
    obstacle = fla_obstacle(draft.megatron, draft["hw.capability"])
    if not obstacle and draft["hw.local"] and not installed_release("fla-core"):
        obstacle = "fla-core is not installed"
    if obstacle:
        draft.derive("gdn_kernel_backend", "torch", obstacle)


def derive_context_exchange(draft: Draft) -> None:
    """Transformer Engine's usual ring has neither windows nor sinks."""
    m = draft.megatron
    if m.context_parallel_size == 1 or m.transformer_impl == "local" or draft["data.mask_documents"]:
        return
    if m.softmax_type != "vanilla":
        draft.derive("cp_comm_type", "a2a", "the attention has sinks")
    elif m.window_size:
        draft.derive("cp_comm_type", "all_gather", "the attention has a sliding window")
