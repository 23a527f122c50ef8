"""The checker that jaxtyping's import hook puts on every function of the library."""

from typing import Self

import numpy as np
import typer
from beartype import BeartypeConf, FrozenDict, beartype

# NumPy's scalars count as Python's, and Typer hands a command the base class of its `Context`.
_WIDER = FrozenDict({int: int | np.integer, bool: bool | np.bool_, typer.Context: object})
_check = beartype(conf=BeartypeConf(is_pep484_tower=True, hint_overrides=_WIDER))


def checked(function):
    if function.__annotations__.get("return") is Self:  # Beartype needs the class for that.
        del function.__annotations__["return"]
    return _check(function)


def outside_functions(jaxtyped):
    """An inner function would be decorated anew on every call of the outer one, which is slow."""

    def decorator(*, typechecker):
        return lambda f: f if "<locals>" in f.__qualname__ else jaxtyped(typechecker=typechecker)(f)

    return decorator
