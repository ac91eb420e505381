"""The parallel sizes and the batch must fit together."""

from collections.abc import Iterator

from train.checks.problem import Problem, error
from train.job import Job


def batch_divides(job: Job) -> Iterator[Problem]:
    step = job.micro_batch_size * job.data_parallel_size
    if job.global_batch_size % step:
        message = (
            f"The global batch must be a multiple of {step}: the micro-batch times the data-parallel size."
        )
        fix = {"global_batch_size": -(-job.global_batch_size // step) * step}
        yield error(["global_batch_size", "micro_batch_size", "gpus"], message, fix)


RULES = (batch_divides,)
