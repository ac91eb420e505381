"""What would run, and what is wrong with it."""

from dataclasses import asdict, dataclass
from typing import Any

from train.checks import check
from train.checks.problem import Problem
from train.config.schema import Config
from train.estimate.flops import flops_per_token
from train.estimate.parameters import count_parameters
from train.job import Job
from train.resolve import resolve
from train.run_folder import FORMAT_VERSION, strict_json

# Arguments of Megatron's model classes that are not fields of its configs.
_MODEL_ARGUMENTS = (
    "vocab_size", "max_position_embeddings", "share_embeddings_and_output_weights", "position_embedding_type",
    "rotary_base", "rope_scaling", "rope_scaling_factor", "hybrid_layer_pattern",
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Plan:
    job: Job
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        """The content of `plan.json`."""
        job, config = self.job, self.job.config
        content = {
            "version": FORMAT_VERSION,
            "ok": self.ok,
            "problems": [asdict(problem) for problem in self.problems],
            "model": config.model.name,
            "hw": config.hw.name,
            "precision": job.precision,
            "recipe": config.context.tuned_recipe,
            "labels": job.labels,
            "notes": job.notes,
            "changes": [asdict(change) for change in job.changes],
            "gpus": job.gpus,
            "seq_length": job.seq_length,
            "micro_batch_size": job.micro_batch_size,
            "global_batch_size": job.global_batch_size,
            "parameters": asdict(count_parameters(job)),
            "flops_per_token": flops_per_token(job),
            "memory_gib": None,
            "tokens_per_s_per_gpu": None,
            "megatron": job.all_fields | {name: getattr(config.model, name) for name in _MODEL_ARGUMENTS},
            "env": job.env,
            "origins": {key: setting.source for key, setting in config.context.origins.items()},
        }
        return dict(strict_json(content))

    def __repr__(self) -> str:
        from train.plan_view import as_text

        return as_text(self)


def plan(config: Config) -> Plan:
    """Resolve and check a config. A bad one is reported in the plan, not raised."""
    job = resolve(config)
    return Plan(job, check(job))
