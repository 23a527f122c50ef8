"""How every command treats errors, Ctrl-C and the user's files."""

import contextlib
import functools
import inspect
import re
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import typer

from ..._numerics.widen import has_float64
from ..atomic import writable


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Run in float64, and turn a failure into one message and exit code 1."""

    @functools.wraps(function)
    def wrapped(**arguments: Any) -> None:
        try:
            with jax.enable_x64(has_float64()):
                function(**arguments)
        except BrokenPipeError:  # As after `| head`. Typer ends quietly.
            raise
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            message = _with_flags(str(error) or "Out of memory.", function)
            typer.echo(f"Error: {message}", err=True)
            raise typer.Exit(1) from None

    return wrapped


def _with_flags(message: str, function: Callable[..., None]) -> str:
    """The library's messages name keywords, such as `decimal=','`. Here they are options."""
    options = inspect.signature(function).parameters

    def flag(match: re.Match[str]) -> str:
        if match[1] not in options:
            return match[0]
        name = match[1].replace("_", "-")
        switches = {"": f"`--{name}`", "True": f"`--{name}`", "False": f"`--no-{name}`"}
        return switches.get(match[2], f"`--{name} {match[2]}`")

    return re.sub(r"`(\w+)=([^`]*)`", flag, message)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process at once: Python would wait for XLA. Write no file inside."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def check_outputs(outputs: list[Path | None], sources: list[Path], force: bool) -> None:
    """Refuse, before any long work, what could not be written or would destroy something."""
    taken = [source.expanduser() for source in sources]
    for output in filter(None, outputs):
        target = writable(output)
        if any(_is_same(target, other) for other in taken):
            raise ValueError(f"{output} is also read or written by this command. Choose another.")
        if target.exists() and not force:
            raise FileExistsError(f"{output} exists. Choose another name, or pass `--force`.")
        taken.append(target)


def _is_same(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))
