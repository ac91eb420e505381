"""The same instrument for both sides: it times a training step function, reports, and ends the process."""

import functools
import json
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

# Two steps run eagerly and the third captures the CUDA graphs, if there are any.
UNTIMED = 3
TIMED = int(os.environ.get("BENCHMARK_STEPS", 6))
MARK = "@benchmark "


def tell(**facts: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(facts)}\n".encode())


def wait_for_turn() -> float:
    """Call it when the imports are done, which may be while another run is timed. Returns the time."""
    tell(imported_at=time.time())
    if os.environ.get("BENCHMARK_WAIT") and not sys.stdin.readline():
        sys.exit("The runner has gone.")
    return time.time()


def _profile(step: Callable[[], Any]) -> dict[str, list[float]]:
    """Milliseconds and launches of each kernel in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            nanoseconds[event.name()] += event.duration_ns()
            launches[event.name()] += 1
    return {name: [total / 1e6, launches[name]] for name, total in nanoseconds.most_common()}


def timed(step: Callable[..., Any], model_of: Callable[..., Any], started_at: float) -> Callable[..., Any]:
    """A step lasts from one's end to the next's, so it includes the data loader and the logging."""
    ends: list[float] = []

    def timed_step(*args: Any, **kwargs: Any) -> Any:
        outcome = step(*args, **kwargs)
        torch.cuda.synchronize()
        ends.append(time.time())
        return outcome

    @functools.wraps(step)
    def step_until_done(*args: Any, **kwargs: Any) -> Any:
        if len(ends) == UNTIMED + TIMED:
            tell(kernels=_profile(lambda: step(*args, **kwargs)))
            os._exit(0)
        outcome = timed_step(*args, **kwargs)
        if len(ends) == UNTIMED + TIMED:
            durations = [round((end - start) * 1e3, 1) for start, end in pairwise(ends)]
            tell(
                gpu=torch.cuda.get_device_name(),
                parameters=sum(p.numel() for chunk in model_of(*args) for p in chunk.parameters()),
                step_ms=statistics.median(durations[-TIMED:]),
                steps_ms=durations,  # from the second step on
                peak_gib=torch.cuda.max_memory_allocated() / 2**30,
                first_step_s=ends[0] - started_at,
            )
            if not os.environ.get("BENCHMARK_PROFILE"):
                os._exit(0)
        return outcome

    return step_until_done
