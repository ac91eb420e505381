"""The fields of Megatron's configs, from a generated table, so that planning never imports Megatron."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.config.kinds import Kind

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class Field:
    configs: tuple[str, ...]  # Which have it: transformer, mla (beyond the transformer's), ddp, optimizer.
    kind: Kind
    default: Any


def _field(configs: list[str], default: Any, **kind: list[Any]) -> Field:
    types, items, options = (tuple(kind.get(name, ())) for name in ("types", "items", "options"))
    return Field(tuple(configs), Kind(types, items, options), default)


FIELDS = {name: _field(**row) for name, row in json.loads(TABLE.read_text()).items()}


class Fields:
    """Megatron's fields as attributes. One that nobody set has Megatron's default."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"Megatron has no config field {name!r}")
        return self._look_up(name)


class FinalFields(Fields):
    """For values that no longer change. Checks and estimates read each many times, so it is kept."""

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = super().__getattr__(name)
        return value
