"""What a checkpoint remembers of its data: fingerprints, so that the files are free to move."""

from typing import Any

from train.data.blend import training_parts
from train.data.tokenizer import load_tokenizer
from train.job import Job

_VERSION = 1


def tokenizer_record(job: Job) -> dict[str, str] | None:
    """From the prepared data if that names the same tokenizer, which then need not be at hand."""
    data = job.config.data
    if not data.tokenizer:
        return None
    noted = [part.dataset.notes.get("tokenizer") for part in ([] if data.mock else training_parts(data))]
    known = next((notes for notes in noted if notes and notes["source"] == data.tokenizer), None)
    fingerprint = known["fingerprint"] if known else load_tokenizer(data.tokenizer).fingerprint
    return {"source": data.tokenizer, "fingerprint": fingerprint}


def data_record(job: Job) -> dict[str, Any]:
    data = job.config.data
    parts = [] if data.mock else training_parts(data)
    total = sum(part.weight or 0 for part in parts)
    datasets = [
        {
            "prefix": part.dataset.prefix,
            "fingerprint": part.dataset.fingerprint,
            "sequences": len(part.sequences),
            "share": part.weight and round(part.weight / total, 12),
        }
        for part in parts
    ]
    return {
        "version": _VERSION,
        "kind": "mock" if data.mock else "datasets" if parts else "builtin",
        "tokenizer": tokenizer_record(job),
        "paths": data.paths,
        "split": data.split,
        "datasets": datasets,
    }
