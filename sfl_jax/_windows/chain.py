"""All trajectories laid end to end."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._data import Trajectories
from .._numerics.trees import Stored


class Chain(eqx.Module):
    """States in time order. Interval `k` leads from state `k` to state `k + 1`."""

    xs: Float[Stored, "samples n"]
    us: Float[Stored, "samples m"]
    steps: Float[Stored, " samples"]
    linked: Bool[Stored, " samples"]  # False where a trajectory ends, and in padding.


def flatten(data: Trajectories, keep: Any, count: Array | int) -> Chain:
    """The samples at the first `count` flat positions in `keep`, linked within each trajectory.

    Data on the host stays there.
    """
    xp: Any = np if all(isinstance(x, np.ndarray) for x in (keep, data.elapsed)) else jnp
    elapsed, rounding = data.elapsed.ravel()[keep], data.rounding.ravel()[keep]
    steps = xp.roll(elapsed, -1) - elapsed
    if steps.dtype == jnp.float32:
        steps = steps + (xp.roll(rounding, -1) - rounding)
    run = keep // data.elapsed.shape[1]
    linked = (xp.roll(run, -1) == run) & (xp.arange(len(keep)) + 1 < count)
    xs = data.xs.reshape(data.elapsed.size, -1)[keep]
    us = xs[:, :0] if data.us is None else data.us.reshape(data.elapsed.size, -1)[keep]
    return Chain(xs, us, xp.where(linked, steps, 1).astype(xs.dtype), linked)


def run_bounds(joined: Bool[Array, " samples"]) -> tuple[Array, Array]:
    """The first and last index of the run around each index, where `joined[k]` ties k to k + 1."""
    index = jnp.arange(len(joined))
    first = lax.cummax(jnp.where(jnp.roll(joined, 1), 0, index))
    return first, lax.cummin(jnp.where(joined, len(joined) - 1, index), reverse=True)
