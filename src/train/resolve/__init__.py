"""Turn a config into a job, deriving what follows from the rest. A stated value always wins."""

from functools import partial

from train.checkpoint.defaults import derive_checkpoints
from train.config.schema import Config
from train.data import resolve as data
from train.grpo import resolve as grpo
from train.job import Job
from train.resolve import (
    communication,
    environment,
    fusions,
    graphs,
    kernels,
    layout,
    model,
    precision,
    proxy,
    training,
)
from train.resolve.draft import Draft

# Each step may read what the earlier ones derived.
_STEPS = (
    grpo.derive_grpo,
    model.derive_depth,
    model.derive_widths,
    layout.derive_layout,
    layout.derive_virtual_stages,
    layout.derive_batch,
    layout.derive_pipeline,
    communication.derive_fsdp,
    communication.derive_overlap,
    precision.derive_precision,
    training.derive_schedule,
    data.derive_data,
    training.derive_recompute,
    training.derive_shortcuts,
    fusions.derive_fusions,
    graphs.derive_static_experts,
    kernels.derive_kernels,
    graphs.derive_graphs,
    environment.derive_environment,
    grpo.derive_generation,
    derive_checkpoints,
)


def _derive(draft: Draft) -> Job:
    for step in _STEPS:
        step(draft)
    return draft.job()


def resolve(config: Config) -> Job:
    from train.resolve import recipe, untuned  # These consult the checks, which import the steps above.

    draft, complete = Draft(config), partial(recipe.give_way, derive=_derive)
    recipe.list_model_changes(draft)
    proxy.adapt(draft, complete)
    untuned.choose_layout(draft, complete)
    return complete(draft)
