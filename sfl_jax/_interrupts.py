"""Ctrl-C on the command line. This file imports nothing slow."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Let Ctrl-C end the process at once: Python would wait for XLA, or print a traceback."""
    return _swapped(signal.default_int_handler, signal.SIG_DFL)


def with_clean_up() -> contextlib.AbstractContextManager[None]:
    """Inside `interruptible`, let Ctrl-C raise again, so that a half-written file is removed."""
    return _swapped(signal.SIG_DFL, signal.default_int_handler)


@contextlib.contextmanager
def _swapped(usual: Any, handler: Any) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
