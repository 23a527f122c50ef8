"""BFGS inside a compiled program. One loop holds its line search too, so it compiles quickly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Vector = Float[Array, " size"]

_MOST_REFUSALS = 6


class Minimum(NamedTuple):
    """Attributes:
    inverse: An estimate of the inverse Hessian, from which a similar search can start.
    extra: What else the objective gave at `point`.
    """

    point: Vector
    value: Float[Array, ""]
    gradient: Vector
    inverse: Float[Array, "size size"]
    extra: Any

    @property
    def promise(self) -> Float[Array, ""]:
        """The fall that a further step expects."""
        return self.gradient @ self.inverse @ self.gradient / 2


def minimise(
    objective: Callable[[Vector], tuple[Array, Any]],
    start: Minimum,
    radius: Array | float,
    tolerance: Array | float,
    rounding: Array | float,
    evaluations: int,
) -> tuple[Minimum, Array]:
    """The best point found, and the fall that the first step promised.

    Args:
        start: Its `point`, and its `inverse`, which is zero if nothing is known.
        radius: The search ends once a coordinate has moved this far.
        tolerance: It also ends when a step promises less than this share of the first.
        rounding: A rise of the objective that may be rounding error.
    """

    def advance(now: tuple[Any, ...]) -> tuple[Any, ...]:
        best, move, first, refusals, count = now
        (value, extra), gradient = jax.value_and_grad(objective, has_aux=True)(best.point + move)
        is_finite, is_first = jnp.isfinite(value) & jnp.isfinite(gradient).all(), count == 0
        # Without any curvature yet, each coordinate steps by about half the radius.
        guess = jnp.diag(1 / (1 + 2 * jnp.abs(gradient) / radius))
        inverse = jnp.where(best.inverse.any(), best.inverse, guess)
        inverse = _updated(inverse, move, jnp.where(is_finite, gradient - best.gradient, 0))
        expected, rise = move @ best.gradient, value - best.value
        # Where values are too close to compare, the slopes at both ends still tell.
        rise = jnp.where(jnp.abs(rise) < rounding, (expected + move @ gradient) / 2, rise)
        is_kept = is_first | (is_finite & (rise < 1e-4 * expected))
        trial = Minimum(best.point + move, value, gradient, inverse, extra)
        best = jax.tree.map(lambda a, b: jnp.where(is_kept, a, b), trial, best)
        best = best._replace(inverse=inverse)
        longest = jnp.where(is_kept, radius, jnp.abs(move).max() / 3)
        move = -inverse @ best.gradient
        move *= longest / jnp.maximum(jnp.abs(move).max(), longest)
        first = jnp.where(is_first, best.promise, first)
        return best, move, first, jnp.where(is_kept, 0, refusals + 1), count + 1

    def unfinished(now: tuple[Any, ...]) -> Array:
        best, _, first, refusals, count = now
        is_inside = jnp.abs(best.point - start.point).max() < radius
        has_room = (refusals < _MOST_REFUSALS) & (count < evaluations) & is_inside
        return (count == 0) | (has_room & (best.promise > tolerance * first))

    zero = jnp.zeros((), jnp.int32)
    now = start, jnp.zeros_like(start.point), jnp.zeros_like(start.value), zero, zero
    best, _, first, _, _ = lax.while_loop(unfinished, advance, now)
    return best, first


def _updated(inverse: Array, move: Vector, change: Vector) -> Array:
    """Unchanged unless the objective curves upwards along the move."""
    curvature, image = move @ change, inverse @ change
    is_sound = curvature > 1e-6 * change @ image + jnp.finfo(move.dtype).tiny ** 0.5
    move = jnp.where(is_sound, move / jnp.where(is_sound, curvature, 1), 0)
    cross = jnp.outer(move, image)
    return inverse - cross - cross.T + (curvature + change @ image) * jnp.outer(move, move)
