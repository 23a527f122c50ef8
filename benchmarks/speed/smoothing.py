"""Warm `smooth` of the pendulum's runs: all in one call, under `vmap` and under `lax.map`."""

import jax
import jax.numpy as jnp

import sfl_jax as sfl

from .common import NOISE, header, in_turn, row, swings, verdict

SAMPLES = 20_000
# Repeated timings of one program differ by about this much.
_SPREAD = 1.1


def smoothed(ts, xs):
    def swing(x):
        return jnp.array([x[1], -jnp.sin(x[0]) - 0.15 * x[1]])

    return sfl.smooth(swing, sfl.Trajectories(ts, xs), noise=sfl.Noise(NOISE, 1e-3)).xs


def run(shrink):
    data = swings(SAMPLES // shrink)
    runs = jnp.asarray(data.ts), jnp.asarray(data.xs)
    forms = smoothed, jax.vmap(smoothed), lambda *runs: jax.lax.map(lambda r: smoothed(*r), runs)
    _, warm = in_turn([lambda form=form: form(*runs) for form in map(jax.jit, forms)])
    header("One call, s", "`vmap`, s", "`lax.map`, s")
    row(*warm)
    verdict("`vmap` within a tenth of `lax.map`", warm[1] <= _SPREAD * warm[2])
