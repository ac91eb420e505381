"""Check a job, write it to its folder, and supervise its workers."""

from dataclasses import replace

from rich.console import Console

from train.checks import check_machine
from train.config.schema import Config
from train.errors import ConfigError
from train.launch import local, progress
from train.launch.result import Result, conclude
from train.plan_view import problem_text, render
from train.planning import Plan, plan
from train.run_folder import claim_folder, write_json

__all__ = ["Result", "run"]


def accepted(config: Config, console: Console) -> Plan:
    planned = plan(config)
    planned = replace(planned, problems=planned.problems + check_machine(planned.job))
    errors = [problem for problem in planned.problems if problem.severity == "error"]
    warnings = [problem for problem in planned.problems if problem not in errors]
    console.print(render(replace(planned, problems=warnings), detailed=False))
    if errors:
        raise ConfigError("\n".join(problem_text(problem).plain for problem in errors))
    return planned


def run(config: Config, *, quiet: bool = False) -> Result:
    """Train in fresh processes. Raises `ConfigError` if the job is refused; a failed run is a result."""
    console = Console(highlight=False, quiet=quiet)
    planned = accepted(config, console)
    folder = claim_folder(config)
    folder.logs.mkdir(exist_ok=True)
    folder.write_job(planned.job)
    write_json(folder.plan, planned.to_dict())
    with local.workers(planned.job, folder) as process:
        progress.follow(planned.job, folder, console, until=lambda: process.poll() is not None)
    result = conclude(planned.job, folder, process.returncode)
    progress.show_result(result, console)
    return result
