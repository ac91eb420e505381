"""Whether the job in a folder is the one that is asked for, also where an earlier release ran it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.config import file_formats, keys
from train.config.comparison import Values, essential
from train.config.origins import Setting, Tier
from train.config.secrets import shareable
from train.errors import ConfigError
from train.job import Job
from train.report.runs import read_settings
from train.storage.run_folder import RunFolder

_CONTEXT, _PATTERN = "model.max_position_embeddings", "model.hybrid_layer_pattern"
# What we pick for these, where nobody states them, may improve from one release to the next.
_TUNING = ("kernels.", "parallel.", "micro_batch_size", "graphs.", "megatron.", "env.")
# In a plan, these origins stand for a value that was stated, and then completed.
_COMPLETED = ("derived: kernels.fp8_head", "derived: the list as text")
_CUT_BY_US = "derived: cut into "


@dataclass(frozen=True)
class StoredJob:
    """The settings in a run's folder, and who set each. Both are empty if it holds no run."""

    values: dict[str, Any]
    origins: dict[str, str]

    @staticmethod
    def read(folder: Path) -> "StoredJob":
        values, origins = read_settings(folder), {}
        with suppress(ConfigError):  # Without its plan, all of a run's settings count as stated.
            origins = file_formats.PLAN.read(RunFolder(folder).plan).get("origins", {})
        return StoredJob(values, origins)

    def matches(self, job: Job) -> bool:
        """A key that only one release has is left out, and so is tuning that neither job states."""
        settings = job.config.context.origins
        old = _comparable(self.values, self.origins)
        new = _comparable(job.values, {key: each.source for key, each in settings.items()})
        if (context := settings.get(_CONTEXT)) and context.tier <= Tier.SELECTION:
            new.pop(_CONTEXT)  # Only an export reads it, and the first release derived it otherwise.
        passed_on = {key for key in old | new if key.startswith(keys.OPEN_SECTIONS)}
        differing = (key for key in old.keys() & new.keys() | passed_on if old.get(key) != new.get(key))
        return bool(old) and all(self._was_left_to_us(key, settings.get(key)) for key in differing)

    def _was_left_to_us(self, key: str, now: Setting | None) -> bool:
        defaults = {each.source for each in now.history() if each.tier == Tier.DEFAULT} if now else set()
        sources = [now.source] if now else []
        if key in self.values:
            sources.append(self.origins.get(key, "unknown"))
        return key.startswith(_TUNING) and all(each in defaults or _is_derived(each) for each in sources)


def _is_derived(source: str) -> bool:
    return source.startswith("derived: ") and source not in _COMPLETED


def _comparable(values: Values, origins: Mapping[str, str]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(shareable(essential(values)), default=str))
    if plain.get(_PATTERN) and origins.get(_PATTERN, "").startswith(_CUT_BY_US):
        plain[_PATTERN] = plain[_PATTERN].replace("|", "")
    return plain
