"""The job must be able to start on this machine."""

from collections.abc import Iterator

from train.checks.problem import Problem, error
from train.job import Job
from train.nodes import ranks_on_a_node


def hardware_is_here(job: Job) -> Iterator[Problem]:
    here, wanted = job.config.context.machine, job.config.hw
    needed = ranks_on_a_node(job)
    if here and job.on_gpu and (here.hardware.name != wanted.name or here.gpus < needed):
        has = f"{here.gpus} x {here.hardware.description}" if here.gpus else "no GPU"
        message = f"The job needs {needed} x {wanted.description}, and this machine has {has}."
        yield error(["hw.name", "gpus"], message, ["proxy=tiny"])


RULES = (hardware_is_here,)
