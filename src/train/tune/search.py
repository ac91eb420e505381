"""A best-first search over layouts. Each one is resolved, checked and estimated as a real job would be."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from train.checks import conflicts
from train.estimate.memory import Memory, estimate_memory
from train.estimate.speed import Speed, estimate_speed
from train.job import Job
from train.tune.space import Layout, Space

# A layout that is chosen for the user leaves room for the estimate's error.
SAFE_SHARE = 0.97
# How much speed is worth giving up to save memory, while a layout is too large.
_WORTH_OF_MEMORY = 2


@dataclass(frozen=True)
class Trial:
    layout: Layout
    job: Job
    valid: bool
    memory: Memory
    speed: Speed | None

    @property
    def fits(self) -> bool:
        return self.memory.fits(SAFE_SHARE)

    @property
    def rate(self) -> float:
        """Where speed is unknown, all layouts tie, and the first one found wins."""
        return self.speed.tokens_per_s_per_gpu if self.speed else 1.0

    @property
    def promise(self) -> float:
        needed = self.memory.fullest.needed_gib
        room = SAFE_SHARE * (self.memory.capacity_gib or needed) / needed
        return self.rate * min(room, 1) ** _WORTH_OF_MEMORY * (1 if self.valid else 0.8)


@dataclass(frozen=True)
class Search:
    space: Space
    resolved: Callable[[Layout], Job]
    tolerated: frozenset[str] = frozenset()  # The messages of conflicts that no layout is to blame for.

    def trial(self, layout: Layout) -> Trial:
        job = self.resolved(layout)
        valid = all(problem.message in self.tolerated for problem in conflicts(job))
        return Trial(layout, job, valid, estimate_memory(job), estimate_speed(job))

    def rounds(
        self, starts: Iterable[Layout | None], limit: int, only_smaller: bool
    ) -> Iterator[list[Trial]]:
        """The starts, then again and again the neighbours of the most promising layout so far."""
        waiting: list[Trial] = []
        seen: set[Layout] = set()
        layouts = starts
        while len(seen) < limit:
            new = [each for each in dict.fromkeys(layouts) if each and each not in seen][: limit - len(seen)]
            seen.update(new)
            trials = list(map(self.trial, new))
            yield trials
            if not (waiting := waiting + trials):
                return
            best = max(range(len(waiting)), key=lambda index: waiting[index].promise)
            layouts = self.space.neighbours(waiting.pop(best).layout, only_smaller)

    def nearest_that_fit(self, start: Layout | None, limit: int) -> list[Trial]:
        """The fastest first. It stops at the first round that finds any."""
        return next(filter(None, map(usable, self.rounds([start], limit, only_smaller=True))), [])


def usable(trials: Iterable[Trial]) -> list[Trial]:
    return sorted((trial for trial in trials if trial.valid and trial.fits), key=lambda trial: -trial.rate)
