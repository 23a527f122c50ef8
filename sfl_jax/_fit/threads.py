"""The host's matrices are small, and idle BLAS threads would spin on the cores that XLA needs."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# Finding the loaded libraries takes as long as several steps.
_controller = functools.cache(ThreadpoolController)
_holder = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so only one thread at a time sets and lifts it."""
    with contextlib.ExitStack() as stack:
        if _holder.acquire(blocking=False):
            stack.callback(_holder.release)
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
        yield
