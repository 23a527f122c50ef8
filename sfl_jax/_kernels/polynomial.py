import itertools
import math
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.trees import ArrayLike, fixed, floating, replace, require_count, times
from .arrays import Features, Points, Scales
from .base import per_output
from .coordinates import AbstractScaledKernel, Coords, chosen

_MOST_MONOMIALS = 512


def monomial_factors(dimension: int, degree: int) -> np.ndarray:
    """One row per monomial, lowest degree first: `degree` indices into `[1, z_0, z_1, ...]`."""
    rows = list(itertools.combinations_with_replacement(range(dimension + 1), degree))
    return np.array(rows, int).reshape(len(rows), degree)


def monomials(z: Float[Array, "*batch d"], factors: np.ndarray) -> Float[Array, "*batch terms"]:
    with_one = jnp.concatenate([jnp.ones_like(z[..., :1]), z], axis=-1)
    values = jnp.ones((*z.shape[:-1], len(factors)), z.dtype)
    for column in factors.T:
        values = values * with_one[..., column]
    return values


class Polynomial(AbstractScaledKernel):
    """`variance * (1 + a · b)^degree`, with `a = (z - centre) / lengthscale`.

    Degree 0 is a constant and degree 1 is affine. The other arguments are those of `RBF`.
    """

    degree: int = eqx.field(static=True)
    centre: Float[Array, "..."] = fixed()

    def __init__(
        self,
        degree: int = 2,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        centre: ArrayLike = 0.0,
        coords: Coords = None,
    ):
        require_count(degree, "degree", 0)
        super().__init__(lengthscale, variance, coords=coords)
        self.degree = degree
        self.centre = floating(centre)

    def _centred(self, points: Points) -> Float[Array, "points d"]:
        return self.select(points) - self.centre.reshape(1, -1)

    def embed(self, points: Points) -> Float[Array, "*outputs points d"]:
        return self.per_lengthscale(self._centred(points))

    def gram(self, a: Points, b: Points) -> Array:
        return times(
            per_output(self.variance), (1 + self.embed(a) @ self.embed(b).mT) ** self.degree
        )

    def features(self, points: Points, centres: Points) -> Features:
        if not self.is_finite(points.x.shape[1], points.u.shape[1]):
            return super().features(points, centres)
        z = self._centred(points)
        factors = monomial_factors(z.shape[-1], self.degree)
        # The outputs share one set of monomials, in units that keep them from overflowing.
        inverse = self.per_lengthscale(jnp.ones((1, z.shape[1]), z.dtype))
        usual = lax.stop_gradient(inverse.reshape(-1, z.shape[1]).mean(axis=0))
        orderings = [
            math.factorial(self.degree) / math.prod(map(math.factorial, np.bincount(row)))
            for row in factors
        ]
        sizes = times(
            monomials(times(inverse, 1 / usual), factors), np.sqrt(orderings).astype(z.dtype)
        )
        sizes = times(per_output(jnp.exp(self.log_variance / 2)), sizes)
        return Features.of(times(sizes, monomials(z * usual[None], factors)))

    def is_finite(self, states: int, inputs: int) -> bool:
        dimension = len(chosen(self.coords, states + inputs))
        return math.comb(dimension + self.degree, dimension) <= _MOST_MONOMIALS

    def input_degree(self, states: int, inputs: int) -> float:
        return self.degree if self.reads_inputs(states, inputs) else 0

    def scaled_to(self, scales: Scales) -> Self:
        centre = scales.centre[chosen(self.coords, len(scales.centre))]
        return replace(super().scaled_to(scales), centre=floating(centre))
