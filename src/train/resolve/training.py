"""Derive the learning-rate schedule and the data loader's settings."""

from train.resolve.draft import Draft

_LONGEST_WARMUP = 2000


def derive_schedule(draft: Draft) -> None:
    draft.fill("optim.min_lr", float(f"{draft['optim.lr'] / 10:.12g}"), "a tenth of optim.lr")
    draft.fill("optim.decay_steps", draft["steps"], "the whole run")
    warmup = min(draft["optim.decay_steps"] // 20, _LONGEST_WARMUP)
    draft.fill("optim.warmup_steps", warmup, f"a twentieth of the run, and {_LONGEST_WARMUP} at most")


def derive_data(draft: Draft) -> None:
    draft.fill("data.workers", 2 if draft.on_gpu else 0, "a GPU should not wait for its data")
    if not draft["data.mock"] and not draft["data.paths"]:
        draft.fill("data.tokenizer", "bytes", "the built-in text")
        draft.notes.append("No data.paths is given, so this is a short trial on the built-in text.")


def derive_recompute(draft: Draft) -> None:
    if draft["recompute_granularity"] == "full":
        draft.derive("recompute_method", "uniform", "full recompute takes each layer alike")
        draft.derive("recompute_num_layers", 1, "full recompute takes one layer at a time")


def derive_shortcuts(draft: Draft) -> None:
    if draft["benchmark"] and draft["model.num_moe_experts"]:
        draft.derive("moe_router_force_load_balancing", True, "benchmark=true routes at random")
