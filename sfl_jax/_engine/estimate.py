"""Steps to convergence inside one compiled program, differentiated implicitly."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from .._kernels import Weights
from .._numerics.fixed_point import at_fixed_point
from .._numerics.trees import constant, replace
from .problem import Problem, Segment, State
from .step import step

# Extra noise, as a share of the scale. It lets a poor start reach the right path, and is lowered
# quickly once the steps are shorter than `_NEAR` of the scale.
_FIRST_EXTRA, _LEAST_EXTRA, _NEAR = 0.03, 1e-4, 0.01
_FAST_FALL, _SLOW_FALL = 0.03, 0.7
# A step that promises fewer nats than this would change nothing that the data can tell.
_NEGLIGIBLE = 0.01


class _Progress(NamedTuple):
    state: State
    extra: Float[Array, ""]
    move: Float[Array, ""]
    is_settled: Bool[Array, ""]
    is_done: Bool[Array, ""]
    count: Array


def estimate(
    problem: Problem, segments: Segment, states: Array, weights: Weights | None, max_steps: int
) -> tuple[State, Bool[Array, ""]]:
    """The minimum of the objective from this start, and whether it was reached."""
    eps, scale = float(jnp.finfo(states.dtype).eps), lax.stop_gradient(problem.scale)[None, None]
    start = State(states, weights)
    end = _descend(*constant((problem, segments, start)), max_steps)
    found, unravel = ravel_pytree((end.state.states / scale, end.state.weights))

    def as_state(vector: Array) -> State:
        states, weights = unravel(vector)
        return State(states * scale, weights)

    def update(vector: Array) -> Array:
        states, weights = step(problem, segments, as_state(vector), search=False).state
        return ravel_pytree((states / scale, weights))[0]

    return as_state(at_fixed_point(update, found, eps**0.62, max_steps)), end.is_settled


def _descend(problem: Problem, segments: Segment, start: State, max_steps: int) -> _Progress:
    eps = float(jnp.finfo(start.states.dtype).eps)

    def advance(now: _Progress) -> _Progress:
        result = step(_with_extra_noise(problem, segments, now.extra), segments, now.state)
        move, is_last = result.move, now.extra == 0
        is_settled = is_last & ((move < eps ** (1 / 3)) | (jnp.abs(result.promise) < _NEGLIGIBLE))
        # Derivatives need all the digits, but rounding may keep the steps from ever getting there.
        is_done = is_settled & ((move < eps**0.62) | (move > 0.95 * now.move))
        is_done |= is_last & (result.share == 0)
        extra = now.extra * jnp.where(move < _NEAR, _FAST_FALL, _SLOW_FALL)
        extra = jnp.where(extra < _LEAST_EXTRA, 0, extra)
        move = jnp.where(is_last | jnp.isnan(move), move, jnp.inf)
        return _Progress(result.state, extra, move, is_settled, is_done, now.count + 1)

    extra, move = jnp.asarray([_FIRST_EXTRA, jnp.inf], start.states.dtype)
    no = jnp.zeros((), bool)
    return lax.while_loop(
        lambda now: ~now.is_done & ~jnp.isnan(now.move) & (now.count < max_steps),
        advance,
        _Progress(start, extra, move, no, no, jnp.zeros((), jnp.int32)),
    )


def _with_extra_noise(problem: Problem, segments: Segment, share: Array) -> Problem:
    noise, windows, grid = problem.noise, segments.windows, segments.grid
    usual_step = jnp.mean(windows.steps, where=windows.valid)
    measured = problem.scale
    if problem.observe is not None:
        measured = jnp.nan_to_num(jnp.std(grid.measured, axis=(0, 1), where=grid.counts > 0))

    def raised(level: Array | float, extra: Array) -> Array:
        least = float(jnp.finfo(share.dtype).tiny) ** 0.5
        return jnp.log(jnp.maximum(level**2 + (share * extra) ** 2, least)) / 2

    noise = replace(
        noise,
        log_measurement=raised(noise.measurement, measured),
        log_process=raised(noise.process, problem.scale / jnp.sqrt(usual_step)),
    )
    return replace(problem, noise=noise)
