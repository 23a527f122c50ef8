"""Estimating the states under a given field."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._data import Trajectories
from .._kernels import Points
from .._models import Field, runge_kutta_step
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, compiled, is_traced, replace
from .._numerics.widen import has_float64
from .._solvers import SEGMENT_ROWS, LinearProblem, Noise
from .._stencils import CentredAdams
from .._windows import Chain
from .grid import Grid, States
from .linearised import (
    Linearised,
    entry_variance,
    equation_slack,
    grid_windows,
    jacobians,
    nodes_at,
)
from .refine import check_match, grid_for

_SMOOTHING_STEPS = 60
_SMOOTHING_SHARE = 0.6  # Of each step; whole ones can cycle.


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
def _smooth(
    data: Trajectories, field: Field, noise: Noise | None, budget: int | None
) -> tuple[Array, Array]:
    field, noise = as_dtype((field, noise or field.noise), data.xs.dtype)
    scale, eps = field.scale, jnp.finfo(data.xs.dtype).eps
    noise = noise or Noise(scale / 100)
    noise.check_states(len(scale))
    stencil = CentredAdams(4 if data.input_mode == "held" else 6)
    grid, keep = grid_for(data, field, stencil, 4 if budget is None else budget)
    windows = grid_windows(grid, stencil)
    step = jnp.mean(windows.steps, where=windows.valid)

    def advance(states: States, ease: Array) -> tuple[States, None]:
        # Extra process noise at first lets a poor start reach the right path.
        process = jnp.sqrt(noise.process**2 + (ease * scale) ** 2 / step)
        least = jnp.maximum(noise.measurement, eps**0.45 * scale)
        eased = replace(noise, log_process=jnp.log(process), log_measurement=jnp.log(least))
        slopes = jacobians(field.free_rates, nodes_at(windows, states))
        variance, _ = entry_variance(grid, states, eased, scale)
        slack = equation_slack(windows, states, field.free_rates, eased)
        local = Linearised.about(
            grid, windows, states, slopes, field.free_rates, variance, eased, slack
        )
        return states + _SMOOTHING_SHARE * (
            local.states(_noise_solved(local.problem)) - states
        ), None

    easing = jnp.geomspace(0.03, eps**0.5, _SMOOTHING_STEPS, dtype=scale.dtype)
    states, _ = lax.scan(advance, _observer_path(grid, field), easing)
    xs = jnp.zeros((data.present.size, len(scale)), scale.dtype).at[keep].set(states[grid.position])
    status = first_failure(
        data.status,
        field.status,
        windows.status,
        failure_unless(jnp.isfinite(states).all(), Status.NOT_CONVERGED),
    )
    xs = xs.reshape(*data.present.shape, -1)
    return jnp.where(data.present[..., None], xs, jnp.nan), status


def _noise_solved(problem: LinearProblem) -> Array:
    """`C⁻¹ labels`."""

    def solved(segment: LinearProblem) -> Array:
        whiten = segment.whitener(coupled=True)
        return whiten.transposed(whiten(segment.stacked_labels(1, coupled=True)))

    duals = lax.map(solved, problem.split(min(len(problem.labels), SEGMENT_ROWS)))
    return duals.reshape(-1, problem.labels.shape[1])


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
