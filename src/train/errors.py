"""The errors that a user sees as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """The config cannot be composed, or the job was refused before it started. The exit status is 2."""


class RunError(RuntimeError):
    """The run started and failed. The exit status is 1."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(name, list(known), n=1)
    return matches[0] if matches else None
