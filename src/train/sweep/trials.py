"""Check a list of jobs, then run them, going on past those that fail. Sweeps and suites share this."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from rich.console import Console
from rich.text import Text

from train import actions, launch
from train.config import file_formats
from train.config.schema import Config
from train.errors import DONE, REFUSED, ConfigError, RunError
from train.job import Job
from train.planning import plan
from train.planning.views.text import problem_text
from train.report.runs import StoredRun, predicted, read_run
from train.report.table import print_errors, printable
from train.storage.run_folder import RunFolder, claim_folder, write_json
from train.sweep.hydra_job import as_hydra_job, in_folder
from train.traits.actions import ACTIONS

WAITING = "not run"
_GOOD = ("done", "planned", "submitted", "written")


@dataclass
class Trial:
    """One job of a sweep or a suite, with its outcome so far."""

    name: str
    config: Config | None = None
    job: Job | None = None
    folder: Path | None = None
    status: str = WAITING
    error: str | None = None
    earlier: bool = False  # It was done before this command started.
    labels: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    callbacks: Callbacks | None = None  # Hydra's, of the whole sweep.

    @property
    def ok(self) -> bool:
        return self.status in _GOOD

    def as_run(self) -> StoredRun:
        return StoredRun(self.name, self.folder, self.status, self.error, self.labels, figures=self.figures)


@contextmanager
def survived(trial: Trial) -> Iterator[None]:
    """Whatever goes wrong inside ends this job alone."""
    try:
        yield
    except ConfigError as error:
        trial.status, trial.error = "refused", str(error)
    except RunError as error:
        trial.status, trial.error = "failed", str(error)
    except OSError as error:
        trial.status, trial.error = "failed", f"{error.filename or trial.folder}: {error.strerror or error}."
    except Exception:
        trial.status, trial.error = "failed", traceback.format_exc().strip()


def check(trial: Trial, config: Config, folder: Path) -> None:
    """Find out, without starting anything, whether the job is done, queued, refused or ready."""
    trial.config = config = in_folder(config, folder)
    trial.folder = folder
    if ACTIONS[config.action].only_plans:
        as_hydra_job(config, partial(_plan, trial), lambda done: done.ok, trial.callbacks)
    elif file_formats.RESULT.read(RunFolder(folder).result).get("status") == "done":
        trial.earlier = True
        _read_outcome(trial)
    elif launch.is_queued(folder):
        trial.status = "submitted"
    elif ACTIONS[config.action].leaves_result:
        trial.labels = launch.accepted(config, Console(quiet=True)).job.labels


def _plan(trial: Trial, config: Config) -> Trial:
    planned = plan(config)
    actions.save_plan(planned, config)
    errors = [problem_text(problem).plain for problem in planned.problems if problem.severity == "error"]
    trial.status, trial.error = "refused" if errors else "planned", "\n".join(errors) or None
    trial.job, trial.labels, trial.figures = planned.job, planned.job.labels, predicted(planned.to_dict())
    return trial


def _read_outcome(trial: Trial) -> None:
    assert trial.folder is not None
    run = read_run(trial.folder)
    trial.status, trial.error, trial.labels, trial.figures = run.status, run.error, run.labels, run.figures


def _perform(trial: Trial, config: Config) -> Trial:
    assert trial.job is not None
    if ACTIONS[config.action].leaves_result:
        launch.run(config)
    else:  # It keeps no result of its own, and a later sweep must see that it is done.
        status, folder = actions.perform(config), claim_folder(config)
        if not folder.config.exists():
            folder.write_job(trial.job)
        if not folder.metrics.exists() and not ACTIONS[config.action].judges_itself:
            word = {DONE: "done", REFUSED: "refused"}.get(status, "failed")
            write_json(
                folder.result,
                {"version": file_formats.RESULT.version, "status": word, "labels": trial.job.labels},
            )
    _read_outcome(trial)
    return trial


def execute(trials: Sequence[Trial], console: Console, wait: bool, changed: Callable[[], None]) -> None:
    """Run those that are ready. Raises `KeyboardInterrupt` once a job has been told to stop."""
    ready = [trial for trial in trials if trial.status == WAITING]
    for index, trial in enumerate(ready, 1):
        console.print(Text(printable(f"\n[{index}/{len(ready)}] {trial.name}"), "bold"), soft_wrap=True)
        assert trial.config is not None
        with survived(trial):
            as_hydra_job(trial.config, partial(_perform, trial), lambda done: done.ok, trial.callbacks)
        changed()
        if trial.status == "stopped":
            raise KeyboardInterrupt
    queued = [trial for trial in trials if trial.status == "submitted" and wait]
    if queued:
        console.print(f"\nWaiting for Slurm's jobs ({len(queued)}). Ctrl-C leaves them running.")
    for trial in queued:
        assert trial.folder is not None
        with survived(trial):
            launch.wait(trial.folder)
            _read_outcome(trial)
        console.print(Text(printable(f"{trial.status}: {trial.name}")), soft_wrap=True)
        changed()


def announce(trials: Sequence[Trial], console: Console) -> None:
    words = ["to run" if t.status == WAITING else "done earlier" if t.earlier else t.status for t in trials]
    counts = ", ".join(f"{words.count(word)} {word}" for word in dict.fromkeys(words))
    jobs = "1 job" if len(trials) == 1 else f"{len(trials)} jobs"
    console.print(f"Checked {jobs}: {counts}.")
    if "to run" in words:  # Otherwise the table follows at once, with the same errors.
        print_errors(console, ((trial.name, trial.error) for trial in trials))
