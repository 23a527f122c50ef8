"""Integration in fixed steps."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Float

from .._numerics.guard import guarded
from .._numerics.one_step import runge_kutta_step
from .signals import DrivenField
from .stops import Stop


class FixedSteps(eqx.Module):
    """Plain scans, which offer both derivative modes cheaply."""

    dt: float
    most_substeps: int

    def __call__(self, driven: DrivenField, x0: Float[Array, " n"]) -> tuple[Array, Array, Array]:
        """The states, the status and the time reached."""
        gaps = jnp.diff(driven.ts)
        # Rounding in `ts` must not add a step.
        needed = jnp.maximum(jnp.ceil(lax.stop_gradient(gaps) / self.dt - 0.01), 1)

        def across(x: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            interval, count, h = row
            rate = functools.partial(driven, interval)

            def maybe_step(x: Array, k: Array) -> tuple[Array, None]:
                def step(x: Array) -> Array:
                    return runge_kutta_step(rate, k * h, x, jnp.where(k < count, h, 0))

                return lax.cond(unvmap_any(k < count), step, lambda x: x, x), None

            def steps() -> tuple[Array, Array, None]:
                end, _ = lax.scan(maybe_step, x, jnp.arange(self.most_substeps, dtype=x.dtype))
                end = jnp.where(count > self.most_substeps, jnp.nan, end)
                return end, jnp.isfinite(end).all(), None

            end = guarded(jax.checkpoint(steps))[0]
            return end, end

        xs = x0[None]
        if len(gaps):
            rows = (jnp.arange(len(gaps)), needed, gaps / needed)
            xs = jnp.concatenate([xs, lax.scan(across, x0, rows)[1]])
        status = jnp.where(jnp.any(needed > self.most_substeps), int(Stop.OUT_OF_STEPS), 0)
        return xs, status, jnp.max(jnp.where(jnp.isfinite(xs).all(axis=1), driven.ts, 0))
