"""One pass over a suite: where it runs, its jobs, and their verdicts."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rich.console import Console

from train.config import file_formats, keys
from train.config.compose import compose
from train.config.schema import Config
from train.errors import ConfigError
from train.golden import values
from train.golden.judge import Finding, judge, passes
from train.planning.resolver import resolve
from train.report.runs import read_run
from train.storage.run_folder import claim_folder, write_json
from train.suite.definition import Entry, Suite
from train.sweep import trials
from train.sweep.stored_job import StoredJob
from train.sweep.trials import Trial
from train.traits.actions import ACTIONS

SUITE_FILE = "suite.json"
GOOD = ("passed", "recorded")


@dataclass(frozen=True)
class SuiteRequest:
    """The runs of a suite that the user asked for, with their overrides."""

    suite: Suite
    entries: list[Entry]
    overrides: list[str]  # The user's, for every run.
    config_dir: Path | None
    goldens: Path

    def compose(self, entry: Entry, *weakest: str) -> Config:
        name = keys.override("name", entry.name)
        config = compose(*weakest, *entry.overrides, *self.overrides, name, config_dir=self.config_dir)
        if not (ACTIONS[config.action].leaves_result or ACTIONS[config.action].judges_itself):
            raise ConfigError(
                f"action={config.action} trains nothing that a golden could judge. See --dry-run."
            )
        return config

    def lacks_hardware(self) -> bool:
        if self.suite.needs is None:
            return False
        wanted = compose(keys.override("hw", self.suite.needs), "recipe=none", config_dir=self.config_dir)
        assert wanted.context.machine is not None
        return wanted.context.machine.hardware.capability != wanted.hw.capability

    def hardware(self) -> list[str]:
        """Where it is here, the runs take this machine as it is."""
        return [keys.override("hw", self.suite.needs)] if self.lacks_hardware() else []


@dataclass(frozen=True)
class JudgedRun:
    """A run of a suite, with the findings of its comparison with the golden."""

    trial: Trial
    status: str
    findings: list[Finding]


def choose_folder(request: SuiteRequest, stated: Path | None, fresh: bool) -> Path:
    """The latest pass with these overrides goes on until it has passed. After that, a new one begins."""
    parent = Path("outputs", "suites", request.suite.name).absolute()
    if stated is None and not fresh:
        for path in sorted(parent.glob(f"*/{SUITE_FILE}"), reverse=True):
            record = file_formats.SUITE.read(path)
            if record.get("overrides") != request.overrides:
                continue
            if any(record["runs"].get(entry.name, {}).get("status") not in GOOD for entry in request.entries):
                return path.parent
            break
    config = compose()
    wanted = stated.absolute() if stated else parent / time.strftime("%Y-%m-%d_%H-%M-%S")
    context = replace(config.context, run_dir=wanted, run_dir_chosen=stated is not None)
    return claim_folder(replace(config, context=context)).path


def checked(request: SuiteRequest, folder: Path) -> list[Trial]:
    found, hardware = [Trial(entry.name) for entry in request.entries], request.hardware()
    for entry, trial in zip(request.entries, found, strict=True):
        with trials.survived(trial):
            config = request.compose(entry, *hardware)
            trial.job, stored = resolve(config), StoredJob.read(folder / entry.name)
            if hardware and (config.launcher.kind == "local" or not trial.job.on_gpu):
                raise ConfigError(
                    f"{request.suite.name} needs a GPU like {request.suite.needs}. Start it on one."
                )
            if stored.values and not stored.matches(trial.job):
                raise ConfigError(
                    f"{folder} holds a run of this name with other settings. --fresh starts anew."
                )
            trials.check(trial, config, folder / entry.name)
    return found


def verdict(request: SuiteRequest, entry: Entry, trial: Trial, record: bool) -> JudgedRun:
    """A run that finished earlier is judged again: its golden or its thresholds may have changed."""
    if trial.status != "done" or trial.folder is None:
        return JudgedRun(trial, trial.status, [])
    if trial.job and trial.job.action.judges_itself:
        return JudgedRun(trial, "passed", [])
    path, findings = request.goldens / f"{entry.name}.json", list[Finding]()
    try:
        run = read_run(trial.folder)
        findings = judge(run, values.read(path) if path.exists() and not record else None, entry.thresholds)
        if record and passes(findings):
            values.write(values.from_run(run, entry.thresholds), path)
        elif not record and not path.exists():
            findings.append(Finding("golden", "failed", f"there is no {path}; --record makes it"))
    except ConfigError as error:
        findings.append(Finding("golden", "failed", str(error)))
    return JudgedRun(
        trial, "failed" if not passes(findings) else "recorded" if record else "passed", findings
    )


def _save(request: SuiteRequest, folder: Path, verdicts: Sequence[JudgedRun]) -> None:
    runs = file_formats.SUITE.read(folder / SUITE_FILE).get("runs", {})
    for each in verdicts:
        findings = [asdict(finding) for finding in each.findings]
        runs[each.trial.name] = {"status": each.status, "error": each.trial.error, "findings": findings}
    write_json(
        folder / SUITE_FILE,
        {"version": file_formats.SUITE.version, "overrides": request.overrides, "runs": runs},
    )


def run_suite(request: SuiteRequest, folder: Path, record: bool, console: Console) -> list[JudgedRun]:
    with console.status(f"Checking {len(request.entries)} runs"):
        jobs = checked(request, folder)
    trials.announce(jobs, console)
    _save(request, folder, [JudgedRun(trial, trial.status, []) for trial in jobs])
    wait = all(trial.config.sweep.wait for trial in jobs if trial.config)
    with suppress(KeyboardInterrupt):  # What has finished still gets its verdict.
        trials.execute(jobs, console, wait, lambda: None)
    verdicts = [verdict(request, *pair, record) for pair in zip(request.entries, jobs, strict=True)]
    _save(request, folder, verdicts)
    return verdicts
