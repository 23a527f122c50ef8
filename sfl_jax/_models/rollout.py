"""Integration of a field under given inputs."""

import enum
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._data import InputMode, seconds_since
from .._numerics.compiling import compiled
from .._numerics.trees import as_dtype, as_module, floating, is_traced
from .signals import DrivenField, input_signal

# Fixed steps per interval that are allowed for when the times are traced.
_TRACED_SUBSTEPS = 64


class Stop(enum.IntEnum):
    FINISHED = 0
    DIVERGED = 1
    OUT_OF_STEPS = 2
    BAD_TIMES = 3


_REASONS = {
    Stop.DIVERGED: (
        "the solution blew up, or the field or input was not finite. A learned field is only "
        "reliable near its training data"
    ),
    Stop.OUT_OF_STEPS: (
        "it ran out of steps. The field may be stiff or diverging; otherwise raise `max_steps`"
    ),
    Stop.BAD_TIMES: "`ts` must be finite and increasing",
}


class Rollout(eqx.Module):
    """A simulated trajectory, or a batch of them.

    Attributes:
        xs: One row per time. Rows that were not reached are NaN.
        reached: The time, since `ts[0]`, at which the integration stopped.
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
        start = np.ravel(self.ts)[0]
        since = float(reached[failed[0]])
        when = f"{since:.6g} s" if start.dtype.kind in "mM" else f"t = {float(start) + since:.6g}"
        subject = (
            f"{failed.size} of {status.size} rollouts failed. The first"
            if status.size > 1
            else "It"
        )
        return f"{subject} stopped at {when}: {_REASONS[Stop(status[failed[0]])]}."


def simulate(
    field: Callable[..., Any],
    x0: Float[Array, "*batch n"],
    ts: Any,
    us: Any,
    *,
    inputs: int,
    input_mode: InputMode | None,
    scale: Any = 1.0,
    dt: float | None = None,
    rtol: float | None = None,
    atol: Any = None,
    max_steps: int | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
) -> Rollout:
    """Integrate any `field(x)` or `field(x, u)`. `Field.simulate` describes the arguments."""
    ts = jnp.asarray(ts) if is_traced(ts) else np.asarray(ts)
    ts = ts[:, 0] if ts.shape[1:] == (1,) else ts
    if ts.ndim != 1 or ts.size == 0:
        raise ValueError(f"`ts` must be a list of times, got shape {ts.shape}.")
    origin, elapsed = seconds_since(ts, ts[:1])
    if not is_traced(elapsed) and not (
        np.isfinite(elapsed).all() and (np.diff(elapsed) >= 0).all()
    ):
        raise ValueError("`ts` must be finite and increasing.")
    if not is_traced(x0) and not np.isfinite(x0).all():
        raise ValueError("`x0` must be finite. `sfl.smooth` estimates a start from partial data.")
    signal = input_signal(us, elapsed, origin, inputs, input_mode)
    driven = DrivenField(as_module(field), signal)

    if dt is not None:
        if is_traced(dt) or not dt > 0:
            raise ValueError(f"`dt` must be a positive Python number, got {dt}.")
        if is_traced(elapsed):
            substeps = max_steps // max(len(ts) - 1, 1) if max_steps else _TRACED_SUBSTEPS
        else:
            substeps = math.ceil(np.diff(elapsed).max(initial=0) / dt)
        method = _FixedSteps(float(dt), max(substeps, 1))
    else:
        rtol = max(1e-8, 80 * float(jnp.finfo(x0.dtype).eps)) if rtol is None else rtol
        method = _AdaptiveSteps(
            floating(rtol),
            floating(scale if atol is None else atol),
            atol is None,
            250_000 + 8 * len(ts) if max_steps is None else max_steps,
            diffrax.RecursiveCheckpointAdjoint() if adjoint is None else adjoint,
        )
    return Rollout(ts, *_integrate(method, driven, x0, elapsed))


@compiled
def _integrate(method: Any, driven: DrivenField, x0: Array, elapsed: Array) -> tuple[Array, ...]:
    method, signal, elapsed = as_dtype((method, driven.signal, elapsed), x0.dtype)
    ordered = jnp.all(jnp.diff(elapsed) >= 0) & jnp.isfinite(elapsed[-1])
    elapsed = jnp.where(ordered, elapsed, 0)

    def one(start: Array, signal: Any) -> tuple[Array, ...]:
        xs, status, reached = method(DrivenField(driven.field, signal), start, elapsed)
        finite = jnp.isfinite(xs).all(axis=1, keepdims=True)
        status = jnp.where((status == 0) & ~finite.all(), int(Stop.DIVERGED), status)
        status = jnp.where(ordered, status, int(Stop.BAD_TIMES))
        return jnp.where(finite & ordered, xs, jnp.nan), status, reached

    batch = jnp.broadcast_shapes(x0.shape[:-1], signal.batch_shape)
    if not batch:
        return one(x0, signal)
    starts = jnp.broadcast_to(x0, batch + x0.shape[-1:]).reshape(-1, x0.shape[-1])
    results = jax.vmap(lambda start, k: one(start, signal.member(batch, k)))(
        starts, jnp.arange(len(starts))
    )
    return tuple(result.reshape(batch + result.shape[1:]) for result in results)


class _AdaptiveSteps(eqx.Module):
    rtol: Array
    atol: Array
    atol_is_scale: bool
    max_steps: int
    adjoint: diffrax.AbstractAdjoint

    def __call__(self, driven: DrivenField, x0: Array, ts: Array) -> tuple[Array, Array, Array]:
        span = lax.stop_gradient(ts[-1])
        atol = self.atol * self.rtol / 100 if self.atol_is_scale else self.atol
        controller: Any = diffrax.PIDController(
            rtol=self.rtol,
            atol=lax.stop_gradient(atol),
            # Steps this small no longer advance the time: the solution is blowing up.
            dtmin=jnp.finfo(ts.dtype).eps * span / 16,
            force_dtmin=False,
        )
        if driven.signal.varies:  # Adaptive steps would stride over a short pulse.
            controller = diffrax.ClipStepSizeController(controller, jump_ts=lax.stop_gradient(ts))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, driven: driven(t, x)),
            diffrax.Tsit5(),
            t0=ts[0],
            t1=ts[-1],
            dt0=jnp.maximum(span / len(ts) / 16, jnp.finfo(ts.dtype).tiny),
            y0=x0,
            args=driven,
            saveat=diffrax.SaveAt(
                subs=[diffrax.SubSaveAt(ts=ts), diffrax.SubSaveAt(t1=True, fn=lambda *_: None)]
            ),
            stepsize_controller=controller,
            adjoint=self.adjoint,
            max_steps=self.max_steps,
            throw=False,
        )
        assert solution.ys is not None and solution.ts is not None
        exhausted = solution.result == diffrax.RESULTS.max_steps_reached
        failure = jnp.where(exhausted, int(Stop.OUT_OF_STEPS), int(Stop.DIVERGED))
        status = jnp.where(solution.result == diffrax.RESULTS.successful, 0, failure)
        return jnp.where(ts[:, None] == ts[0], x0, solution.ys[0]), status, solution.ts[1][0]


def runge_kutta_step(rate: Callable[[Array, Array], Array], t: Array, x: Array, h: Array) -> Array:
    """The classical fourth-order step, as a loop so that `rate` is compiled once."""

    def stage(slope: Array, share: Array) -> tuple[Array, Array]:
        slope = rate(t + share * h, x + share * h * slope)
        return slope, slope

    _, (k1, k2, k3, k4) = lax.scan(stage, jnp.zeros_like(x), jnp.array([0, 0.5, 0.5, 1], x.dtype))
    return x + h * (k1 + 2 * (k2 + k3) + k4) / 6


class _FixedSteps(eqx.Module):
    """Plain scans, because no Diffrax adjoint offers both derivative modes cheaply."""

    dt: float
    most_substeps: int

    def __call__(self, driven: DrivenField, x0: Array, ts: Array) -> tuple[Array, Array, Array]:
        gaps = jnp.diff(ts)
        # Rounding in `ts` must not add a step.
        needed = jnp.maximum(jnp.ceil(lax.stop_gradient(gaps) / self.dt - 0.01), 1)

        def across(x: Array, interval: Array) -> tuple[Array, Array]:
            h = gaps[interval] / needed[interval]

            def step(k: Array, x: Array) -> Array:
                t = ts[interval] + k * h
                return runge_kutta_step(lambda t, x: driven(t, x, interval), t, x, h)

            def maybe_step(k: Array, x: Array) -> Array:
                return lax.cond(k < needed[interval], step, lambda _, x: x, k, x)

            x = lax.fori_loop(0, self.most_substeps, maybe_step, x)
            x = jnp.where(needed[interval] > self.most_substeps, jnp.nan, x)
            return x, x

        xs = x0[None]
        if len(gaps):
            xs = jnp.concatenate([xs, lax.scan(across, x0, jnp.arange(len(gaps)))[1]])
        status = jnp.where(jnp.any(needed > self.most_substeps), int(Stop.OUT_OF_STEPS), 0)
        return xs, status, jnp.max(jnp.where(jnp.isfinite(xs).all(axis=1), ts, 0))
