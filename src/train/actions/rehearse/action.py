"""`action=rehearse`: run one rank of the real job here, and set what it measures beside the prediction."""

import json
import math
import os
import subprocess
import sys
from dataclasses import asdict, replace
from typing import Any

from train.actions.rehearse.adapt import for_one_rank
from train.config import file_formats
from train.config.schema import Config, Machine
from train.errors import DONE, FAILED, ConfigError, RunError
from train.estimate.memory import estimate_memory
from train.estimate.speed import estimate_speed
from train.job import Job
from train.launch.local import worker_environment
from train.planning import Plan, plan
from train.planning.views.facts import figure
from train.planning.views.page import Line, Page, heading, table
from train.planning.views.text import adapted, problem_text, render
from train.signals import SUPERVISOR
from train.storage.run_folder import RunFolder, claim_folder, write_json
from train.worker.rehearsal import MEASUREMENT

# Errors about these do not matter to a rehearsal, which reads no file and is the way to test the memory.
_NOT_NEEDED = ("memory", "data.", "checkpoint.", "launcher.", "logger.")
_SPLIT_STEP = {"busy_ms": "GPU busy, ms", "host_bound_ms": "GPU waiting for the host, ms"}
_SHOWN_KERNELS, _NAME_WIDTH = 8, 70


def _accepted(config: Config) -> tuple[Plan, Machine]:
    planned, machine = plan(config), config.context.machine
    job, errors = planned.job, [problem for problem in planned.problems if problem.severity == "error"]
    errors = [problem for problem in errors if not any(key.startswith(_NOT_NEEDED) for key in problem.keys)]
    if errors:
        raise ConfigError("\n".join(problem_text(problem).plain for problem in errors))
    if not job.task.has_speed_estimate:
        raise ConfigError(f"action=rehearse plays a rank of pretraining, and this is a {job.task.title} job.")
    if machine is None or (job.on_gpu and not machine.gpus):
        raise ConfigError(
            "action=rehearse needs one GPU, and this machine has none. action=plan predicts without one."
        )
    if job.on_gpu and job.megatron.transformer_impl != "local" and not machine.has_transformer_engine:
        raise ConfigError("action=rehearse needs Transformer Engine, as the job does. Run make gpu.")
    return planned, machine


def _measure(job: Job, folder: RunFolder) -> dict[str, Any]:
    folder.logs.mkdir(parents=True, exist_ok=True)
    folder.write_job(job)
    measurement, log, error = folder.logs / MEASUREMENT, folder.log(0), folder.error(0)
    for stale in (measurement, error):
        stale.unlink(missing_ok=True)
    command = [sys.executable, "-m", "train.worker.rehearsal", str(folder.path)]
    with open(log, "wb") as output:
        environment = worker_environment(job) | {"RANK": "0", "LOCAL_RANK": "0", SUPERVISOR: str(os.getpid())}
        status = subprocess.run(command, env=environment, stdout=output, stderr=output).returncode
    if not measurement.exists():
        died = f"The rehearsal ended with status {status}. Its output is in {log}."
        raise RunError(error.read_text() if error.exists() else died)
    return dict(json.loads(measurement.read_text()))


def predicted(job: Job) -> dict[str, Any]:
    """For the rank that an adapted job plays, on this machine's GPU."""
    stage = job.config.rehearse.stage or 0
    rank, speed = estimate_memory(job).ranks[stage], estimate_speed(job)
    return {
        "parameters": rank.parameters,
        "peak_gib": rank.peak_gib,
        "step_ms": speed and speed.alone_ms[stage],
        "busy_ms": speed and speed.busy_ms[stage],
        "host_bound_ms": speed and speed.alone_ms[stage] - speed.busy_ms[stage],
    }


def _needed_gib(real: Job, job: Job, measured: dict[str, Any]) -> float | None:
    """The measured peak and the predicted reserves, unless the allocator got by with less.

    Some of a graph's fixed buffers are part of the peak already, and would be counted twice.
    """
    if "peak_gib" not in measured:
        return None
    stage = job.config.rehearse.stage or 0
    wanted, played = (estimate_memory(each).ranks[stage].reserves for each in (real, job))
    without_graphs = measured.get("reserved_gib", math.inf) - played["graphs"]
    return min(measured["peak_gib"], without_graphs) + sum(wanted.values())


def report(real: Job, job: Job, measured: dict[str, Any]) -> dict[str, Any]:
    """The content of `rehearsal.json`."""
    stage, capacity = job.config.rehearse.stage or 0, real.config.hw.memory_gib
    needed = _needed_gib(real, job, measured)
    return {
        "version": file_formats.REHEARSAL.version,
        "stage": stage,
        "gpu": job.config.hw.description,
        "micro_batches": job.num_microbatches,
        "changes": [asdict(change) for change in job.changes],
        "predicted": predicted(job),
        "measured": measured,
        "needed_gib": None if measured["out_of_memory"] else needed,
        "fits": not measured["out_of_memory"] and not (needed and capacity and needed > capacity),
    }


def verdict(real: Job, job: Job, content: dict[str, Any]) -> str:
    here, target = job.config.hw, real.config.hw
    if content["measured"]["out_of_memory"]:
        smaller = (here.memory_gib or 0) < (target.memory_gib or 0)
        reached, expected = (figure(content[name]["peak_gib"]) for name in ("measured", "predicted"))
        hope = f" A {target.description} has {target.memory_gib} GiB, so it may fit there." if smaller else ""
        return (
            f"The rank does not fit this {here.description}: it ran out of memory at {reached} GiB, "
            f"and its peak is predicted at {expected}.{hope}"
        )
    if content["needed_gib"] is None:
        return "The rank ran. On a CPU its memory is not measured."
    return (
        f"The rank {'fits' if content['fits'] else 'does not fit'} a {target.description}: with the "
        f"predicted reserves it needs {figure(content['needed_gib'])} of {target.memory_gib} GiB."
    )


def _comparison(content: dict[str, Any]) -> list[Line]:
    rows = [["", "predicted", "measured", "error"]]
    times = _SPLIT_STEP if "busy_ms" in content["measured"] else {"step_ms": "step, ms"}
    for name, label in {"peak_gib": "peak memory, GiB", **times}.items():
        expected, found = content["predicted"][name], content["measured"].get(name)
        if found and not content["measured"]["out_of_memory"]:
            error = f"{expected / found - 1:+.1%}" if expected else "-"
            rows.append([label, figure(expected) if expected else "-", figure(found), error])
    return list(table(rows)) if rows[1:] else []


def _largest_kernels(measured: dict[str, Any]) -> list[Line]:
    if "kernels" not in measured:
        return []
    rows = [
        [kernel["name"].removeprefix("void ")[:_NAME_WIDTH], figure(kernel["ms"]), f"{kernel['launches']:,}"]
        for kernel in measured["kernels"][:_SHOWN_KERNELS]
    ]
    step = (
        f"of {measured['launches']:,} launches; the stand-ins' {measured['stand_ins_ms']:.0f} ms are left out"
    )
    return [*heading("Largest kernels", step), *table([["", "ms", "launches"], *rows])]


def main(config: Config) -> int:
    planned, machine = _accepted(config)
    job, path = for_one_rank(planned.job, machine), claim_folder(config).path
    stage = f"of stage {job.config.rehearse.stage} on this {job.config.hw.description}"
    opening = [
        *render(replace(planned, problems=[]), detailed=False).lines,
        *adapted(job, "Adapted for the rehearsal"),
        *heading("Rehearsal", f"{stage}: {job.num_microbatches} micro-batches a step, on mock data"),
    ]
    Page(opening).show()
    content = report(planned.job, job, _measure(job, RunFolder(path / "rehearsal")))
    write_json(path / "rehearsal.json", content)
    outcome = Line(text=verdict(planned.job, job, content))
    tables = [*_comparison(content), *_largest_kernels(content["measured"])]
    Page([*tables, outcome, Line(text=f"The record is {path / 'rehearsal.json'}.")]).show()
    return DONE if content["fits"] else FAILED
