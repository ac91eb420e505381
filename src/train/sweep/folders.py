"""Give each job of a sweep its folder: the one in which it ran before, or a new one."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from train.config import keys
from train.config.hydra_section import HydraSection
from train.config.inputs import Inputs
from train.config.interpolation import interpolate, literal
from train.config.schema import Config
from train.errors import ConfigError
from train.job import Job
from train.sweep.stored_job import StoredJob
from train.traits.actions import only_plans

_NUMBER = re.compile(r"\$\{hydra[.:]job\.(num|id)\}")
_OVERRIDES = re.compile(r"\$\{hydra[.:]job\.override_dirname\}")


class Folders:
    """The folders of a sweep's jobs.

    A job is known by its resolved settings, so a grid that has grown still finds its finished jobs.
    """

    def __init__(self, root: Path, hydra: HydraSection) -> None:
        subdir = str(hydra.raw("sweep.subdir"))
        self._root, self._subdir, self._hydra = root, subdir, hydra
        self._claimed: set[Path] = set()
        self._jobs: dict[Path, StoredJob] = {}
        numbers = (int(path.name) for path in root.iterdir() if re.fullmatch("[0-9]+", path.name))
        self._earlier = sorted(numbers) if _NUMBER.fullmatch(subdir) else []

    def claim(self, number: int, varied: Sequence[str], config: Config, job: Job | None) -> Path:
        """`job` is None for a plan, which is never worth finding again."""
        wanted = self.wanted(number, varied, config)
        known = [wanted, *(self._root / str(earlier) for earlier in self._earlier)]
        unclaimed = (path for path in known if path not in self._claimed)
        own = (path for path in unclaimed if job and self._stored(path).matches(job))
        if _NUMBER.fullmatch(self._subdir):
            others = (self._root / str(later) for later in count(number))
        else:
            others = (wanted.with_name(f"{wanted.name}_{n}") if n > 1 else wanted for n in count(1))
        path = next(own, None) or next(path for path in others if self._is_free(path))
        self._claimed.add(path)
        return path

    def _stored(self, path: Path) -> StoredJob:
        if path not in self._jobs:
            self._jobs[path] = StoredJob({}, {})
            with suppress(ConfigError):  # A damaged folder is neither reused nor overwritten.
                self._jobs[path] = StoredJob.read(path)
        return self._jobs[path]

    def _is_free(self, path: Path) -> bool:
        if path in self._claimed:
            return False
        is_empty = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        return is_empty or only_plans(self._stored(path).values.get("action"))

    def wanted(self, number: int, varied: Sequence[str], config: Config) -> Path:
        """Where `hydra.sweep.subdir` puts the job. Only the overrides that vary tell it from the others."""
        overrides = re.sub(r"[^\w.,=+-]+", "_", self._hydra.override_dirname(varied))[:200] or "job"
        subdir = _OVERRIDES.sub(overrides, _NUMBER.sub(str(number), self._subdir))
        if "${" in subdir:
            assert config.context.invocation is not None
            hydra = HydraSection(Inputs(config.context.invocation)).tree() if "hydra" in subdir else {}
            values = literal(keys.flatten(config)) | {"hydra": hydra, "subdir": subdir}
            subdir = str(interpolate(values, ["subdir"])["subdir"])
        return self._root / subdir
