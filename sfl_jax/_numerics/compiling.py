"""Compilation. On a CPU it is most of a first call, so the settings favour a short one."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from .trees import is_staging, is_traced, precise

T = TypeVar("T")
P = ParamSpec("P")


def cpu_options(optimise: bool) -> dict[str, Any]:
    options: dict[str, Any] = {} if optimise else {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # Its older emitters compile faster and run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def compiled(fn: Callable[P, T], optimise: bool = True) -> Callable[P, T]:
    """`precise` and `eqx.filter_jit` together."""
    nested = eqx.filter_jit(precise(fn))
    on_cpu = eqx.filter_jit(precise(fn), compiler_options=cpu_options(optimise))  # pyright: ignore

    @functools.wraps(fn)
    def program(*args: P.args, **kwargs: P.kwargs) -> T:
        # Only an outermost program may have options of its own.
        is_outermost = not (is_traced((args, kwargs)) or is_staging())
        use = on_cpu if is_outermost and jax.default_backend() == "cpu" else nested
        return use(*args, **kwargs)

    return program


def cold_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Likewise for a function that does little work, so that compiling it quickly matters most."""
    return compiled(fn, optimise=False)
