from collections.abc import Iterable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from .._numerics.names import display_names
from .._numerics.status import MESSAGES, Status, failure_unless, first_failure
from .._numerics.trees import is_traced, replace
from .run_labels import decoded_labels, encoded_labels
from .stacking import padded_stack

InputMode = Literal["held", "smooth"]


class Trajectories(eqx.Module):
    """Samples of one or more trajectories, stored as a padded stack.

    Args:
        ts: Times: `(T,)`, a stack `(B, T)`, or a list of any lengths. Dates count in seconds.
            A repeated time is a second measurement of the same state.
        xs: States, one row per time. NaN is a missing measurement.
        us: Inputs, one row per time.
        input_mode: Required with `us`. `"held"`: each value applies until the next sample.
            `"smooth"`: the values are samples of a smooth signal.
        mask: `(B, T)`, false for samples that do not exist, such as padding; or `(B, T, n)`,
            false for missing measurements.
        state_names: Labels for reports, equations and plots.
        input_names: Likewise.
        run_names: A label for each run, for plots and output. By default, its number.

    Bad values raise at once. Under `jit` they cannot, so they set `status`, and whatever is
    computed from the data has `ok` false. Concrete data stays in NumPy at its own precision.
    """

    origin: Float[Array, " runs"]
    elapsed: Float[Array, "runs time"]
    # What float32 drops from `elapsed`, so that steps stay accurate with x64 off.
    rounding: Float[Array, "runs time"]
    xs: Float[Array, "runs time n"]
    us: Float[Array, "runs time m"] | None
    present: Bool[Array, "runs time"]
    status: Int[Array, ""]
    # Bytes and not static text, so that other labels or another batch of runs compile nothing.
    run_labels: UInt8[Array, "runs bytes"]
    input_mode: InputMode | None = eqx.field(static=True)
    state_names: tuple[str, ...] = display_names()
    input_names: tuple[str, ...] = display_names()

    def __init__(
        self,
        ts: Any,
        xs: Any,
        us: Any = None,
        *,
        input_mode: InputMode | None = None,
        mask: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        run_names: Iterable[Any] | None = None,
    ):
        if us is not None and input_mode not in ("held", "smooth"):
            raise ValueError(
                "With `us`, set `input_mode` to 'held' (each value applies until the next "
                f"sample) or 'smooth' (samples of a smooth signal); got {input_mode!r}."
            )
        if us is None and input_mode is not None:
            raise ValueError("`input_mode` was given without `us`. Pass the inputs, or neither.")
        given = {"xs": xs, "us": us, "mask": mask}
        ts, channels, present = padded_stack(ts, {k: v for k, v in given.items() if v is not None})
        xp: Any = jnp if is_traced((ts, channels)) else np
        states, inputs = channels["xs"], channels.get("us")
        if ts.size == 0 or ts.shape[1] < 1 or states.shape[-1] == 0:
            raise ValueError(f"Too few samples: `xs` is empty, with shape {states.shape}.")
        is_float = jnp.issubdtype(states.dtype, jnp.floating)
        states = states.astype(np.promote_types(states.dtype, "float32") if is_float else float)

        if mask is not None:
            states, present = _apply_mask(xp, ts, states, present, channels["mask"])
        # Concrete times stay in NumPy even beside traced states: float32 would merge them.
        self.origin, elapsed = _split_origin(ts, present)
        faults = {
            Status.TIMES_NOT_FINITE: ~xp.isfinite(elapsed),
            Status.TIMES_DECREASE: elapsed < _running_max(xp, xp.where(present, elapsed, -np.inf)),
            Status.STATES_INFINITE: xp.isinf(states).any(axis=-1),
        }
        if inputs is not None:
            faults[Status.INPUTS_NOT_FINITE] = ~xp.isfinite(inputs).all(axis=-1)
            inputs = xp.where(present[..., None], inputs.astype(states.dtype), 0)
        self.status = _check({fault: where & present for fault, where in faults.items()})

        _refuse_merged_times(ts, elapsed, present)

        self.elapsed = elapsed
        self.rounding = _float32_remainder(elapsed)
        self.xs = xp.where(present[..., None], states, np.nan)
        self.us = inputs
        self.present = present
        self.input_mode = input_mode
        self.state_names = _names(state_names, xs, "x", states.shape[-1])
        self.input_names = _names(input_names, us, "u", 0 if inputs is None else inputs.shape[-1])
        self.run_labels = encoded_labels(run_names, len(present))

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, index: Any) -> "Trajectories":
        """Some of the runs, by a number, a slice, a mask or an array of numbers, which may be
        traced. One run is still a stack.
        """
        if isinstance(index, tuple) or np.ndim(index) > 1:
            raise IndexError(
                "Trajectories take one list of runs, as in `data[indices]`. To choose samples, "
                "construct new ones from parts of `data.ts` and `data.xs`."
            )
        traced = is_traced(index)
        if not isinstance(index, slice):
            # NumPy refuses a run that does not exist, where JAX would take the last one.
            index = jnp.atleast_1d(index) if traced else np.arange(len(self))[np.atleast_1d(index)]
        by_run = replace(self, status=None)
        by_run = jax.tree.map(lambda x: (jnp.asarray(x) if traced else x)[index], by_run)
        return replace(by_run, status=self.status)

    @property
    def ts(self) -> Float[Array, "runs time"]:
        return self.origin[:, None] + self.elapsed

    @property
    def run_names(self) -> tuple[str, ...]:
        """Each run's label. A run without one, and any run under `jit`, has its number."""
        return decoded_labels(self.run_labels)

    @property
    def mask(self) -> Bool[Array, "runs time n"]:
        """Which entries of `xs` were measured."""
        return self.xs == self.xs


def seconds_since(ts: Any, origin: Any) -> tuple[Any, Any]:
    """`origin` and `ts - origin` as floats. Integers and dates are subtracted before rounding."""
    if is_traced((ts, origin)):
        dtype = ts.dtype if jnp.issubdtype(ts.dtype, jnp.floating) else float
        return origin.astype(dtype), (ts - origin).astype(dtype)
    if ts.dtype.kind in "mM":
        second = np.timedelta64(1, "s")
        ts, origin = (t.astype(np.result_type(t, second)) for t in (ts, origin))
        return (origin - np.zeros_like(origin)) / second, (ts - origin) / second
    wide = np.int64 if ts.dtype.kind in "iub" else np.float64
    with np.errstate(invalid="ignore"):
        return origin.astype(float), (ts.astype(wide) - origin.astype(wide)).astype(float)


def _split_origin(ts: Any, present: Any) -> tuple[Any, Any]:
    if is_traced(present) and not is_traced(ts):
        # Which sample comes first is not known yet, so measure from the middle one.
        middle = np.sort(ts, axis=1)[np.arange(len(ts)), (ts == ts).sum(axis=1) // 2]
        origin, elapsed = seconds_since(ts, middle[:, None])
        return origin[:, 0], np.asarray(elapsed)
    xp: Any = jnp if is_traced(ts) else np
    first = xp.take_along_axis(ts, xp.argmax(present, axis=1)[:, None], axis=1)
    origin, elapsed = seconds_since(ts, first)
    return origin[:, 0], xp.where(present, elapsed, 0)


def _refuse_merged_times(ts: Any, elapsed: Any, present: Any) -> None:
    """Times that rounding made equal would pass for repeated measurements."""
    if is_traced((ts, present)) or ts.dtype != np.float32:
        return
    steps = np.diff(elapsed)[present[:, 1:] & present[:, :-1]]
    if np.any(steps == 0) and np.spacing(np.abs(ts[present]).max()) > steps.mean() / 4:
        raise ValueError(
            "`ts` is float32, which is too coarse for times this large: some have merged. Pass "
            "them as a NumPy float64 array, or subtract the first time before converting."
        )


def _float32_remainder(elapsed: Any) -> Any:
    if is_traced(elapsed):
        return jnp.zeros_like(elapsed)
    return elapsed - elapsed.astype(np.float32)


def _running_max(xp: Any, values: Any) -> Any:
    return np.maximum.accumulate(values, axis=1) if xp is np else lax.cummax(values, axis=1)


def _apply_mask(xp: Any, ts: Any, states: Any, present: Any, mask: Any) -> tuple[Any, Any]:
    if mask.shape[-1] not in (1, states.shape[-1]):
        raise ValueError(
            f"`mask` must have the shape of `ts` or of `xs`, {states.shape}; got {mask.shape}."
        )
    mask = mask.astype(bool)
    measured = present & mask.any(axis=-1)
    if mask.shape[-1] > 1:
        # An unmeasured row between measured ones still gives a time and an input.
        _, elapsed = _split_origin(ts, measured if is_traced(measured) else present & (ts == ts))
        before = _running_max(xp, xp.where(measured, elapsed, -np.inf))
        after = -_running_max(xp, xp.where(measured, -elapsed, -np.inf)[:, ::-1])[:, ::-1]
        inside = xp.isfinite(after - before) & (before < elapsed) & (elapsed < after)
        measured = measured | (present & inside)
    return xp.where(mask, states, np.nan), measured


def _check(faults: dict[Status, Any]) -> Any:
    if is_traced(list(faults.values())):
        return first_failure(*(failure_unless(~at.any(), fault) for fault, at in faults.items()))
    for fault, at in faults.items():
        if at.any():
            run, sample = np.argwhere(at)[0]
            raise ValueError(f"Trajectory {run}, sample {sample}: {MESSAGES[fault]}")
    return np.zeros((), np.int32)


def _names(given: Sequence[str] | None, table: Any, prefix: str, count: int) -> tuple[str, ...]:
    if given is None:
        first = table[0] if isinstance(table, list | tuple) and table else table
        columns = list(getattr(first, "columns", ()))
        named = columns and all(isinstance(column, str) for column in columns)
        return tuple(columns) if named else tuple(f"{prefix}{k}" for k in range(count))
    if isinstance(given, str) or len(given) != count:
        raise ValueError(f"Expected a list of {count} names for `{prefix}s`, got {given!r}.")
    return tuple(map(str, given))
