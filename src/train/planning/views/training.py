"""The rows of a plan that say how a job learns: its optimizer, schedule, data, validation and checkpoints."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from train.data.blend import drawn_shares, training_parts
from train.data.epochs import epochs_by_listing, listings
from train.errors import ConfigError
from train.job import Job
from train.planning.views.facts import Row, abbreviated
from train.storage.export_target import export_target

if TYPE_CHECKING:
    from train.planning import Plan

_LISTED_DATASETS = 4


def _optimizer(job: Job) -> str:
    m, optim = job.megatron, job.config.optim
    clipping = f"clipping at {optim.clip_grad:g}" if optim.clip_grad else "no clipping"
    name = (optim.optimizer or {}).get("_target_", m.optimizer)
    return f"{name}, learning rate {optim.lr:g}, weight decay {optim.weight_decay:g}, {clipping}"


def _schedule(job: Job) -> str:
    optim = job.config.optim
    warmup = f"warm-up until step {optim.warmup_steps}" if optim.warmup_steps else "no warm-up"
    end = f"to {optim.min_lr:g} at step {optim.decay_steps}"
    if optim.schedule == "constant":
        return f"{warmup}, then constant"
    if optim.schedule == "cooldown":
        return f"{warmup}, then a {optim.cooldown_shape} cooldown {end}"
    if optim.schedule == "wsd":
        return f"{warmup}, then constant, and down {end} over the last {optim.cooldown_fraction:.0%}"
    return f"{warmup}, then {optim.schedule} decay {end}"


def _datasets(job: Job) -> str:
    parts = training_parts(job.config.data)
    epochs = epochs_by_listing(job)
    described = []
    listed_parts = zip(parts, drawn_shares(parts, job.seq_length), listings(parts), strict=True)
    for part, share, listing in sorted(listed_parts, key=lambda each: -each[1]):
        name = os.path.basename(part.dataset.prefix)
        size = f"{abbreviated(part.dataset.tokens_in(part.sequences))} tokens"
        if listing in epochs:
            size += f", {epochs[listing]:,.2f} epochs"
        described.append(f"{share:.0%} {name} ({size})" if len(parts) > 1 else f"{name} ({size})")
    listed, rest = ", ".join(described[:_LISTED_DATASETS]), len(described) - _LISTED_DATASETS
    return f"{listed} and {rest} more" if rest > 0 else listed


def _data(job: Job) -> str:
    data = job.config.data
    if job.task.data_key:
        source = job.values[job.task.data_key] or "the built-in task"
        source = ", ".join(source) if isinstance(source, list) else source
        if isinstance(source, dict):
            source = source.get("_target_")
    elif data.mock:
        return "synthetic tokens"
    elif not data.paths:
        source = "the built-in text"
    else:
        try:
            source = _datasets(job)
        except ConfigError:
            source = "cannot be read"  # The plan's errors say why.
    return f"{source}; tokenizer {data.tokenizer}" if data.tokenizer else str(source)


def _saves(job: Job) -> str:
    checkpoint = job.config.checkpoint
    if not checkpoint.every:
        return "never"
    minutes = f" or {checkpoint.every_minutes:g} minutes" if checkpoint.every_minutes else ""
    kept = f"the newest {checkpoint.keep}" if checkpoint.keep else "all"
    if checkpoint.keep and checkpoint.keep_every:
        kept += f" and one every {checkpoint.keep_every} steps"
    if checkpoint.dir:
        kept += f", in {checkpoint.dir}"
    return f"every {checkpoint.every} steps{minutes}, and at the end; keeps {kept}"


def training_rows(job: Job) -> Iterator[Row]:
    config = job.config
    if load := config.checkpoint.load:
        yield "start", f"the weights of {load}" if config.checkpoint.weights_only else load
    elif config.pretrained:
        yield "start", f"the weights of {config.pretrained}"
    if job.action.only_evaluates:
        return
    yield "optimizer", _optimizer(job)
    yield "schedule", "by phase" if any("optim.lr" in each for each in config.phases) else _schedule(job)
    if job.task.reads_token_files or job.task.data_key:
        yield "data", _data(job)
    every = config.validation.every
    yield "validates", f"every {every} steps, and at the end" if every else "never"
    yield "saves", _saves(job)


def export_rows(plan: "Plan") -> Iterator[Row]:
    if not plan.memory:  # The model's sizes make no sense.
        return
    if plan.job.config.model.layer_spec:
        yield "exports", "not at all. No class of transformers has the layers of model.layer_spec."
        return
    target = export_target(plan.job)
    yield "exports", f"not at all. {target.reason}" if target.obstacles else f"as {target.class_name}"
