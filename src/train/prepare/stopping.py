"""Let work that writes files tidy up when it is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from train.errors import RunError


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """SIGTERM unwinds the stack as Ctrl-C does, and either ends as a `RunError`."""
    handles = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if handles else None
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("Stopped. Nothing was written.") from None
    finally:
        if handles:
            signal.signal(signal.SIGTERM, before)
