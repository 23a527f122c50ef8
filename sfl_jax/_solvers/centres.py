"""Where to put the centres of a low-rank basis."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .._kernels import Points
from .._numerics.compiling import compiled
from .._numerics.trees import Stored
from .._numerics.wide_trees import first_largest

_CANDIDATES_PER_CENTRE = 16
_LEAST_CANDIDATES = 4096


def farthest_points(points: Points, used: Bool[Stored, " points"], count: int) -> Points:
    """Each centre is the used point farthest from the earlier ones, in standardised coordinates."""
    limit = max(_CANDIDATES_PER_CENTRE * count, _LEAST_CANDIDATES)
    if len(points) > limit:
        xp: Any = np if isinstance(used, np.ndarray) else jnp  # Host data stays there.
        seen = xp.cumsum(used, dtype=np.int32)
        # Golden-ratio spacing cannot lock on to a period of the data.
        shares = (np.arange(limit) * 0.6180339887 % 1).astype(points.x.dtype)
        wanted = (shares * seen[-1].astype(shares.dtype)).astype(np.int32)
        points, used = points[xp.searchsorted(seen, wanted, "right")], jnp.ones(limit, bool)
    return _farthest(points, used, count)


@compiled
def _farthest(points: Points, used: Bool[Stored, " points"], count: int) -> Points:
    z = lax.stop_gradient(points.joined).T
    z = z - jnp.mean(z, axis=1, keepdims=True, where=used)
    spread = jnp.sqrt(jnp.mean(z**2, axis=1, keepdims=True, where=used))
    z = z / jnp.where(spread > 0, spread, 1)

    def pick(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        index, distances = state
        distances = jnp.minimum(distances, jnp.sum((z - z[:, index, None]) ** 2, axis=0))
        return (first_largest(distances), distances), index

    first = first_largest(jnp.where(used, jnp.sum(z**2, axis=0), -1))
    unvisited = jnp.where(used, jnp.inf, -1).astype(z.dtype)
    return points[lax.scan(pick, (first, unvisited), length=min(count, len(points)))[1]]
