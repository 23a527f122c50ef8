"""Kernels of the distance between two points."""

import math
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.trees import ArrayLike, fixed, floating, log_positive, times
from .arrays import Points, Scales
from .base import per_output
from .coordinates import AbstractScaledKernel, Coords, chosen

# Up to here, differences fuse into one pass and lose no digits. Beyond, a matrix product wins.
_UNROLLED_DIMENSIONS = 12
_MANY_POINTS = 1024


def _by_coordinate(z: Float[Array, "*g points d"]) -> Float[Array, "*g d points"]:
    """XLA keeps the result of a product, but would redo a transposition for every pair."""
    if z.shape[-2] < _MANY_POINTS:
        return z.mT
    return jnp.matmul(jnp.eye(z.shape[-1], dtype=z.dtype), z.mT, precision="highest")


def squared_distances(
    a: Float[Array, "*g a d"], b: Float[Array, "*g b d"]
) -> Float[Array, "*g a b"]:
    if a.shape[-1] > _UNROLLED_DIMENSIONS:
        norms = jnp.sum(a**2, axis=-1)[..., None] + jnp.sum(b**2, axis=-1)[..., None, :]
        squares = norms - 2 * a @ b.mT
        return squares - lax.stop_gradient(jnp.minimum(squares, 0))
    a, b = _by_coordinate(a), _by_coordinate(b)
    gaps = (a[..., k, :, None] - b[..., k, None, :] for k in range(a.shape[-2]))
    return sum((gap**2 for gap in gaps), start=jnp.zeros((), a.dtype))


class _AbstractRadial(AbstractScaledKernel):
    def profile(self, squared: Array) -> Array:
        return jnp.exp(-squared / 2)

    def embed(self, z: Float[Array, "points d"]) -> Array:
        return self.per_lengthscale(z)

    def gram(self, a: Points, b: Points) -> Array:
        za, zb = self.select(a), self.select(b)
        origin = lax.stop_gradient(zb[:1])  # A large offset would cost digits when scaled.
        squared = squared_distances(self.embed(za - origin), self.embed(zb - origin))
        return times(per_output(self.variance), self.profile(squared))


class RBF(_AbstractRadial):
    """The Gaussian kernel, `variance * exp(-r² / 2)` with `r` in length scales.

    Args:
        lengthscale: One for all, one per coordinate, or shape `(outputs, coordinates)`.
        variance: One for all, or one per output.
        coords: Indices into the states followed by the inputs. By default, all of them.
    """

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, *, coords: Coords = None
    ):
        AbstractScaledKernel.__init__(self, lengthscale, variance, coords=coords)


class Matern(_AbstractRadial):
    """The Matérn kernel, for fields with `nu - 1/2` derivatives. `nu` is 0.5, 1.5, 2.5, ...

    The other arguments are those of `RBF`.
    """

    nu: float = eqx.field(static=True)

    def __init__(
        self,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        nu: float = 2.5,
        coords: Coords = None,
    ):
        if nu <= 0 or nu % 1 != 0.5:
            raise ValueError(f"`nu` must be one of 0.5, 1.5, 2.5, ..., got {nu}.")
        AbstractScaledKernel.__init__(self, lengthscale, variance, coords=coords)
        self.nu = float(nu)

    def profile(self, squared: Array) -> Array:
        nu, p, info = self.nu, int(self.nu), jnp.finfo(squared.dtype)
        # The root has no derivative at zero, but the kernel has: use its series there.
        near = squared < (info.eps ** (2 / 3) if p else info.eps**2)
        r = jnp.sqrt(2 * nu * jnp.where(near, 1, squared))
        weights = [2**k * math.comb(p, k) / math.perm(2 * p, k) for k in range(p, -1, -1)]
        closed = jnp.polyval(jnp.asarray(weights, r.dtype), r) * jnp.exp(-r)
        slope = -nu / (2 * (nu - 1)) if p >= 1 else 0.0
        curvature = nu**2 / (8 * (nu - 1) * (nu - 2)) if p >= 2 else 0.0
        return jnp.where(near, 1 + squared * (slope + curvature * squared), closed)


class Periodic(_AbstractRadial):
    """`variance * exp(-2 Σ sin²(π d / period) / lengthscale²)`, for angles.

    `period` is one number, or one per coordinate. It has a gradient, but it is structure:
    `trainable` and `fit` leave it alone. The other arguments are those of `RBF`.
    """

    period: Float[Array, "..."] = fixed()

    def __init__(
        self,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        period: ArrayLike = 2 * math.pi,
        coords: Coords = None,
    ):
        log_positive(period, "period")
        AbstractScaledKernel.__init__(self, lengthscale, variance, coords=coords)
        self.period = floating(period)

    def embed(self, z: Float[Array, "points d"]) -> Array:
        angle = 2 * math.pi * z / self.period.reshape(1, -1)
        circle = [self.per_lengthscale(jnp.cos(angle)), self.per_lengthscale(jnp.sin(angle))]
        return jnp.concatenate(circle, axis=-1)

    def scaled_to(self, scales: Scales) -> Self:
        spread = scales.spread[chosen(self.coords, len(scales.spread))]
        arc = np.minimum(2 * math.pi * spread / np.asarray(self.period), 1.0)
        return self.with_scales(1.5 * np.sqrt(len(arc)) * arc, scales.amplitude)
