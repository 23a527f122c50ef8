"""Rollouts of a model that depends on time, has delayed inputs, or jumps."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._kernels import Points
from .._numerics.trees import as_module, floating, is_traced
from .._shooting.law import AbstractLaw
from .rollout import Rollout
from .signals import input_signal


def needs_clock(law: AbstractLaw | None) -> bool:
    return law is not None and bool(law.uses_time or law.taps or law.jump_times)


class _Timed(eqx.Module):
    """Time is one more state, and the delayed inputs follow the others."""

    law: AbstractLaw
    limit: Any

    def __call__(self, x: Array, u: Array) -> Array:
        rates = self.law.shown_rates(x[-1], x[:-1], u)
        rates = rates if self.limit is None else self.limit(x[None, :-1], rates[None])[0]
        return jnp.append(rates, jnp.ones_like(x[0]))


class _Tapped(eqx.Module):
    """A feedback law and its delayed copies, which see the present state."""

    feedback: Callable[..., Any]
    law: AbstractLaw
    start: Array

    def __call__(self, t: Array, x: Array) -> Array:
        def at(t: Array) -> Array:
            return jnp.atleast_1d(jnp.asarray(self.feedback(t, x[:-1]), x.dtype))

        taps = zip(self.law.taps, *self.law.delays(at(self.start)), strict=True)
        late = [jnp.where(t - d < self.start, before, at(t - d)[k]) for k, d, before in taps]
        return jnp.hstack([at(t), *late])


def simulate_with_clock(
    field: Any, x0: Array, ts: Any, us: Any, simulate: Callable[..., Rollout]
) -> Rollout:
    """`simulate(field, x0, ts, us, inputs)` integrates between two jumps."""
    law, xp = field.law, jnp if is_traced((field, ts, us)) else np
    given, ts = ts, xp.asarray(ts)
    if ts.ndim != 1 or ts.dtype.kind in "mM" or (xp is np and np.any(np.diff(ts) < 0)):
        raise ValueError(
            "This model depends on time, has a delay or jumps, so `ts` must be one list of "
            "increasing numbers. For several lists, use `jax.vmap`."
        )
    ts, inputs = 1.0 * ts, len(field.input_names)
    signal = input_signal(us, len(ts), inputs, field.input_mode, False)
    if signal.samples is not None and signal.samples.ndim > 2:
        raise ValueError("This model takes one array `us` at a time. For several, use `jax.vmap`.")
    grid, samples = ts, signal.samples
    if signal.constant is not None:
        samples = jnp.broadcast_to(signal.constant, (len(ts), inputs))
    jumps = [xp.clip(xp.asarray(time, ts.dtype), ts[0], ts[-1]) for time in law.jump_times]
    delays = before = ts[:0]
    if samples is not None:
        delays, before = (xp.asarray(z) for z in law.delays(samples[0]))
        if field.input_mode != "smooth":  # The solver must stop wherever a held input switches.
            late = [
                xp.minimum(ts + xp.maximum(delay, 0).astype(ts.dtype), ts[-1]) for delay in delays
            ]
            grid = xp.sort(xp.concatenate([ts, *late]))

    def inputs_on(times: Any) -> Any:
        if samples is None:
            return _Tapped(as_module(us), law, floating(ts[0]).astype(x0.dtype))
        if field.input_mode != "smooth":  # Just after each time, so that rounding cannot matter.
            times = times + xp.diff(times, append=times[-1:]) / 2

        def column(k: int, delay: Any, earlier: Any) -> Any:
            at = times - xp.asarray(delay, times.dtype)
            values = xp.asarray(samples)[:, k]
            held = values[xp.maximum(xp.searchsorted(ts, at, "right") - 1, 0)]
            now = (
                xp.interp(at, ts, values).astype(held.dtype)
                if field.input_mode == "smooth"
                else held
            )
            return xp.where(at < ts[0], earlier, now)

        own = [(k, 0, 0) for k in range(inputs)] + list(zip(law.taps, delays, before, strict=True))
        return xp.stack([column(*each) for each in own], axis=1) if own else None

    timed = _Timed(law, field.positivity)
    state = jnp.concatenate([x0, jnp.full_like(x0[..., :1], ts[0])], axis=-1)
    xs, status, reached, begin = None, 0, 0.0, ts[0]
    for number, end in enumerate([*jumps, ts[-1]], 1):
        times = xp.clip(grid, begin, end)
        signal = inputs_on(times)
        piece = simulate(timed, state, times, signal, inputs + len(law.taps))
        # A sample at the time of a jump is taken before it.
        xs = piece.xs if xs is None else jnp.where((grid > begin)[:, None], piece.xs, xs)
        reached = jnp.where(status == 0, piece.reached + (begin - ts[0]).astype(x0.dtype), reached)
        status = jnp.where(status == 0, piece.status, status)
        if number > len(jumps) or (xp is np and not is_traced(status) and np.all(status)):
            xs = jnp.where((grid > end)[:, None], jnp.nan, xs)
            break
        applies = (ts[0] <= law.jump_times[number - 1]) & (law.jump_times[number - 1] < ts[-1])
        state = _jumped(law, jnp.asarray(number * applies), piece.xs[..., -1, :], signal)
        begin = end
    assert xs is not None
    rows = xp.minimum(xp.searchsorted(grid, ts), len(grid) - 1)
    return Rollout(given, xs[..., rows, :-1], jnp.asarray(status), jnp.asarray(reached))


def _jumped(law: AbstractLaw, number: Array, states: Array, signal: Any) -> Array:
    def one(x: Array) -> Array:
        u = signal(x[-1], x) if callable(signal) else x[:0] if signal is None else signal[-1]
        return jnp.append(law.jumped(number, x[-1], x[:-1], jnp.asarray(u, x.dtype)), x[-1])

    return jax.vmap(one)(states.reshape(-1, states.shape[-1])).reshape(states.shape)


class _AtTime(AbstractLaw):
    """A law whose clock stands still."""

    law: AbstractLaw
    time: Array

    def rates(self, t: Array, x: Array, u: Array) -> Array:
        return law_rates(self.law, Points(x[None], u[None]), self.time)[0]

    def outputs(self, t: Array, x: Array, u: Array) -> Array:
        return self.law.outputs(self.time, x, u)

    @property
    def measured_states(self) -> tuple[int, ...]:
        return self.law.measured_states


def rates_at(law: AbstractLaw, t: Any) -> AbstractLaw:
    if np.ndim(t):
        raise ValueError("`t` must be one number. For several, use `jax.vmap`.")
    return _AtTime(law, floating(t))


def law_rates(law: AbstractLaw, points: Points, t: Any = 0.0) -> Array:
    """With each delayed input at the value that `points` gives the input itself."""
    us = jnp.concatenate([points.u, points.u[:, np.asarray(law.taps, int)]], axis=1)
    return jax.vmap(law.shown_rates, (None, 0, 0))(jnp.asarray(t, points.x.dtype), points.x, us)
