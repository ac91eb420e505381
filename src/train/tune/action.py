"""`action=tune`: search the layouts of a job, and print the best as overrides."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import islice

from train.actions import DONE
from train.checks import check, pasteable
from train.config import keys
from train.config.schema import Config
from train.errors import ConfigError
from train.estimate.memory import could_fit
from train.job import Job
from train.page import Line, Page, heading, labelled, table
from train.plan_facts import figure, job_rows
from train.plan_view import problem_text
from train.planning import Plan, plan
from train.resolve import resolve
from train.run_folder import FORMAT_VERSION, claim_folder, write_json
from train.tune.search import Search, Trial, usable
from train.tune.space import KEYS, SIZES, Layout, Space, chosen_by_user, layout_of
from train.tune.variation import varied


def _distinct(trials: Iterable[Trial]) -> Iterator[Trial]:
    """The fastest way to use each set of parallel sizes."""
    seen = set()
    for trial in trials:
        sizes = (*(getattr(trial.layout, name) for name in SIZES), trial.layout.fsdp)
        if sizes not in seen:
            seen.add(sizes)
            yield trial


def best_layouts(config: Config, job: Job) -> tuple[list[tuple[list[str], Trial]], int]:
    """The fastest that are valid and fit, each with its overrides, and how many layouts were tried."""
    space = Space(job, chosen_by_user(job))
    search = Search(space, lambda layout: resolve(varied(config, space.values(layout, True), "action=tune")))
    start = space.start(space.origin)
    trials = search.explore(start, config.tune.trials) if start else []
    known = {problem.keys for problem in check(job)}  # Such as data that only the cluster has.

    def is_accepted(trial: Trial) -> bool:
        return all(problem.keys in known for problem in check(trial.job) if problem.severity == "error")

    def overrides(trial: Trial) -> list[str]:
        lines = tuple(keys.override(*item) for item in space.values(trial.layout, True).items())
        return list(pasteable(lines, job))

    best = islice(_distinct(usable(trials)), 4 * config.tune.top)
    return [(overrides(trial), trial) for trial in islice(filter(is_accepted, best), config.tune.top)], len(
        trials
    )


def _row(name: str, layout: Layout, planned: Plan | Trial) -> list[str]:
    assert planned.speed and planned.memory
    recompute = layout.recompute.granularity
    return [
        name,
        figure(planned.speed.tokens_per_s_per_gpu),
        figure(planned.memory.fullest.needed_gib),
        *(str(getattr(layout, size)) for size in (*SIZES, "micro_batch_size")),
        "yes" if layout.fsdp else "no",
        recompute or "none",
    ]


def _page(planned: Plan, best: list[tuple[list[str], Trial]], tried: int) -> Page:
    job, fixed = planned.job, sorted(KEYS[name][0] for name in chosen_by_user(planned.job))
    rows = [row for row in job_rows(job) if row[0] in ("model", "hardware", "recipe", "precision")]
    rows += [("batch", f"{job.global_batch_size} x {job.seq_length} tokens")]
    rows += [("held", ", ".join(fixed))] * bool(fixed)
    projected = best[0][1].speed and best[0][1].speed.projected_from
    remark = f"of {tried} tried. Speeds are " + (
        f"a projection from {projected}." if projected else "predicted."
    )
    layouts = [["", "tokens/s/GPU", "GiB", *map(str.upper, SIZES), "micro-batch", "FSDP", "recompute"]]
    layouts += [_row(str(place), trial.layout, trial) for place, (_, trial) in enumerate(best, 1)]
    layouts += [_row("now", layout_of(job), planned)] * planned.ok
    pasted = [Line(f"{place}  ", shlex.join(lines), wraps=False) for place, (lines, _) in enumerate(best, 1)]
    return Page(
        [*labelled(rows), *heading("Layouts", remark), *table(layouts), *heading("Overrides"), *pasted]
    )


def _refusal(planned: Plan, reason: str) -> ConfigError:
    errors = [problem_text(problem).plain for problem in planned.problems if problem.severity == "error"]
    return ConfigError("\n".join([*errors, f"action=tune: {reason}"]))


def main(config: Config) -> int:
    planned = plan(config)
    job = planned.job
    if job.config.grpo.enabled:
        raise ConfigError("action=tune predicts the speed of pretraining, and this is a GRPO job.")
    if planned.memory is None:
        raise _refusal(planned, "fix the errors above first.")
    if planned.speed is None:
        raise ConfigError(
            "action=tune needs a GPU whose rates are known, and a native precision. Add, say, hw=h100."
        )
    best, tried = best_layouts(config, job) if could_fit(job) else ([], 0)
    if not best:
        raise _refusal(planned, f"no valid layout fits {job.gpus} x {job.config.hw.description}.")
    _page(planned, best, tried).show()
    layouts = [
        {"overrides": lines, "tokens_per_s_per_gpu": trial.rate, "memory_gib": trial.memory.peak_gib}
        for lines, trial in best
    ]
    write_json(claim_folder(config).path / "tune.json", {"version": FORMAT_VERSION, "layouts": layouts})
    return DONE
