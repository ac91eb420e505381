"""Derive what a GRPO run needs, before the steps that pretraining shares."""

from train.resolve.draft import Draft


def derive_grpo(draft: Draft) -> None:
    draft.fill("grpo.enabled", draft["action"] == "grpo", "the action")


def derive_generation(draft: Draft) -> None:
    """After the layout and the kernels are known."""
