"""Compilation. On a CPU it is most of a first call, so the settings favour a short one."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state, subjaxprs

from .device import platform
from .names import restored, with_names, without_names
from .trees import precise

T = TypeVar("T")
P = ParamSpec("P")

# Each operation that is kept compiled takes memory and memory mappings. Linux allows a process
# 65,530 mappings, and XLA aborts when it runs out.
MOST_OPERATIONS = 60_000


def cpu_options(optimise: bool) -> dict[str, Any]:
    options: dict[str, Any] = {} if optimise else {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # Its older emitters compile faster and run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


class _Programs:
    """The most recently used programs. JAX frees a program when its function is dropped."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Any, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, build: Callable[[], tuple[Any, int]]) -> Any:
        """`build` gives a new program and its number of operations."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        entry = build()
        with self._lock:
            self._entries[key] = entry
            while sum(size for _, size in self._entries.values()) > max(MOST_OPERATIONS, entry[1]):
                self._entries.popitem(last=False)
        return entry[0]


_programs = _Programs()


def _is_transforming() -> bool:
    """Arguments cannot tell: a user's function may close over what is being differentiated."""
    present = get_opaque_trace_state()
    with eval_context():
        return present != get_opaque_trace_state()


def _operations(jaxpr: Any) -> int:
    return len(jaxpr.eqns) + sum(map(_operations, subjaxprs(jaxpr)))


def compiled(fn: Callable[P, T], optimise: bool = True) -> Callable[P, T]:
    """`precise` and `eqx.filter_jit` together, in bounded memory however many shapes it meets."""
    at_full_precision: Callable[..., T] = precise(fn)

    @functools.wraps(fn)
    def program(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays, others = _split(leaves)
        pairs = zip(leaves, arrays, strict=True)
        kinds = tuple(type(leaf) if x is None else (x.shape, x.dtype) for leaf, x in pairs)
        # Only an outermost program may have options of its own.
        has_options = platform() == "cpu" and not _is_transforming()
        plain, names = without_names(structure)

        def call(arrays: list[Any]) -> Any:
            args, kwargs = plain.unflatten(_filled(arrays, others))
            leaves, shape = jax.tree.flatten(at_full_precision(*args, **kwargs))
            result, rest = _split(leaves)
            return result, _Static(shape, rest)

        def build() -> tuple[Any, int]:
            call.__name__ = fn.__name__
            jitted = jax.jit(call, compiler_options=cpu_options(optimise) if has_options else None)
            try:
                return jitted, _operations(jitted.trace(arrays).jaxpr.jaxpr)
            except Exception as error:  # Its message may quote a stand-in.
                error.args = tuple(restored(x, names) if type(x) is str else x for x in error.args)
                raise

        key = fn, plain, others, kinds, has_options
        result, static = _programs.get(key, build)(arrays)
        shape = with_names(static.structure, names) if names else static.structure
        return shape.unflatten(_filled(result, static.others))

    return program


def _split(leaves: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """The arrays and the other leaves, each with `None` in place of the other kind."""
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    return arrays, tuple(
        leaf if x is None else None for leaf, x in zip(leaves, arrays, strict=True)
    )


def _filled(arrays: list[Any], others: tuple[Any, ...]) -> list[Any]:
    return [other if x is None else x for x, other in zip(arrays, others, strict=True)]


@jax.tree_util.register_static
class _Static:
    """All of a result but its arrays."""

    def __init__(self, structure: Any, others: tuple[Any, ...]):
        self.structure, self.others = structure, others


def cold_program(fn: Callable[P, T]) -> Callable[P, T]:
    """Likewise for a function that does little work, so that compiling it quickly matters most."""
    return compiled(fn, optimise=False)
