"""Choose the tuned recipe for a model, hardware and precision."""

from dataclasses import dataclass
from typing import Any

from train.config.sources import Sources
from train.errors import ConfigError


@dataclass(frozen=True)
class Request:
    model: str
    hw: str
    precision: str
    variant: str  # `auto` for the default one.
    gpus: int | None
    benchmark: bool


@dataclass(frozen=True)
class Recipe:
    name: str
    layers: list[tuple[str, dict[str, Any]]]  # Weakest first: where it is written, and its nested keys.


def select(request: Request, sources: Sources) -> Recipe | None:
    if request.variant != "auto":
        raise ConfigError(f"recipe={request.variant}: {request.model} on {request.hw} has no such variant.")
    return None
