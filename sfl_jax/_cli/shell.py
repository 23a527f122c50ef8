"""How every command treats errors and the user's files."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import typer

from .._io.atomic import writable
from .._numerics.device import has_float64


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
