"""The `data` keys."""

from dataclasses import dataclass

from train.config.kinds import Natural


@dataclass(frozen=True)
class Data:
    mock: bool
    paths: list[str | float]
    split: str
    tokenizer: str | None
    cache_dir: str | None
    workers: Natural | None
