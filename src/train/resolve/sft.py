"""Derive what a fine-tuning run needs, before the shared steps read it."""

import os
from contextlib import suppress
from pathlib import Path

from train.config.sections.tasks import asks_for
from train.data.conversations import PLAIN_TEMPLATE
from train.resolve.draft import Draft
from train.traits.blocks import BLOCKS

FILE_KEYS = ("sft.conversations", "sft.validation_conversations")
_RATE = 1e-5  # That of Llama 3's fine-tuning.


def is_template(value: str) -> bool:
    """The text of one, and not its name or its file."""
    return "{{" in value or "{%" in value


def derive_sft(draft: Draft) -> None:
    draft.fill("sft.enabled", asks_for("sft", draft.settings), "the action and the sft keys")
    if not draft["sft.enabled"]:
        return
    for key in FILE_KEYS:
        draft.rewrite(
            key, [os.path.abspath(os.path.expanduser(path)) for path in draft[key]], "as absolute paths"
        )
    _read_template(draft)
    pattern = draft["model.hybrid_layer_pattern"] or ""
    can_pack = not any(block.carries_state and (block.letter or "?") in pattern for block in BLOCKS.values())
    can_pack = can_pack and not draft["linear_attention_freq"]  # Gated DeltaNet has no letter.
    draft.derive("data.mask_documents", can_pack, "conversations share a row, and must not see each other")
    draft.derive("calculate_per_token_loss", True, "micro-batches have answers of different lengths")
    for key in ("optim.lr", "optim.min_lr"):
        draft.drop(key, "the recipe's rate is for pretraining")
    draft.derive("optim.lr", _RATE, "fine-tuning takes small steps")
    if not (draft["sft.validation_conversations"] or draft["eval.tasks"] or draft["eval.prompts"]):
        draft.derive("validation.every", 0, "there are no validation conversations")


def _read_template(draft: Draft) -> None:
    """The config keeps its text, so that an export has it when the file is gone."""
    named = draft["sft.chat_template"]
    if named == "plain":
        draft.rewrite("sft.chat_template", PLAIN_TEMPLATE, "the plain template")
    elif named and not is_template(named):
        with suppress(OSError, UnicodeError):  # The checks report it.
            if is_template(text := Path(named).expanduser().read_text(encoding="utf-8-sig")):
                draft.rewrite("sft.chat_template", text, f"the text of {named}")
