"""The exit statuses that all commands share."""

import functools
import os
import sys
from collections.abc import Callable, Sequence

from train.errors import ConfigError, RunError

DONE, FAILED, REFUSED = 0, 1, 2

type Command = Callable[[Sequence[str]], int]


def exit_status(command: Command) -> Command:
    """Turn the errors that a user can cause into a message and a status."""

    @functools.wraps(command)
    def guarded(argv: Sequence[str]) -> int:
        try:
            status = command(argv)
            sys.stdout.flush()
            return status
        except (ConfigError, RunError) as error:
            print(error, file=sys.stderr)
            return REFUSED if isinstance(error, ConfigError) else FAILED
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
        except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED

    return guarded
