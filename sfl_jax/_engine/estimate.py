"""Steps to convergence inside one compiled program, differentiated implicitly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from .._numerics.fixed_point import at_fixed_point, searched
from .._numerics.streaming import fold, length
from .._numerics.trees import replace
from .local import Shared
from .problem import Problem, Segment, State
from .step import side_by_side, step

# Extra noise, as a share of the scale. It lets a poor start reach the right path, and is lowered
# quickly once the steps are shorter than it, or than `_NEAR` of the scale.
FIRST_EXTRA, _LEAST_EXTRA, _NEAR = 0.03, 1e-4, 0.01
_FAST_FALL, _SLOW_FALL = 0.03, 0.7
# A step that promises fewer nats than this would change nothing that the data can tell.
NEGLIGIBLE = 0.01


class _Progress(NamedTuple):
    state: State
    extra: Float[Array, ""]
    move: Float[Array, ""]
    is_settled: Bool[Array, ""]
    is_done: Bool[Array, ""]
    count: Array


def tolerance(dtype: Any) -> float:
    """A move, over its scale, that is too small to matter even to a derivative."""
    return float(jnp.finfo(dtype).eps) ** 0.58


def estimate(
    problem: Problem, segments: Segment, start: State, max_steps: int
) -> tuple[State, Bool[Array, ""]]:
    """The minimum of the objective from this start, and whether it was reached."""
    end, is_settled = searched(descend, problem, segments, start, max_steps)
    scale = lax.stop_gradient(problem.scale)[None, None]
    found, unravel = ravel_pytree((end.states / scale, end.weights))

    def as_state(vector: Array) -> State:
        states, weights = unravel(vector)
        return State(states * scale, weights)

    def update(vector: Array) -> Array:
        states, weights = step(problem, segments, as_state(vector), search=False).state
        return ravel_pytree((states / scale, weights))[0]

    return as_state(at_fixed_point(update, found, tolerance(found.dtype), max_steps)), is_settled


def descend(
    problem: Problem, segments: Segment, start: State, max_steps: int, extra: Any = FIRST_EXTRA
) -> tuple[State, Bool[Array, ""]]:
    """Like `estimate`, without the derivative."""
    given = problem, _extra_units(problem, segments), extra, max_steps
    if start.weights is not None or length(segments) == 1:
        end = _steps(segments, start, *given)
        return end.state, end.is_settled
    # With no weights to share, each segment stays in the cache until its own last step.
    pieces = segments, start.states
    failures, states = fold(_alone, given, pieces, side_by_side(Shared.of(problem, None), pieces))
    return State(states, None), failures == 0


def _alone(given: Any, piece: tuple[Segment, Array]) -> tuple[Array, Array]:
    segments, states = jax.tree.map(lambda x: x[None], piece)
    end = _steps(segments, State(states, None), *given)
    return (~end.is_settled).astype(int), end.state.states[0]


def _steps(
    segments: Segment, start: State, problem: Problem, units: Any, extra: Any, max_steps: int
) -> _Progress:
    dtype = start.states.dtype
    small = float(jnp.finfo(dtype).eps) ** (1 / 3)

    def advance(now: _Progress) -> _Progress:
        result = step(_with_extra_noise(problem, units, now.extra), segments, now.state)
        move, is_last = result.move, now.extra == 0
        is_settled = is_last & ((move < small) | (jnp.abs(result.promise) < NEGLIGIBLE))
        # Derivatives need all the digits, but rounding may keep the steps from ever getting there.
        rate = jnp.where(jnp.isfinite(now.move), move / now.move, 0.9)
        is_done = is_settled & ~((rate * move > tolerance(dtype)) & (rate < 0.95))
        is_done |= is_last & (result.share == 0)
        extra = now.extra * jnp.where(move < jnp.maximum(now.extra, _NEAR), _FAST_FALL, _SLOW_FALL)
        extra = jnp.where(extra < _LEAST_EXTRA, 0, extra)
        move = jnp.where(is_last | jnp.isnan(move), move, jnp.inf)
        return _Progress(result.state, extra, move, is_settled, is_done, now.count + 1)

    extra, move = jnp.asarray([extra, jnp.inf], dtype)
    is_empty = ~segments.windows.valid.any()
    return lax.while_loop(
        lambda now: ~now.is_done & ~jnp.isnan(now.move) & (now.count < max_steps),
        advance,
        _Progress(start, extra, move, is_empty, is_empty, jnp.zeros((), jnp.int32)),
    )


def _extra_units(problem: Problem, segments: Segment) -> tuple[Array, Array]:
    """The levels of measurement and process noise that each equal one scale for each node."""
    windows, grid, measured = segments.windows, segments.grid, problem.scale
    if problem.observe is not None:
        measured = jnp.nan_to_num(jnp.std(grid.measured, axis=(0, 1), where=grid.counts > 0))
    return measured, problem.scale / jnp.sqrt(jnp.mean(windows.steps, where=windows.valid))


def _with_extra_noise(problem: Problem, units: tuple[Array, Array], share: Array) -> Problem:
    def raised(level: Array | float, unit: Array) -> Array:
        least = float(jnp.finfo(share.dtype).tiny) ** 0.5
        return jnp.log(jnp.maximum(level**2 + (share * unit) ** 2, least)) / 2

    noise = replace(
        problem.noise,
        log_measurement=raised(problem.noise.measurement, units[0]),
        log_process=raised(problem.noise.process, units[1]),
    )
    return replace(problem, noise=noise)
