"""Local polynomial interpolation."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Uneven spacing makes a high degree swing. Past this gain, use fewer nodes.
_LARGEST_GAIN = 8.0


def lagrange_basis(nodes: Float[Array, " w"], points: Float[Array, " q"]) -> Float[Array, "q w"]:
    """In product form: a Vandermonde solve loses every digit at large step ratios."""
    same = np.eye(len(nodes), dtype=bool)
    gaps = jnp.where(same, 1, nodes[:, None] - nodes[None])
    factors = jnp.where(same[None], 1, (points[:, None, None] - nodes[None, None]) / gaps[None])
    return factors.prod(axis=-1)


def interpolate(
    step: Callable[[Array], Array],
    values: Float[Array, "samples m"],
    interval: Array,
    fraction: Array,
    first: Array | int,
    last: Array | int,
    most_nodes: int = 8,
) -> Float[Array, " m"]:
    """A smooth signal at `fraction` of the way through `interval`, from samples `first..last`.

    `step(k)` is the time from sample `k` to the next.
    """
    interval, first, last = (jnp.asarray(k, int) for k in (interval, first, last))
    following = jnp.minimum(interval + 1, last)
    result = values[interval] + fraction * (values[following] - values[interval])
    for count in sorted({3, 4, most_nodes}):
        start = jnp.clip(interval - (count - 1) // 2, first, jnp.maximum(last - count + 1, first))
        index = jnp.minimum(start + np.arange(count), last)
        gaps = step(index[:-1])
        fits = (last - first + 1 >= count) & (interval < last) & jnp.all(gaps > 0)
        gaps = jnp.where(fits, gaps, 1)
        nodes = jnp.concatenate([jnp.zeros(1, gaps.dtype), jnp.cumsum(gaps)])
        left = jnp.clip(interval - start, 0, count - 2)
        # The choice must hold across the interval, or the signal would jump inside it.
        points = nodes[left] + gaps[left] * jnp.stack([fraction, jnp.full_like(fraction, 0.5)])
        weights, middle = lagrange_basis(nodes, points)
        tame = jnp.abs(middle).sum() <= _LARGEST_GAIN
        result = jnp.where(fits & tame, weights @ values[index], result)
    return result
