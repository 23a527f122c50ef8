"""How every command treats errors and the user's files."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import typer

from .._interrupts import with_clean_up
from .._io.atomic import replacing, writable
from . import options
from .cache import kept_programs

_PLOT_FORMATS = (".png", ".pdf", ".svg")


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options, run in float64, and turn a failure into one line and exit code 1."""
    own = dict(inspect.signature(function).parameters)
    reading = options.READING if own.pop("reading", None) else ()
    parameters = {each.name: each for each in (*own.values(), *reading, options.NO_CACHE)}

    def wrapped(no_cache: bool, **arguments: Any) -> None:
        import jax

        from .._numerics.device import has_float64

        try:
            if reading:
                given = {each.name: arguments.pop(each.name) for each in reading}
                arguments["reading"] = options.table_options(given)
            cache = contextlib.nullcontext() if no_cache else kept_programs()
            with cache, jax.enable_x64(has_float64()):
                function(**arguments)
        except BrokenPipeError:  # As after `| head`. Typer ends quietly.
            raise
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            message = _with_flags(str(error) or "Out of memory.", parameters)
            typer.echo(f"Error: {message}", err=True)
            raise typer.Exit(1) from None

    wrapped.__name__, wrapped.__doc__ = function.__name__, function.__doc__
    wrapped.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    wrapped.__dict__["__signature__"] = inspect.Signature(list(parameters.values()))
    return wrapped


def _with_flags(message: str, known: Collection[str]) -> str:
    """The library's messages name keywords, such as `decimal=','`. Here they are options."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in known:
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


def check_plot(plot: Path | None, sources: list[Path], force: bool) -> None:
    check_outputs([plot], sources, force)
    if plot is not None and plot.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"`--plot` must end in one of {', '.join(_PLOT_FORMATS)}, got {plot}.")


def _is_same(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def write(text: str | bytes, out: Path | None) -> None:
    """To a file, or to standard output."""
    if out is None:
        typer.echo(text, nl=False)
    else:
        with with_clean_up(), replacing(out) as file:
            file.write(text.encode() if isinstance(text, str) else text)
