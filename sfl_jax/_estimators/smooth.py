"""Estimating the states under a given field."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._data import Trajectories
from .._kernels import Points
from .._models import Field, runge_kutta_step
from .._numerics.compiling import compiled
from .._numerics.device import has_float64
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.streaming import fold
from .._numerics.trees import as_dtype, is_traced, replace
from .._solvers import SEGMENT_ROWS, Noise
from .._stencils import CentredAdams
from .._windows import Chain
from .grid import Grid, States
from .linearised import (
    Linearised,
    entry_variance,
    grid_windows,
    slopes_and_slack,
)
from .refine import check_match, grid_for
from .separated import LOOSENESS, MOST_COUPLED_STATES, Separated

_MOST_STEPS = 60
_FIRST_EASE = 0.03
# Moves below this share of the scale are taken whole. Larger ones could cycle.
_NEAR, _FAR_SHARE = 0.02, 0.6


def smooth(
    model: Field,
    data: Trajectories,
    *,
    noise: Noise | None = None,
    nodes_per_sample: int | None = None,
) -> Trajectories:
    """The most probable path through `data` under a model: every state at every time.

    It removes noise, fills missing entries, and supplies the velocities and hidden states that a
    rollout needs at its start.

    Args:
        model: From `fit` or `solve`.
        data: The measurements. Columns left out at the end count as unmeasured.
        noise: By default the model's own or, if it has none, 1% of each state's size.
        nodes_per_sample: As in `refine`; 4 by default.
    """
    check_match(model, data)
    wide = not is_traced((model, data, noise)) and has_float64()
    with jax.enable_x64(wide or jax.dtypes.canonicalize_dtype(float) == np.float64):
        precise_data = as_dtype(data, np.float64) if wide else data
        xs, status = _smooth(precise_data, model.widened(), noise, nodes_per_sample)
        xs = np.asarray(xs, data.xs.dtype) if wide else xs
    raise_on_failure(status)
    return replace(data, xs=xs, status=status, state_names=model.state_names)


@compiled
@isolated
def _smooth(
    data: Trajectories, field: Field, noise: Noise | None, budget: int | None
) -> tuple[Array, Array]:
    field, noise = as_dtype((field, noise or field.noise), data.xs.dtype)
    noise = noise or Noise(field.scale / 100)
    noise.check_states(len(field.scale))
    stencil = CentredAdams(4 if data.input_mode == "held" else 6)
    grid, keep = grid_for(data, field, stencil, 4 if budget is None else budget)
    started = replace(grid, chain=replace(grid.chain, xs=_observer_path(grid, field)))
    segments = started.segments(min(len(grid.measured), SEGMENT_ROWS))
    equations, states = fold(_smoothed_segment, (field, noise, stencil), segments)
    states = states.reshape(-1, len(field.scale))[grid.position]
    xs = jnp.zeros((data.present.size, len(field.scale)), states.dtype).at[keep].set(states)
    status = first_failure(
        data.status,
        field.status,
        failure_unless(equations > 0, Status.NO_WINDOWS),
        failure_unless(jnp.isfinite(states).all(), Status.NOT_CONVERGED),
    )
    xs = xs.reshape(*data.present.shape, -1)
    return jnp.where(data.present[..., None], xs, jnp.nan), status


def _smoothed_segment(given: tuple[Field, Noise, CentredAdams], grid: Grid) -> tuple[Array, States]:
    field, noise, stencil = given
    windows, scale, eps = grid_windows(grid, stencil), field.scale, jnp.finfo(field.scale.dtype).eps
    step = jnp.sum(windows.steps * windows.valid) / jnp.maximum(windows.count, 1) + ~windows.ok
    coupled, last_ease = len(scale) <= MOST_COUPLED_STATES, float(eps) ** 0.5

    def advance(states: States, ease: Array, size: Array) -> tuple[States, Array, Array]:
        # Extra process noise at first lets a poor start reach the right path.
        process = jnp.sqrt(noise.process**2 + (ease * scale) ** 2 / step)
        least = jnp.maximum(noise.measurement, eps**0.45 * scale)
        eased = replace(noise, log_process=jnp.log(process), log_measurement=jnp.log(least))
        slopes, slack = slopes_and_slack(windows, states, field.free_rates, eased)
        variance, _ = entry_variance(grid, states, eased, scale, None if coupled else LOOSENESS)
        arguments = grid, windows, states, slopes, field.free_rates, variance, eased, slack
        local = Linearised.about(*arguments) if coupled else Separated.about(*arguments, scale)
        move = local.smoothed(0 * local.windows.nodes.x, local.problem.whitener(coupled)) - states
        size = lax.stop_gradient(jnp.max(jnp.abs(move) / scale))
        is_near = size < _NEAR
        following = ease * jnp.where(is_near, 0.1, (last_ease / _FIRST_EASE) ** (1 / _MOST_STEPS))
        states = states + jnp.where(is_near, 1, _FAR_SHARE) * move
        return states, jnp.maximum(following, last_ease), size

    def unless_settled(state: tuple[States, Array, Array], _: None) -> tuple[Any, None]:
        is_settled = (state[1] <= last_ease) & (state[2] < eps**0.4)
        return lax.cond(is_settled, lambda *same: same, advance, *state), None

    start = (grid.chain.xs, *jnp.asarray([_FIRST_EASE, 1], scale.dtype))
    return windows.count, lax.scan(unless_settled, start, length=_MOST_STEPS)[0][0]


def _observer_path(grid: Grid, field: Field) -> States:
    """Follow the field from each measurement to the next: a better start than straight lines."""
    chain: Chain = grid.chain
    centres = field.expansion.centres.x
    low, high = centres.min(axis=0), centres.max(axis=0)

    def advance(predicted: Array, k: Array) -> tuple[Array, Array]:
        follows = chain.linked[k - 1] & jnp.isfinite(predicted)
        x = jnp.where(follows, jnp.clip(predicted, 2 * low - high, 2 * high - low), chain.xs[k])
        x = jnp.where(grid.counts[k] > 0, grid.measured[k], x)

        def rate(_: Array, x: Array) -> Array:
            return field.free_rates(Points(x[None], chain.us[k, None]))[0]

        return runge_kutta_step(rate, jnp.zeros_like(x[0]), x, chain.steps[k]), x

    return lax.stop_gradient(lax.scan(advance, chain.xs[0], jnp.arange(len(chain.xs)))[1])
