"""The three runs of a preflight: the miniature, its last steps again from a checkpoint, and its twin."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from train.actions.preflight.machine import fit_to_machine, keep_usable_kernels, move_here
from train.actions.preflight.pinned import fix, pin, settle
from train.actions.preflight.sizes import SMALLER, shrink_job
from train.actions.verify.action import settling_steps
from train.actions.verify.knobs import precision_knob
from train.checks import check
from train.config import keys
from train.config.megatron_fields import defaults
from train.config.origins import Tier, put
from train.config.schema import Machine
from train.errors import ConfigError
from train.job import Job
from train.resolve.draft import Draft
from train.traits.fields import EFFECTS, FAST_PATHS, Effect

SHORT = "a short run"

_TRAINING_STEPS = 4  # After those that hold the weights. The checkpoint comes after the second.
_STEPS_TO_GROW = 2  # In which fixed buffers may overflow and grow, which puts off a graph's capture.
_PLAIN: dict[str, Any] = {
    "gpus": 1,
    **{f"parallel.{name}": 1 for name in ("tp", "pp", "cp", "ep", "gtp")},
    "parallel.vpp": None,
    "parallel.etp": None,
    "graphs.impl": "none",
    "graphs.modules": [],
    "norm.cudnn": False,
    "kernels.fused": False,
    "kernels.use": [],
    "kernels.fp8_head": False,
    "engine.tp_overlap": {},
    "proxy.ranks_per_gpu": 1,
    "preflight.stand_ins": [],
    "data.workers": 0,
    "env.TORCHDYNAMO_DISABLE": "1",
}


def _as_a_short_run(draft: Draft, job: Job) -> None:
    # Local graphs are captured at the end of the first step, and a CPU captures none.
    settles = (draft.on_gpu and job.config.graphs.impl != "local") or job.precision_traits.delayed
    held = max(settling_steps(job) if settles else 0, 1) if job.task.has_twin else 0
    if job.megatron.moe_expert_rank_capacity_factor and draft.on_gpu:
        held += _STEPS_TO_GROW
    # Answers that are written ahead come from updated weights only after so many steps.
    ahead = (job.config.grpo.generation.max_age or 0) if job.config.grpo.enabled else 0
    steps, saved = held + max(_TRAINING_STEPS, ahead + 2), held + 2
    batches = job.config.graphs.warmup_steps + 1 if job.config.graphs.impl == "full_iteration" else 1
    fix(
        draft,
        {"action": "preflight", "steps": steps, "verify.steps": steps, "verify.hold_steps": held},
        SHORT,
    )
    fix(draft, {"validation.every": saved, "validation.batches": batches, "optim.warmup_steps": 0}, SHORT)
    fix(draft, {"checkpoint.every": saved, "checkpoint.every_minutes": 0, "checkpoint.keep": None}, SHORT)
    if job.config.validation.every == 0 and (
        job.config.data.paths or job.config.data.dataset or job.config.grpo.prompts or job.config.sft.enabled
    ):
        put(draft.settings, "validation.every", 0, Tier.KEY, "the job may hold no data out")


def _leave_out(draft: Draft, job: Job) -> None:
    """What belongs to the real run alone, or would keep two runs from being compared."""
    reasons = {
        "the miniature has other weights": ("pretrained", "checkpoint.load", "checkpoint.weights_only"),
        "a preflight routes as training does": ("moe_router_force_load_balancing", "moe_router_force_biased"),
        "a preflight is one short phase": (
            "phases", "tokens", "checkpoint.branch", "checkpoint.branch_step", "optim.start_step",
            "optim.skip_steps", "engine.straggler_every",
        ),
        "a preflight keeps its own checkpoints": ("checkpoint.dir", "checkpoint.keep_every"),
        "a preflight reports to no one": ("logger.wandb", "profile.kind", "profile.steps", "profile.ranks"),
        "a preflight is launched in its own way": [key for key in job.values if key.startswith("launcher.")],
    }  # fmt: skip
    for reason, names in reasons.items():
        for key in names:
            draft.drop(key, reason)
    if job.config.eval.tasks:
        draft.adapt("eval.limit", 2, SHORT)
    draft.adapt("benchmark", False, "a preflight routes as training does")
    for key in ("model.hidden_dropout", "model.attention_dropout"):
        draft.adapt(key, 0.0, "another layout would drop other values")


def _accepted(job: Job, name: str) -> Job:
    if errors := [problem.message for problem in check(job) if problem.severity == "error"]:
        raise ConfigError("\n".join([f"The job's {name} cannot run. preflight.sizes may help.", *errors]))
    return job


def miniature(job: Job, machine: Machine, on_the_cluster: bool = False) -> Job:
    """Its `changes` say how it differs from `job`, and why."""
    draft = pin(job, machine)
    _leave_out(draft, job)
    move_here(draft, job, machine)
    _as_a_short_run(draft, job)
    shrink_job(draft, job, machine.gpus)
    fit_to_machine(draft, job, machine, on_the_cluster)
    keep_usable_kernels(draft, settle(draft))
    return _accepted(settle(draft), "miniature")


def resumed(small: Job, folder: Path) -> Job:
    """It goes on from the first checkpoint of the miniature's run in `folder`."""
    settings = small.config.checkpoint
    source = next(folder.glob(f"checkpoints/step-*0{settings.every}"))
    return Job(
        replace(small.config, checkpoint=replace(settings, load=str(source), weights_only=False, every=0))
    )


def plain_twin(small: Job, machine: Machine) -> Job:
    """The same model, data and updates, on one rank, in BF16, with no fast path."""
    draft, fast = pin(small, machine), [name for group in FAST_PATHS for name in group]
    for key in list(draft.settings):
        section, _, name = key.partition(".")
        about_speed = section == "megatron" and (EFFECTS.get(name) is Effect.SPEED or "fsdp" in name)
        if section == "env" or (about_speed and name != "transformer_impl"):
            draft.drop(key, "plain")
    if small.on_gpu:
        for key, value in keys.flatten(machine.hardware, "hw.").items():
            put(draft.settings, key, value, Tier.PROXY, "this machine")
    m = small.megatron
    sharded = m.bf16 or not small.optimizer_traits.layer_wise  # Megatron shards Muon only in BF16.
    plain = _PLAIN | defaults(fast) | {"grad_reduce_in_fp32": True, "use_distributed_optimizer": sharded}
    if m.moe_router_load_balancing_type == "global_aux_loss" and not isinstance(m.moe_aux_loss_coeff, list):
        # Megatron takes that loss over all ranks' micro-batches, and then averages their parts of it.
        plain["micro_batch_size"] = small.micro_batch_size * small.data_parallel_size
        plain["moe_aux_loss_coeff"] = m.moe_aux_loss_coeff / small.data_parallel_size
    # Emulation only stands in for the format, so the twin keeps it, and the two differ in all else.
    if not small.emulated and (precision := precision_knob(small)):
        plain |= precision.off
    plain["model.make_vocab_size_divisible_by"] = small.padded_vocab_size
    if pattern := small.config.model.hybrid_layer_pattern:
        plain["model.hybrid_layer_pattern"] = pattern.replace("|", "")
    fix(draft, plain, SMALLER)
    return _accepted(settle(draft), "plain twin")
