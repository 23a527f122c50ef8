"""What a prior holds beyond a finite basis, without which bands would close away from the data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import AbstractKernel, Normals, Points, as_matrix, beyond_centres
from .._numerics.linalg import Stack
from .._numerics.trees import replace
from .base import Expansion


def prior_variance(kernel: AbstractKernel, points: Points) -> Float[Array, "points n"]:
    def at_point(point: Points) -> Array:
        return jnp.diagonal(as_matrix(kernel.gram(point, point), points.x.shape[1])[0, :, 0])

    variance = jax.vmap(at_point)(points[:, None])
    return jnp.broadcast_to(variance, points.x.shape)


def column_squares(
    columns: Array, points: Points, weighted: Array | None = None
) -> Float[Array, "points #n"]:
    """The squared norms of columns that stand for each point, or each point's coupled outputs.

    `weighted` is their product with the matrix that defines the norm.
    """
    squares = jnp.sum(columns * (columns if weighted is None else weighted), axis=1)
    return squares.T.reshape(len(points), -1)


def with_unresolved_draw(expansion: Expansion, transform: Stack, normals: Normals) -> Expansion:
    """Add a draw from the prior, less its projection on the features that `transform` whitens."""
    centres = expansion.centres
    kernel = beyond_centres(expansion.kernel, centres, normals)
    weights = normals(*expansion.coefficients.shape)
    overlap = kernel.features(centres[:1], centres).inner @ weights
    return replace(
        expansion,
        coefficients=expansion.coefficients - transform @ (transform.mT @ overlap),
        added=(*expansion.added, Expansion(kernel, centres, weights, True)),
    )
