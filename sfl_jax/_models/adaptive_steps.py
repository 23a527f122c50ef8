"""Integration in adaptive steps, explicit or implicit as the solution needs.

The explicit method is Diffrax's Tsit5, but the loop is not `diffeqsolve`. That one holds host
callbacks, differentiates through rejected steps, and keeps time in the precision of the states.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any, while_loop
from jax import lax
from jaxtyping import Array, Float

from .._numerics.guard import guarded
from . import steps
from .signals import DrivenField
from .step_control import Control, Outcome, first_control
from .steps import Step
from .stops import Stop

_LOOPS: dict[type, Any] = {
    diffrax.RecursiveCheckpointAdjoint: "checkpointed",
    diffrax.ForwardMode: "lax",
    diffrax.DirectAdjoint: "bounded",
}


class _State(NamedTuple):
    x: Array
    slope: Array
    t: Array
    t_remainder: Array  # What rounding dropped from `t`. A late transient needs steps that small.
    saved: Array
    xs: Any
    control: Control

    def until(self, time: Array) -> Array:
        return (time - self.t) - self.t_remainder

    @property
    def active(self) -> Array:
        return (self.saved < self.xs.shape[0]) & ~self.control.diverged


class AdaptiveSteps(eqx.Module):
    rtol: Array
    atol: Array
    atol_is_scale: bool
    max_steps: int
    adjoint: diffrax.AbstractAdjoint

    def __check_init__(self) -> None:
        if type(self.adjoint) not in _LOOPS:
            names = ", ".join(f"`{kind.__name__}`" for kind in _LOOPS)
            raise ValueError(f"`adjoint` must be one of Diffrax's {names}; got {self.adjoint}.")

    def __call__(self, driven: DrivenField, x0: Float[Array, " n"]) -> tuple[Array, Array, Array]:
        """The states, the status and the time reached."""
        ts, zero = driven.ts, jnp.zeros((), x0.dtype)
        state = _State(
            x=x0,
            slope=jnp.zeros_like(x0),
            t=zero,
            t_remainder=zero,
            saved=jnp.ones((), int),
            xs=jnp.full((len(ts), len(x0)), jnp.nan, x0.dtype),
            control=first_control(lax.stop_gradient(ts[-1]) / len(ts) / 16),
        )
        if len(ts) > 1:
            state = self._loop(
                lambda state: state.active,
                functools.partial(self._advance, driven, x0),
                state,
                buffers=lambda state: state.xs,
                max_steps=self.max_steps + 1,
                checkpoints=getattr(self.adjoint, "checkpoints", None),
            )
        failure = jnp.where(state.control.diverged, int(Stop.DIVERGED), int(Stop.OUT_OF_STEPS))
        xs = jnp.concatenate([x0[None], state.xs[1:]])
        return xs, jnp.where(state.saved == len(ts), 0, failure), state.t

    @property
    def _loop(self) -> Callable[..., Any]:
        return functools.partial(while_loop, kind=_LOOPS[type(self.adjoint)])

    def _tolerance(self, x: Array) -> Array:
        atol = self.atol * self.rtol / 100 if self.atol_is_scale else self.atol
        return lax.stop_gradient(atol + self.rtol * jnp.abs(x) + jnp.finfo(x.dtype).tiny)

    def _advance(self, driven: DrivenField, x0: Array, state: _State) -> _State:
        """Try one step, save the outputs that it passes, and choose the next."""
        ts, last, control = driven.ts, len(driven.ts) - 1, state.control
        following = jnp.minimum(state.saved, last)
        # An implicit step has no interpolant, and any step could stride over a short pulse.
        target = jnp.where(control.implicit | driven.varies, following, last)
        room = state.until(ts[target])
        lands = control.started & (control.h >= room)
        # A first step of no length finds the slope that each later one inherits.
        h = jnp.where(lands, room, jnp.where(control.started, control.h, 0))

        (x, slopes), keep, outcome = guarded(
            lambda: self._attempt(driven, x0, state, following - 1, h)
        )
        x, slopes = jnp.where(keep, x, state.x), jnp.where(keep, slopes, 0)

        def is_passed(carry: tuple[Array, Any]) -> Array:
            row = carry[0]
            inside = ~control.implicit & (state.until(ts[jnp.minimum(row, last)]) <= h)
            return keep & control.started & (row <= target) & (lands | inside)

        def save(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            row, xs = jnp.minimum(carry[0], last), carry[1]
            fraction = jnp.where(is_passed(carry), state.until(ts[row]), 0) / jnp.where(h > 0, h, 1)
            inner = steps.tsit5_interpolate(state.x, h, slopes, fraction)
            return row + 1, xs.at[row].set(jnp.where(lands & (row == target), x, inner))

        if driven.varies:
            saved = jnp.where(keep & lands, state.saved + 1, state.saved)
            xs = state.xs.at[following].set(x, pred=keep & lands)
        else:
            saved, xs = self._loop(
                is_passed,
                save,
                (state.saved, state.xs),
                buffers=lambda carry: carry[1],
                max_steps=last,
                checkpoints=last,
            )

        gain = state.t_remainder + jnp.where(keep, h, 0)
        t = state.t + gain
        gap, left = ts[following] - ts[following - 1], state.until(ts[-1])
        return _State(
            x=x,
            slope=jnp.where(keep, slopes[-1], state.slope),
            t=jnp.where(keep & lands, ts[target], t),
            t_remainder=jnp.where(keep & lands, 0, gain - (t - state.t)),
            saved=saved,
            xs=xs,
            control=control.after(*lax.stop_gradient((outcome, gap, left, ts[-1]))),
        )

    def _attempt(
        self, driven: DrivenField, x0: Array, state: _State, interval: Array, h: Array
    ) -> tuple[tuple[Array, Array], Array, Outcome]:
        rate, t = functools.partial(driven, interval), -state.until(driven.ts[interval])
        x, tolerance, is_implicit = state.x, self._tolerance(state.x), state.control.implicit

        def explicit() -> Step:
            return steps.tsit5_step(
                rate, t, x, h, None if driven.varies else state.slope, tolerance
            )

        def implicit() -> Step:
            return steps.implicit_step(rate, t, x, h, tolerance, driven.jitter(interval, t + h))

        def skip() -> Step:
            return Step(x, jnp.zeros((steps.TSIT5_STAGES, len(x)), x.dtype), x, h)

        # Under `vmap`, a method runs only while some member needs it.
        step = jax.tree.map(
            functools.partial(jnp.where, is_implicit),
            lax.cond(unvmap_any(state.active & is_implicit), jax.checkpoint(implicit), skip),
            lax.cond(unvmap_any(state.active & ~is_implicit), explicit, skip),
        )
        tolerance = jnp.maximum(tolerance, self._tolerance(step.x))
        finite = jnp.isfinite(step.x).all() & jnp.isfinite(step.slopes).all()
        error = jnp.where(finite, jnp.sqrt(jnp.mean((step.error / tolerance) ** 2)), jnp.nan)
        rounding = 64 * float(jnp.finfo(x.dtype).eps) * jnp.abs(x)
        outcome = Outcome(
            h=h,
            error=error,
            radius=step.radius,
            motion=jnp.max(jnp.abs(step.x - x) / tolerance),
            stalled=~finite & jnp.all(jnp.abs(h * state.slope) <= rounding),
            at_rest=jnp.all(step.slopes[-1] == 0),
            settled=jnp.any(jnp.all(step.slopes == 0, axis=0) & (x != x0)),
        )
        return (step.x, step.slopes), state.active & outcome.accepted, outcome
