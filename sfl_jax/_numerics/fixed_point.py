"""Fixed points, differentiated implicitly and without host callbacks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_SMALLEST_STEP = 1 / 16


def _iterate(update: Callable[[Array], Array], start: Array, limit: Array, steps: int) -> Any:
    """Move towards `update`, by a share that halves whenever the last move is undone."""

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, _, size, _, count = state
        return (size > limit) & (count < steps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, previous, _, share, count = state
        move = update(x) - x
        overshot = jnp.vdot(move, previous) < -0.3 * jnp.vdot(previous, previous)
        share = jnp.clip(share * jnp.where(overshot, 0.5, 1.25), _SMALLEST_STEP, 1)
        return x + share * move, move, _rms(move), share, count + 1

    size, share = jnp.asarray([jnp.inf, 0.4], start.dtype)
    state = (start, jnp.zeros_like(start), size, share, jnp.zeros((), jnp.int32))
    x, _, size, _, _ = lax.while_loop(unfinished, advance, state)
    return x, size


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x**2))


def fixed_point(
    update: Callable[[Array], Array], start: Array, tolerance: float, steps: int
) -> tuple[Array, Array]:
    """`x = update(x)` for entries of order one, and the RMS size of the last move."""

    def solve_linear(matvec: Callable[[Array], Array], rhs: Array) -> Array:
        # The residual's slope is that of `update` less the identity, so it contracts as fast.
        return _iterate(lambda v: v + matvec(v) - rhs, -rhs, tolerance * _rms(rhs), steps)[0]

    return lax.custom_root(
        lambda x: update(x) - x,
        lax.stop_gradient(start),
        lambda residual, x: _iterate(lambda x: x + residual(x), x, jnp.asarray(tolerance), steps),
        lambda slope, rhs: lax.custom_linear_solve(slope, rhs, solve_linear, solve_linear),
        has_aux=True,
    )
