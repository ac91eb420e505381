"""Where the GPU's time goes in one step, from PyTorch's profiler."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from math import inf
from typing import Any, NamedTuple

STAND_IN = "stand-in for the other ranks"  # The profiler's label for their work.
_MARKER = "spin_kernel"  # That of `torch.cuda._sleep`.
_LISTED = 40


class Span(NamedTuple):
    """A kernel, a copy or a label on the GPU's timeline, in milliseconds."""

    start: float
    end: float
    stream: int
    name: str


@contextmanager
def labelled() -> Iterator[None]:
    """Around a stand-in's work. A CUDA graph replays no label, so there two empty kernels enclose it."""
    import torch

    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        torch.cuda._sleep(0)
        yield
        torch.cuda._sleep(0)
    else:
        with torch.profiler.record_function(STAND_IN):
            yield


def _by_stream(spans: Iterable[Span]) -> defaultdict[int, list[Span]]:
    on_stream = defaultdict(list)
    for span in sorted(spans):
        on_stream[span.stream].append(span)
    return on_stream


def _between_markers(work: Sequence[Span]) -> list[Span]:
    on_stream = _by_stream(span for span in work if _MARKER in span.name)
    pairs = (pair for markers in on_stream.values() for pair in batched(markers, 2))
    return [pair[0]._replace(end=pair[-1].end) for pair in pairs]


def record(step: Callable[[], Any]) -> tuple[list[Span], list[Span]]:
    """All that ran on the GPU, and the stretches of it that the stand-ins launched."""
    import torch

    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    results, work, stand_ins = profile.profiler.kineto_results, [], []
    zero = results.trace_start_ns()
    for event in results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            start, end = ((ns - zero) / 1e6 for ns in (event.start_ns(), event.end_ns()))
            span = Span(start, end, event.device_resource_id(), event.name())
            if span.name == STAND_IN:
                stand_ins.append(span)
            elif not event.is_user_annotation():
                work.append(span)
    return work, stand_ins


def _covered(spans: Iterable[Span]) -> float:
    """Kernels on several streams may run at once."""
    total, reached = 0.0, -inf
    for span in sorted(spans):
        total += max(span.end - max(span.start, reached), 0)
        reached = max(reached, span.end)
    return total


def _without(work: Sequence[Span], labels: Sequence[Span]) -> list[Span]:
    on_stream = _by_stream(labels)

    def is_labelled(span: Span) -> bool:
        middle, candidates = (span.start + span.end) / 2, on_stream[span.stream]
        later = bisect_right(candidates, middle, key=lambda label: label.start)
        return later > 0 and middle <= candidates[later - 1].end

    return [span for span in work if not is_labelled(span)]


def split_step(
    step_ms: float, stand_ins_on_host_ms: float, work: Sequence[Span], stand_ins: Sequence[Span]
) -> dict[str, Any]:
    """A step's time in three parts. The profiler slows the host, so `step_ms` must be of another step."""
    own = _without(work, [*stand_ins, *_between_markers(work)])
    busy = _covered(own)
    # The stand-ins hold up a step for as long as the slower of the two processors works for them.
    theirs = min(max(_covered(work) - busy, stand_ins_on_host_ms), max(step_ms - busy, 0))
    durations: dict[str, float] = defaultdict(float)
    for span in own:
        durations[span.name] += span.end - span.start
    launches = Counter(span.name for span in own)
    largest = sorted(durations, key=durations.__getitem__, reverse=True)[:_LISTED]
    return {
        "busy_ms": busy,
        "host_bound_ms": max(step_ms - busy - theirs, 0),
        "stand_ins_ms": theirs,
        "launches": len(own),
        "kernels": [{"name": name, "ms": durations[name], "launches": launches[name]} for name in largest],
    }
