"""The order in which Megatron's pipeline schedules run micro-batches on one rank."""

import functools

from train.job import Job

# How many micro-batches each virtual stage holds, and the virtual stage whose backward pass comes next.
Moment = tuple[tuple[int, ...], int]


def group_size(job: Job) -> int:
    """The micro-batches that one virtual stage takes before the next one has its turn."""
    return max(job.megatron.microbatch_group_size_per_vp_stage or job.config.parallel.pp, 1)


def micro_batches_to_peak(job: Job) -> int:
    """With more micro-batches than this in a step, no more of them are in flight."""
    return 3 * group_size(job) if job.config.parallel.vpp else job.config.parallel.pp + 1


def fullest_moments(job: Job, rank: int, chunks: int) -> tuple[Moment, ...]:
    pp, micro_batches = job.config.parallel.pp, min(job.num_microbatches, micro_batches_to_peak(job))
    if chunks == 1:
        return (((min(pp - rank, micro_batches),), 0),)
    warmup = 2 * (pp - rank - 1) + (chunks - 1) * group_size(job)
    return _interleaved(warmup, chunks, group_size(job), micro_batches)


@functools.cache
def _interleaved(warmup: int, chunks: int, group: int, micro_batches: int) -> tuple[Moment, ...]:
    order = [
        chunk
        for start in range(0, micro_batches, group)
        for chunk in range(chunks)
        for _ in range(min(group, micro_batches - start))
    ]
    held = [order[:warmup].count(chunk) for chunk in range(chunks)]
    moments = []
    for index, mirrored in enumerate(order):
        if warmup + index < len(order):
            held[order[warmup + index]] += 1
        backward = chunks - 1 - mirrored
        moments.append((tuple(held), backward))
        held[backward] -= 1
    # Within a run of like steps the total moves one way, so only the ends of the run can be the peak.
    turns = [(order[min(warmup + index, len(order) - 1)], chunk) for index, chunk in enumerate(order)]
    turns = [(-1, -1), *turns, (-1, -1)]
    last_forward = len(order) - warmup - 1
    return tuple(
        dict.fromkeys(
            moment
            for index, moment in enumerate(moments)
            if index == last_forward or not turns[index] == turns[index + 1] == turns[index + 2]
        )
    )
