"""Compiler settings for programs that the host drives, whose first call is mostly compilation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from .trees import compiled, precise

T = TypeVar("T")
P = ParamSpec("P")


def cpu_options(optimise: bool) -> dict[str, Any]:
    # Higher levels compile half as fast again, and these programs run no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": int(optimise)}
    if jax.__version_info__ < (0, 11):  # Its older emitters compile faster and run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _program(fn: Callable[P, T], optimise: bool) -> Callable[P, T]:
    # Both are made now and one is picked at each call, because importing must not start a backend.
    on_cpu = eqx.filter_jit(precise(fn), compiler_options=cpu_options(optimise))  # pyright: ignore
    elsewhere = compiled(fn)

    @functools.wraps(fn)
    def program(*args: P.args, **kwargs: P.kwargs) -> T:
        return (on_cpu if jax.default_backend() == "cpu" else elsewhere)(*args, **kwargs)

    return program


def hot_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile a function that the host calls many times. It cannot be nested in another."""
    return _program(fn, optimise=True)


def cold_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Likewise for one that does little work, so that compiling it quickly matters most."""
    return _program(fn, optimise=False)
