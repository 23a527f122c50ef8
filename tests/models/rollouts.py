"""Rollouts of plain functions."""

import jax.numpy as jnp

from sfl_jax._models import simulate


def run(field, x0, ts, us=None, mode="held", **options):
    x0 = jnp.atleast_1d(jnp.asarray(x0, float))
    return simulate(field, x0, ts, us, inputs=int(us is not None), input_mode=mode, **options)
