"""The files of a run, and how they are written and read."""

import json
import math
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from train.config import keys
from train.config.schema import Config
from train.errors import ConfigError
from train.job import Job

FORMAT_VERSION = 1  # Of config.yaml, plan.json, metrics.jsonl and result.json.


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def notices(self) -> Path:
        """What the workers want the user to read. The console shows each line."""
        return self.logs / "run.log"

    def write_job(self, job: Job) -> None:
        tree = keys.nest(job.values)
        tree |= {section: tree.pop(section) for section in keys.OPEN_SECTIONS}
        write_text(self.config, yaml.safe_dump({"version": FORMAT_VERSION} | tree, sort_keys=False))

    def read_job(self) -> Job:
        tree = yaml.safe_load(self.config.read_text(encoding="utf-8"))
        if tree.get("version", 0) > FORMAT_VERSION:
            raise ConfigError(f"{self.config} has format version {tree['version']}. Upgrade Hydratron.")
        return Job(keys.build(Config, tree))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Leaves out a last line that a killed run did not finish."""
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]


def claim_folder(config: Config) -> RunFolder:
    """The folder that the user chose, or else a new one, also when two runs start in the same second."""
    wanted = config.context.run_dir
    assert wanted is not None
    try:
        for attempt in count(1):
            path = wanted if attempt == 1 else wanted.with_name(f"{wanted.name}_{attempt}")
            try:
                path.mkdir(parents=True, exist_ok=config.context.run_dir_chosen)
                break
            except FileExistsError:
                if config.context.run_dir_chosen or not path.is_dir():
                    raise
    except OSError as error:
        raise ConfigError(
            f"The run's folder {wanted} cannot be made: {error.strerror}. Set hydra.run.dir."
        ) from None
    return RunFolder(path)


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def strict_json(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become the text `inf` and `nan`."""
    if isinstance(value, dict):
        return {name: strict_json(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(strict_json(content), indent=2) + "\n")
