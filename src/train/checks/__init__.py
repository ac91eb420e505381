"""Report every problem of a resolved job at once, and change nothing."""

from collections.abc import Iterable
from dataclasses import replace

from train.checks import kernels, layout, machine
from train.checks.problem import Problem, Rule
from train.config import keys
from train.job import Job

_RULES: tuple[Rule, ...] = (*layout.RULES, *kernels.RULES)


def check(job: Job) -> list[Problem]:
    """What is wrong with the job wherever it runs."""
    return _run(_RULES, job)


def check_machine(job: Job) -> list[Problem]:
    """What keeps it from starting here."""
    return _run(machine.RULES, job)


def _run(rules: Iterable[Rule], job: Job) -> list[Problem]:
    return [_with_origins(problem, job) for rule in rules for problem in rule(job)]


def _with_origins(problem: Problem, job: Job) -> Problem:
    settings = {keys.canonical(key): job.origin(key) for key in problem.keys}
    lines = [f"{k}={keys.spell(s.value)} ({s.source})" for k, s in settings.items() if keys.kind_of_key(k)]
    return replace(problem, message="\n".join([problem.message, *lines]))
