"""`action=tune`: search the layouts of a job, and print the best as overrides."""

from collections.abc import Iterable, Iterator
from itertools import islice

from train.checks import check
from train.config import file_formats
from train.config.keys import for_shell
from train.config.schema import Config
from train.errors import DONE, ConfigError
from train.estimate.memory import could_fit
from train.job import Job
from train.planning import Plan, plan
from train.planning.resolver import resolve
from train.planning.search.search import Candidate, Search
from train.planning.search.space import KEYS, SIZES, Layout, Space, chosen_by_user, layout_of
from train.planning.search.variation import as_overrides, varied
from train.planning.views.facts import figure, job_rows
from train.planning.views.page import Line, Page, heading, labelled, table
from train.planning.views.text import problem_text
from train.storage.run_folder import claim_folder, write_json

Found = tuple[tuple[str, ...], Candidate]  # A layout's overrides, and its figures.


def family(layout: Layout) -> tuple[int, ...]:
    """How the GPUs share the model. The other choices only trade time for memory."""
    return layout.tp, layout.pp, layout.cp, layout.ep, layout.fsdp


def _best_of_each_family(trials: Iterable[Candidate]) -> Iterator[Candidate]:
    seen = set()
    for trial in sorted(trials, key=lambda trial: -trial.rate):
        if family(trial.layout) not in seen and trial.fits and trial.valid:
            seen.add(family(trial.layout))
            yield trial


def best_layouts(config: Config, job: Job) -> tuple[list[Found], int]:
    """The fastest that are valid and fit, each with its overrides, and how many layouts were tried."""
    space = Space(job, chosen_by_user(job))
    search = Search(
        space,
        lambda layout: resolve(varied(config, space.values(layout, True), "action=tune")),
        share=1 - config.tune.headroom,
    )
    start = space.start(space.origin)
    trials = search.explore(start, config.tune.trials) if start else []
    known = {problem.keys for problem in check(job)}  # Such as data that only the cluster has.

    def is_accepted(trial: Candidate) -> bool:
        return all(problem.keys in known for problem in check(trial.job) if problem.severity == "error")

    best = filter(is_accepted, islice(_best_of_each_family(trials), 4 * config.tune.top))
    top = islice(best, config.tune.top)
    return [(as_overrides(space.values(trial.layout, True), job), trial) for trial in top], len(trials)


def _row(name: str, layout: Layout, planned: Plan | Candidate) -> list[str]:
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


def _page(planned: Plan, best: list[Found], tried: int) -> Page:
    job, fixed = planned.job, sorted(KEYS[name][0] for name in chosen_by_user(planned.job))
    rows = [row for row in job_rows(job) if row[0] in ("model", "hardware", "recipe", "precision")]
    rows += [("batch", f"{job.global_batch_size} x {job.seq_length} tokens")]
    if fixed:
        rows.append(("held", ", ".join(fixed)))
    projected = best[0][1].speed and best[0][1].speed.projected_from
    remark = f"of {tried} tried. Speeds are " + (
        f"a projection from {projected}." if projected else "predicted."
    )
    layouts = [["", "tokens/s/GPU", "GiB", *map(str.upper, SIZES), "micro-batch", "FSDP", "recompute"]]
    layouts += [_row(str(rank), trial.layout, trial) for rank, (_, trial) in enumerate(best, 1)]
    if planned.ok:
        layouts.append(_row("now", layout_of(job), planned))
    pasted = [Line(f"{rank}  ", for_shell(lines), wraps=False) for rank, (lines, _) in enumerate(best, 1)]
    return Page(
        [*labelled(rows), *heading("Layouts", remark), *table(layouts), *heading("Overrides"), *pasted]
    )


def _refusal(planned: Plan, reason: str) -> ConfigError:
    errors = [problem_text(problem).plain for problem in planned.problems if problem.severity == "error"]
    return ConfigError("\n".join([*errors, f"action=tune: {reason}"]))


def main(config: Config) -> int:
    planned = plan(config)
    job = planned.job
    if not job.task.has_speed_estimate:
        raise ConfigError(
            f"action=tune predicts the speed of pretraining, and this is a {job.task.title} job."
        )
    if planned.memory is None:
        raise _refusal(planned, "fix the errors above first.")
    if planned.speed is None:
        raise ConfigError(
            "action=tune needs a GPU whose rates are known, and a native precision. Add, say, hw=h100."
        )
    best, tried = best_layouts(config, job) if could_fit(job) else ([], 0)
    if not best:
        gpus = f"{job.gpus} x {job.config.hw.description}"
        raise _refusal(planned, f"no valid layout fits {gpus}, with tune.headroom={config.tune.headroom:g}.")
    _page(planned, best, tried).show()
    layouts = [
        {"overrides": lines, "tokens_per_s_per_gpu": trial.rate, "memory_gib": trial.memory.peak_gib}
        for lines, trial in best
    ]
    write_json(
        claim_folder(config).path / "tune.json", {"version": file_formats.TUNE.version, "layouts": layouts}
    )
    return DONE
