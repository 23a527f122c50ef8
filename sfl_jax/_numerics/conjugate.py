"""Preconditioned conjugate gradients, on many right-hand sides at once."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .trees import precise

Columns = Float[Array, "groups size columns"]
Operator = Callable[[Columns], Columns]


def _dots(a: Columns, b: Columns) -> Float[Array, "groups 1 columns"]:
    return jnp.sum(a * b, axis=1, keepdims=True)


def descend(
    times: Operator, precondition: Operator, rhs: Columns, tolerance: float, steps: int
) -> tuple[Columns, Bool[Array, ""]]:
    """The solution, and whether every residual fell to `tolerance` of its start.

    Residuals are measured in the preconditioner's norm, which does not depend on units.
    """
    # Columns of any size then neither overflow nor underflow when squared.
    size = jnp.maximum(jnp.abs(rhs).max(axis=1, keepdims=True), jnp.finfo(rhs.dtype).tiny)
    rhs = rhs / size
    direction = precondition(rhs)
    energy = _dots(rhs, direction)
    limit = tolerance**2 * energy

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, energy, count = state
        active, image = energy > limit, times(direction)
        length = jnp.where(active, energy / _dots(direction, image), 0)
        residual = residual - length * image
        guess = precondition(residual)
        left = _dots(residual, guess)
        following = guess + jnp.where(active, left / energy, 0) * direction
        return solution + length * direction, residual, following, left, count + 1

    solution, _, _, energy, _ = lax.while_loop(
        lambda state: jnp.any(state[3] > limit) & (state[4] < steps),
        advance,
        (jnp.zeros_like(rhs), rhs, direction, energy, jnp.zeros((), jnp.int32)),
    )
    return solution * size, jnp.all(jnp.abs(energy) <= limit)


def converged_solve(
    times: Operator, precondition: Operator, rhs: Columns, tolerance: float, steps: int
) -> Columns:
    """Differentiated implicitly. NaN unless it converges, because the derivative assumes so."""

    @precise
    def solve(times: Operator, rhs: Columns) -> Columns:
        solution, converged = descend(times, precondition, rhs, tolerance, steps)
        return jnp.where(converged, solution, jnp.nan)

    return lax.custom_linear_solve(precise(times), rhs, solve, symmetric=True)
