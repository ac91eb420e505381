"""Turn a config into a job, deriving what follows from the rest. A stated value always wins."""

from train.config.schema import Config
from train.job import Job
from train.resolve import environment, fusions, graphs, kernels, layout, model, precision, proxy, training
from train.resolve.draft import Draft

# Each step may read what the earlier ones derived.
_STEPS = (
    model.derive_depth,
    model.derive_widths,
    precision.derive_precision,
    layout.derive_layout,
    layout.derive_batch,
    layout.derive_pipeline,
    layout.derive_overlap,
    training.derive_schedule,
    training.derive_data,
    training.derive_shortcuts,
    fusions.derive_fusions,
    kernels.derive_kernels,
    graphs.derive_graphs,
    environment.derive_environment,
)


def _complete(draft: Draft) -> Job:
    for step in _STEPS:
        step(draft)
    return draft.job()


def resolve(config: Config) -> Job:
    draft = Draft(config)
    proxy.adapt(draft, _complete)
    return _complete(draft)
