"""Raising the evidence inside one compiled program, differentiated implicitly.

Each round settles the states and the weights, and then raises the evidence of that linearisation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from .._numerics.fixed_point import at_fixed_point, searched
from .._numerics.quasi_newton import Minimum, Vector, minimise
from .._numerics.trees import trainable
from .estimate import FIRST_EXTRA, NEGLIGIBLE, descend, tolerance
from .evidence import Hyperparameters, linear_evidence, points_of
from .problem import Point, Problem, Segment, State
from .step import step

# The prior deviation about the start: of a logarithm, and of an array of `known` over its size.
_DEVIATION = 4.0
# A linearisation is trusted this far, in prior deviations, and for this share of what it promises.
_RADIUS, _LEFT_OVER = 0.5, 1e-3
_MOST_EVALUATIONS, _MOST_ROUNDS = 30, 40
# The search keeps a matrix of this size squared.
_MOST_TUNED = 4096


class _Round(NamedTuple):
    """Attributes:
    move: Of the hyperparameters in the last round, and `promise` what its first step expected.
    """

    state: State
    best: Minimum
    move: Vector
    share: Float[Array, ""]
    promise: Float[Array, ""]
    is_settled: Bool[Array, ""]
    is_done: Bool[Array, ""]
    count: Array


def tuned(
    problem: Problem, segments: Segment, start: State, max_steps: int
) -> tuple[Problem, State, Bool[Array, ""]]:
    """The problem with tuned hyperparameters, its minimum, and whether both were reached."""
    end = searched(_search, problem, segments, start, max_steps)
    (moved, _), scale = _coordinates(problem), lax.stop_gradient(problem.scale)[None, None]
    found, unravel = ravel_pytree((end.state.states / scale, end.state.weights, end.best.point))
    inverse = lax.stop_gradient(end.best.inverse)

    def parts(vector: Array) -> tuple[Problem, State, Vector]:
        states, weights, offsets = unravel(vector)
        return moved(offsets), State(states * scale, weights), offsets

    def update(vector: Array) -> Array:
        now, state, offsets = parts(vector)
        points = points_of(now, segments, state)
        slope, _ = jax.grad(_objective(moved, segments, points), has_aux=True)(offsets)
        states, weights = step(now, segments, state, search=False).state
        return ravel_pytree((states / scale, weights, offsets - inverse @ slope))[0]

    # The estimated Hessian may be off in every direction, and the solve has to mend each.
    memory = min(2 * len(inverse), 64) + 16
    found = at_fixed_point(update, found, tolerance(found.dtype), max_steps, memory)
    return *parts(found)[:2], end.is_settled


def _coordinates(problem: Problem) -> tuple[Callable[[Vector], Problem], Vector]:
    """The problem as a function of offsets in prior deviations, and the offsets of its start."""
    hyper = Hyperparameters.of(problem)
    free, rest = eqx.partition(hyper, trainable(hyper))

    def size(array: Array) -> Array:
        squares = jnp.mean(array**2)
        return jnp.full_like(array, jnp.sqrt(jnp.where(squares > 0, squares, 1)))

    logs = jax.tree.map(jnp.ones_like, (free.kernel, free.noise))
    units = _DEVIATION * ravel_pytree((logs, jax.tree.map(size, free.known)))[0]
    start, unravel = ravel_pytree(free)
    if len(start) > _MOST_TUNED:
        raise ValueError(
            f"`tune=True` moves up to {_MOST_TUNED} numbers, and this model has {len(start)}. "
            "Train a large `known` on `sfl.neg_log_likelihood`, or hold its arrays by passing it "
            "as `lambda x: known(x)`."
        )

    def moved(offsets: Vector) -> Problem:
        return eqx.combine(unravel(start + units * offsets), rest).put_in(problem)

    return moved, jnp.zeros_like(start)


def _objective(
    moved: Callable[[Vector], Problem], segments: Segment, points: Point
) -> Callable[[Vector], tuple[Array, Any]]:
    def objective(offsets: Vector) -> tuple[Array, Any]:
        value, weights = linear_evidence(moved(offsets), segments, points)
        return value + offsets @ offsets / 2, weights

    return objective


def _search(problem: Problem, segments: Segment, start: State, max_steps: int) -> _Round:
    moved, origin = _coordinates(problem)
    terms = segments.grid.counts.sum()
    rounding = float(jnp.finfo(origin.dtype).eps) ** 0.4 * terms

    def advance(now: _Round) -> _Round:
        current, extra = moved(now.best.point), jnp.where(now.count == 0, FIRST_EXTRA, 0)
        state, is_settled = descend(current, segments, now.state, max_steps, extra)
        objective = _objective(moved, segments, points_of(current, segments, state))
        limits = now.share * _RADIUS, _LEFT_OVER, rounding, _MOST_EVALUATIONS
        best, promise = minimise(objective, now.best, *limits)
        move = best.point - now.best.point
        is_settled &= promise < NEGLIGIBLE
        # Derivatives need all the digits, but rounding may keep the rounds from getting there.
        is_stuck = (promise >= now.promise) | (promise < tolerance(origin.dtype) ** 2)
        is_done = (is_settled & is_stuck) | ~jnp.isfinite(promise)
        # Two linearisations may each prefer the other's hyperparameters.
        is_undone = move @ now.move < -0.5 * now.move @ now.move
        share = jnp.minimum(now.share * jnp.where(is_undone, 0.5, 1.25), 1)
        # The weights that suit the new hyperparameters, since the basis changes with them.
        following = State(state.states, best.extra), best
        state, best = jax.tree.map(
            lambda a, b: jnp.where(is_done, a, b), (state, now.best), following
        )
        return _Round(state, best, move, share, promise, is_settled, is_done, now.count + 1)

    zero, one, infinity = jnp.asarray([0, 1, jnp.inf], origin.dtype)
    best = Minimum(origin, zero, origin, jnp.outer(origin, origin), start.weights)
    no, count = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    return lax.while_loop(
        lambda now: ~now.is_done & (now.count < _MOST_ROUNDS),
        advance,
        _Round(start, best, origin, one, infinity, no, no, count),
    )
