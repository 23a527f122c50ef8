"""The times of a rollout, counted from its start so that large time stamps keep their digits."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data import seconds_since
from .._numerics.device import has_float64
from .._numerics.trees import is_traced
from .stops import REASONS, Stop
from .wide_law import in_halves

# A law's time is too coarse if its rounding is above this share of the run.
_RESOLUTION = 1e-3
_EPS32 = float(np.finfo(np.float32).eps)


class Clock(eqx.Module):
    """The times `origin.sum() + direction * ts` of each run, with `ts` increasing from zero.

    A run whose `status` is not zero has no length.
    """

    origin: Any
    direction: Any
    ts: Any
    status: Any

    def blurs(self, values: Float[Array, " k"]) -> Bool[Array, " k"]:
        """Which float32 `values` lie within one run, and are too coarse to be times in it."""
        span, spacing = self.ts[-1], _EPS32 * jnp.abs(self.origin[0])
        near = jnp.abs(values - self.origin[0]) <= span + spacing
        return near & (spacing > _RESOLUTION * span) & (span > 0)


def make_clock(ts: Any, dtype: Any, has_law: bool) -> tuple[Clock, bool]:
    """The clock for states of `dtype`, and whether a law must be evaluated in float64."""
    xp: Any = jnp if is_traced(ts) else np
    origin, elapsed = seconds_since(ts, ts[..., :1])
    origin, steps, span = origin[..., 0], xp.diff(elapsed), xp.abs(elapsed[..., -1])
    ordered = xp.isfinite(span) & ((steps >= 0).all(axis=-1) | (steps <= 0).all(axis=-1))
    spacing = _EPS32 * xp.abs(origin)

    # Float32 serves a law if the origin adds little to the rounding of the elapsed time. The origin
    # of traced float32 times has already been rounded.
    narrow = has_law and dtype == np.float32
    wide = narrow and has_float64()
    wide = wide and (ts.dtype != np.float32 if xp is jnp else bool((abs(origin) > 4 * span).any()))
    coarse = (narrow and not wide) & (spacing > _RESOLUTION * span) & (span > 0)
    if ts.dtype == np.float32:  # Times that rounding merged would pass for repeats.
        merged = (steps == 0).any(axis=-1) & (4 * spacing * steps.shape[-1] > span)
        coarse |= merged & (spacing > xp.where(span > 0, _RESOLUTION * span, 1))

    status = xp.where(ordered, xp.where(coarse, int(Stop.COARSE_TIMES), 0), int(Stop.BAD_TIMES))
    if xp is np and status.any():
        raise ValueError(f"{REASONS[Stop(status.max())]}.")
    direction = xp.where(elapsed[..., -1] < 0, -1, 1).astype(elapsed.dtype)
    forward = xp.where(status[..., None] == 0, direction[..., None] * elapsed, 0)
    origin = in_halves(origin if xp is np else ts[..., 0]) if wide else origin[..., None]
    return Clock(origin, direction, forward, status), wide
