"""Compilation. On a CPU it is most of a first call, so the settings favour a short one."""

import contextlib
import contextvars
import functools
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state, jaxprs_in_params, subjaxprs

from .device import cores, default_device, platform
from .names import restored, with_names, without_names
from .trees import precise

T = TypeVar("T")
P = ParamSpec("P")

# Each operation that is kept compiled takes memory and memory mappings. Linux allows a process
# 65,530 mappings, and XLA aborts when it runs out.
MOST_OPERATIONS = 60_000
# Optimising one operation takes about as long as it saves while this many numbers are computed.
_WORK_PER_OPERATION = 2e6
_OVERHEAD = 32  # Starting an operation costs as much as computing this many numbers.
_USUAL_TRIPS = 12  # Of a loop whose length depends on the data.

_work_done: contextvars.ContextVar[Counter | None] = contextvars.ContextVar("work", default=None)


def cpu_options(optimise: bool) -> dict[str, Any]:
    # Level 1 runs as fast as the default. Level 0 compiles in a quarter of the time, and runs in
    # two or three times the time.
    options: dict[str, Any] = {"xla_backend_optimization_level": int(optimise)}
    if not optimise:
        options["xla_cpu_parallel_codegen_split_count"] = 1
    if jax.__version_info__ < (0, 11):  # Its older emitters compile faster and run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


@contextlib.contextmanager
def tiered() -> Iterator[None]:
    """Inside, a program is optimised only once it has done enough work to repay that.

    The two tiers round differently. So the work is counted and not timed, and each block counts
    from zero: its result then depends on neither the machine's load nor what ran before.
    """
    is_asked_to_optimise = jax.config.values["jax_optimization_level"] in ("O1", "O2", "O3")
    token = _work_done.set(None if is_asked_to_optimise else Counter())
    try:
        yield
    finally:
        _work_done.reset(token)


class _Program(NamedTuple):
    """Attributes:
    tiers: The plain and the optimised function. Each compiles on its first call.
    work: Roughly how many numbers one call computes.
    """

    tiers: tuple[Any, Any]
    operations: int
    work: int

    def chosen(self, optimise: bool, calls: int = 1) -> Any:
        if (done := _work_done.get()) is not None:
            done[self.tiers] += calls * self.work
            optimise = done[self.tiers] > _WORK_PER_OPERATION * self.operations
        return self.tiers[optimise]


class _Programs:
    """The most recently used programs. JAX frees a program when its function is dropped."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Any, _Program] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, build: Callable[[], _Program]) -> _Program:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        entry = build()
        with self._lock:
            self._entries[key] = entry
            most = max(MOST_OPERATIONS, entry.operations)
            while sum(kept.operations for kept in self._entries.values()) > most:
                self._entries.popitem(last=False)
        return entry


_programs = _Programs()


def _is_transforming() -> bool:
    """Arguments cannot tell: a user's function may close over what is being differentiated."""
    present = get_opaque_trace_state()
    with eval_context():
        return present != get_opaque_trace_state()


def _operations(jaxpr: Any) -> int:
    return len(jaxpr.eqns) + sum(map(_operations, subjaxprs(jaxpr)))


def _work(jaxpr: Any, trips: int = _USUAL_TRIPS) -> int:
    """The entries of all results. Only an outermost open loop is expected to take many trips."""
    total = 0
    for eqn in jaxpr.eqns:
        is_open = eqn.primitive.name == "while"
        inner = [_work(part, 1 if is_open else trips) for part in jaxprs_in_params(eqn.params)]
        total += sum(inner) * (trips if is_open else eqn.params.get("length", 1))
        if not inner:
            total += _OVERHEAD + sum(math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
    return total


def compiled(fn: Callable[P, T], optimise: bool = True) -> Callable[P, T]:
    """`precise` and `eqx.filter_jit` together, in bounded memory however many shapes it meets."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        program, arrays, assembled = _prepared(fn, args, kwargs)
        return assembled(program.chosen(optimise)(arrays))

    return call


def on_all_cores(fn: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    """`compiled(fn)` of each tuple of arguments, in threads. They must share their structure."""
    if not calls:
        return []
    program, _, assembled = _prepared(fn, calls[0], {})
    jitted = program.chosen(True, len(calls))
    has_x64, device = jax.dtypes.canonicalize_dtype(float) == "float64", default_device()

    def run(args: tuple[Any, ...]) -> T:
        with jax.enable_x64(has_x64), jax.default_device(device):  # Each thread has its own.
            return assembled(jax.device_get(jitted(_split(jax.tree.leaves(args))[0])))

    with ThreadPoolExecutor(cores()) as pool:
        return list((pool.map if len(calls) > 1 else map)(run, calls))


def _prepared(fn: Any, args: Any, kwargs: Any) -> tuple[_Program, list[Any], Callable[[Any], Any]]:
    """The program, the arrays that it takes, and what makes `fn`'s result of what it returns."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays, others = _split(leaves)
    pairs = zip(leaves, arrays, strict=True)
    kinds = tuple(type(leaf) if x is None else (x.shape, x.dtype) for leaf, x in pairs)
    # Only an outermost program may have options of its own.
    has_options = platform() == "cpu" and not _is_transforming()
    plain, names = without_names(structure)

    def call(arrays: list[Any]) -> Any:
        args, kwargs = plain.unflatten(_filled(arrays, others))
        leaves, shape = jax.tree.flatten(precise(fn)(*args, **kwargs))
        result, rest = _split(leaves)
        return result, _Static(shape, rest)

    def build() -> _Program:
        call.__name__ = fn.__name__
        quick, optimised = (
            jax.jit(call, compiler_options=cpu_options(tier) if has_options else None)
            for tier in (False, True)
        )
        try:
            jaxpr = quick.trace(arrays).jaxpr.jaxpr
        except Exception as error:  # Its message may quote a stand-in.
            error.args = tuple(restored(x, names) if type(x) is str else x for x in error.args)
            raise
        tiers = quick, optimised if has_options else quick
        return _Program(tiers, _operations(jaxpr), _work(jaxpr))

    def assembled(returned: Any) -> Any:
        result, static = returned
        shape = with_names(static.structure, names) if names else static.structure
        return shape.unflatten(_filled(result, static.others))

    return _programs.get((fn, plain, others, kinds, has_options), build), arrays, assembled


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
