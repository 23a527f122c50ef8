"""Fixed points, differentiated implicitly and without host callbacks."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from . import device
from .trees import constant, precise

T = TypeVar("T")


def searched(search: Callable[..., T], *args: Any) -> T:
    """`search(*args)`, without derivatives. Under `vmap` on a CPU, the members take turns.

    In step with each other, all would run as long as the slowest, and none would fit in the cache.
    """
    # This makes arguments of whatever a user's function closes over.
    closure = eqx.filter_closure_convert(eqx.filter_jit(lambda: search(*constant(args))))
    arrays, rest = eqx.partition(constant(closure), eqx.is_array)

    def run(arrays: Any) -> T:
        return eqx.combine(arrays, rest)()

    return (sequential_vmap(run) if device.platform() == "cpu" else run)(arrays)


@precise
def _least_residual(
    times: Callable[[Array], Array], rhs: Array, tolerance: float, steps: int, memory: int
) -> Array:
    """Solve by generalised conjugate residuals, which remember the last `memory` directions."""
    # Squares then neither overflow nor underflow.
    size = jnp.maximum(jnp.abs(rhs).max(), jnp.finfo(rhs.dtype).tiny)
    rhs = rhs / size

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[1] @ state[1] > tolerance**2 * (rhs @ rhs)) & (state[3] < steps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, earlier, count = state
        pair = jnp.stack([residual, times(residual)])  # A direction and its image.
        for _ in range(2):  # One pass would leave rounding errors of the size that it removes.
            pair -= jnp.tensordot(earlier[:, 1] @ pair[1], earlier, 1)
        pair /= jnp.maximum(jnp.linalg.norm(pair[1]), jnp.finfo(rhs.dtype).tiny ** 0.5)
        move = (pair[1] @ residual) * pair
        return x + move[0], residual - move[1], earlier.at[count % memory].set(pair), count + 1

    earlier = jnp.zeros((memory, 2, len(rhs)), rhs.dtype)
    start = jnp.zeros_like(rhs), rhs, earlier, jnp.zeros((), jnp.int32)
    x, residual, _, _ = lax.while_loop(unfinished, advance, start)
    return size * (x + residual)


def at_fixed_point(
    update: Callable[[Array], Array], found: Array, tolerance: float, steps: int, memory: int = 4
) -> Array:
    """`found`, which solves `x = update(x)`, with the derivative of that solution.

    Args:
        memory: About how many directions `update` fails to contract quickly.
    """
    # Unlike `lax.custom_root`, this traces the derivative only if someone asks for it.
    closure = eqx.filter_closure_convert(update, found)
    return _solution(closure, lax.stop_gradient(found), limits=(tolerance, steps, memory))


@eqx.filter_custom_jvp
def _solution(update: Any, found: Array, *, limits: tuple[float, int, int]) -> Array:
    return found


@_solution.def_jvp
@precise
def _solution_jvp(primals: Any, tangents: Any, *, limits: tuple[float, int, int]) -> Any:
    x = _solution(*primals, limits=limits)
    update, change = primals[0], tangents[0]
    moved, still = eqx.partition(update, jax.tree.map(lambda _, t: t is not None, update, change))
    _, slope = jax.linearize(lambda moved, x: eqx.combine(moved, still)(x), moved, x)
    at_rest = jax.tree.map(jnp.zeros_like, moved)

    def solve(times: Callable[[Array], Array], rhs: Array) -> Array:
        return _least_residual(times, rhs, *limits)

    rhs = slope(change, jnp.zeros_like(x))
    return x, lax.custom_linear_solve(lambda v: v - slope(at_rest, v), rhs, solve, solve)
