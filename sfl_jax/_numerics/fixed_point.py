"""Fixed points, differentiated implicitly and without host callbacks."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .trees import precise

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

    size, share = jnp.asarray([jnp.inf, 1], start.dtype)
    state = (start, jnp.zeros_like(start), size, share, jnp.zeros((), jnp.int32))
    x, _, size, _, _ = lax.while_loop(unfinished, advance, state)
    return x, size


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x**2))


def at_fixed_point(
    update: Callable[[Array], Array], found: Array, tolerance: float, steps: int
) -> Array:
    """`found`, which solves `x = update(x)`, with the derivative of that solution."""
    # Unlike `lax.custom_root`, this traces the derivative only if someone asks for it.
    closure = eqx.filter_closure_convert(update, found)
    return _solution(closure, lax.stop_gradient(found), tolerance=tolerance, steps=steps)


@eqx.filter_custom_jvp
def _solution(update: Any, found: Array, *, tolerance: float, steps: int) -> Array:
    return found


@_solution.def_jvp
@precise
def _solution_jvp(primals: Any, tangents: Any, *, tolerance: float, steps: int) -> Any:
    x = _solution(*primals, tolerance=tolerance, steps=steps)
    update, change = primals[0], tangents[0]
    moved, still = eqx.partition(update, jax.tree.map(lambda _, t: t is not None, update, change))
    _, slope = jax.linearize(lambda moved, x: eqx.combine(moved, still)(x), moved, x)
    at_rest = jax.tree.map(jnp.zeros_like, moved)

    def solve(matvec: Callable[[Array], Array], rhs: Array) -> Array:
        # What `matvec` leaves of a vector is the slope of `update`, so this contracts as fast.
        return _iterate(lambda v: v - matvec(v) + rhs, rhs, tolerance * _rms(rhs), steps)[0]

    rhs = slope(change, jnp.zeros_like(x))
    return x, lax.custom_linear_solve(lambda v: v - slope(at_rest, v), rhs, solve, solve)
