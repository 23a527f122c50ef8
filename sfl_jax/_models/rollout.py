"""Integration of a field under given inputs."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._data import InputMode
from .._numerics.compiling import compiled
from .._numerics.guard import guarded
from .._numerics.trees import as_dtype, as_module, floating, is_traced, replace
from .adaptive_steps import AdaptiveSteps
from .clock import Clock, make_clock
from .fixed_steps import FixedSteps
from .signals import DrivenField, Signal, input_signal
from .stops import REASONS, Stop

# Fixed steps per interval that are allowed for when the times are traced.
_TRACED_SUBSTEPS = 64


class Rollout(eqx.Module):
    """A simulated trajectory, or a batch of them.

    Attributes:
        xs: One row per time. Rows that were not reached are NaN.
        reached: The time, since `ts[0]`, at which the integration stopped. It is negative for
            a run backwards in time.
    """

    ts: Any
    xs: Float[Array, "*batch time n"]
    status: Int[Array, "*batch"]
    reached: Float[Array, "*batch"]

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        return self.status == 0

    @property
    def message(self) -> str:
        """When and why the integration stopped."""
        status, reached = np.ravel(self.status), np.ravel(self.reached)
        failed = np.flatnonzero(status)
        if not failed.size:
            return "Reached the last time."
        start = np.broadcast_to(np.asarray(self.ts)[..., 0], np.shape(self.status)).flat[failed[0]]
        since = float(reached[failed[0]])
        when = f"{since:.6g} s" if start.dtype.kind in "mM" else f"t = {float(start) + since:.6g}"
        subject = (
            f"{failed.size} of {status.size} rollouts failed. The first"
            if status.size > 1
            else "It"
        )
        return f"{subject} stopped at {when}: {REASONS[Stop(status[failed[0]])]}."


def simulate(
    field: Callable[..., Any],
    x0: Float[Array, "*starts n"],
    ts: Any,
    us: Any,
    *,
    inputs: int,
    input_mode: InputMode | None,
    scale: Any = 1.0,
    dt: float | int | None = None,
    rtol: float | None = None,
    atol: Any = None,
    max_steps: int | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
) -> Rollout:
    """Integrate any `field(x)` or `field(x, u)`. `Field.simulate` describes the arguments."""
    ts = jnp.asarray(ts) if is_traced(ts) else np.array(ts)
    ts = ts[:, 0] if ts.shape[1:] == (1,) else ts
    if ts.ndim == 0 or ts.size == 0:
        raise ValueError(
            f"`ts` must be a list of times, or one for each run; got shape {ts.shape}."
        )
    # In a batch, a start that is not finite fails alone.
    if not is_traced(x0) and x0.size and not np.isfinite(x0).all(axis=-1).any():
        raise ValueError("`x0` must be finite. `sfl.smooth` estimates a start from partial data.")
    times = ts.shape[-1]
    clock, wide = make_clock(ts, x0.dtype, callable(us))
    signal = input_signal(us, times, inputs, input_mode, wide)

    if dt is not None:
        if is_traced(dt) or not dt > 0:
            raise ValueError(f"`dt` must be a positive Python number, got {dt}.")
        if is_traced(ts):
            substeps = max_steps // max(times - 1, 1) if max_steps else _TRACED_SUBSTEPS
        else:
            substeps = math.ceil(np.diff(clock.ts).max(initial=0) / dt)
        method = FixedSteps(float(dt), max(substeps, 1))
    else:
        rtol = max(1e-8, 80 * float(jnp.finfo(x0.dtype).eps)) if rtol is None else rtol
        method = AdaptiveSteps(
            floating(rtol),
            floating(scale if atol is None else atol),
            atol is None,
            250_000 + 8 * times if max_steps is None else int(max_steps),
            diffrax.RecursiveCheckpointAdjoint() if adjoint is None else adjoint,
        )
    xs, status, reached = _integrate(method, as_module(field), signal, clock, x0)
    if wide and not is_traced(status) and (np.asarray(status) == Stop.COARSE_TIMES).any():
        raise ValueError(f"{REASONS[Stop.COARSE_TIMES]}.")
    return Rollout(ts, xs, status, reached)


@compiled
def _integrate(
    method: AdaptiveSteps | FixedSteps,
    field: Callable[..., Any],
    signal: Signal,
    clock: Clock,
    x0: Array,
) -> tuple[Array, Array, Array]:
    method, signal, clock = as_dtype((method, signal, clock), x0.dtype)

    def run(x0: Array, clock: Clock, samples: Array | None) -> tuple[Array, Array, Array]:
        driven = DrivenField(field, replace(signal, samples=samples), clock)
        xs, _, (status, reached) = guarded(lambda: _checked(method, driven, x0))
        return xs, status, reached

    parts = (x0, clock, signal.samples)
    sampled = () if signal.samples is None else signal.samples.shape[:-2]
    shapes = (x0.shape[:-1], clock.ts.shape[:-1], sampled)
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The batch shapes of `x0`, `ts` and `us` must broadcast, but they are {shapes}."
        ) from None
    if not batch:
        return run(*parts)

    def flat(part: Any, shape: tuple[int, ...]) -> Any:
        def spread(leaf: Array) -> Array:
            rest = leaf.shape[len(shape) :]
            return jnp.broadcast_to(leaf, batch + rest).reshape(math.prod(batch), *rest)

        return jax.tree.map(spread, part) if shape else part

    results = jax.vmap(run, [0 if shape else None for shape in shapes])(*map(flat, parts, shapes))
    return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)


def _checked(
    method: AdaptiveSteps | FixedSteps, driven: DrivenField, x0: Array
) -> tuple[Array, Array, tuple[Array, Array]]:
    """One run: its states, whether it finished, and its status and the time that it reached."""
    xs, status, reached = method(driven, x0)
    finite = jnp.isfinite(xs).all(axis=1, keepdims=True)
    status = jnp.where((status == 0) & ~finite.all(), int(Stop.DIVERGED), status)
    refusal = jnp.where(driven.holds_rounded_time(x0), int(Stop.COARSE_TIMES), driven.clock.status)
    status = jnp.where(refusal == 0, status, refusal)
    reached = jnp.where(refusal == 0, driven.clock.direction * reached, 0)
    return jnp.where(finite & (refusal == 0), xs, jnp.nan), status == 0, (status, reached)
