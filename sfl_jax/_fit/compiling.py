"""Compiler settings for the programs of `fit`, whose first call is mostly compilation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from .._numerics.trees import precise

T = TypeVar("T")
P = ParamSpec("P")


def cpu_options(optimise: bool) -> dict[str, Any]:
    options: dict[str, Any] = {} if optimise else {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # Its older emitters compile faster and run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _program(fn: Callable[P, T], optimise: bool) -> Callable[P, T]:
    @functools.cache  # On first use, because importing must not start a backend.
    def jitted() -> Any:
        options = cpu_options(optimise) if jax.default_backend() == "cpu" else None
        return eqx.filter_jit(precise(fn), compiler_options=options)  # pyright: ignore

    return functools.wraps(fn)(lambda *args, **kwargs: jitted()(*args, **kwargs))  # pyright: ignore


def hot_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile a function that the host calls many times. It cannot be nested in another."""
    return _program(fn, optimise=True)


def cold_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Likewise for one that does little work, so that compiling it quickly matters most."""
    return _program(fn, optimise=False)
