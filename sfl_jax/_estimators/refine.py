"""Estimating the states together with the field, or under a given field."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._data import Trajectories
from .._filters import Tikhonov
from .._kernels import Points
from .._models import Field, runge_kutta_step
from .._numerics.fixed_point import fixed_point
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, compiled, is_traced, replace, require_count
from .._numerics.widen import has_float64
from .._solvers import SEGMENT_ROWS, LinearProblem, LowRank, Noise, Penalty
from .._stencils import AbstractStencil, CentredAdams
from .._windows import Chain, flatten
from .grid import Grid, States, fill_gaps, make_grid
from .linear import check_penalty, expect
from .linearised import (
    Linearised,
    entry_variance,
    equation_slack,
    grid_windows,
    jacobians,
    nodes_at,
)

_SMOOTHING_STEPS = 60
_SMOOTHING_SHARE = 0.6  # Of each step; whole ones can cycle.


def refine(
    data: Trajectories,
    field: Field,
    *,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    nodes_per_sample: int | None = None,
    max_steps: int = 200,
) -> Field:
    """Improve a field by estimating the true states together with it.

    `solve` treats noisy samples as exact regressors. This does not, and it also uses incomplete
    samples. The result is a fixed point, differentiated implicitly with respect to the data and
    to the field's kernel, filter, noise and `known`. A failure raises, or sets `ok` under `jit`.

    Args:
        data: The measurements.
        field: The start, from `solve` or `fit`. Its stencil, kernel and solver are kept. Its
            filter must be `Tikhonov` or `None`.
        noise: By default, the field's own.
        penalty: By default, the field's own.
        nodes_per_sample: The budget of nodes; long intervals get more of them. By default 2,
            and with held inputs enough for the stencil to fit inside each interval.
        max_steps: Gauss-Newton steps before giving up.
    """
    _check_match(field, data)
    if not isinstance(field.recipe.filter, Tikhonov | None):
        raise ValueError(
            f"`refine` needs a Gaussian posterior, which {type(field.recipe.filter).__name__} "
            "does not have. Solve with `Tikhonov`, or with `filter=None` and `noise=`."
        )
    noise = field.noise if noise is None else noise
    if noise is None:
        raise ValueError("`refine` needs a noise level: pass `noise=` to it or to `solve`.")
    if penalty is not None:
        check_penalty(penalty, field.expansion.centres)
        field = replace(field, recipe=replace(field.recipe, penalty=penalty))
    refined = _refine(data, field.widened(), noise, nodes_per_sample, max_steps)
    raise_on_failure(refined.status)
    return refined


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
    _check_match(model, data)
    wide = not is_traced((model, data, noise)) and has_float64()
    with jax.enable_x64(wide or jax.dtypes.canonicalize_dtype(float) == np.float64):
        precise_data = as_dtype(data, np.float64) if wide else data
        xs, status = _smooth(precise_data, model.widened(), noise, nodes_per_sample)
        xs = np.asarray(xs, data.xs.dtype) if wide else xs
    raise_on_failure(status)
    return replace(data, xs=xs, status=status, state_names=model.state_names)


def _check_match(field: Any, data: Any) -> None:
    expect(field, Field, "field", "a model from `sfl.solve` or `sfl.fit`")
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
    have = (data.xs.shape[-1], len(data.input_names))
    want = (len(field.state_names), len(field.input_names))
    if have[0] > want[0] or have[1] != want[1]:
        raise ValueError(
            f"The data has {have[0]} states and {have[1]} inputs, but the model has {want[0]} "
            f"and {want[1]}."
        )


def _grid(data: Trajectories, field: Field, stencil: AbstractStencil, budget: int) -> Any:
    """The grid, and the flat position in `data` of each of its samples."""
    require_count(budget, "nodes_per_sample")
    present = data.present.ravel()
    keep = jnp.argsort(~present, stable=True)
    samples = flatten(data, keep, present.sum())
    unmeasured = len(field.state_names) - samples.xs.shape[1]
    xs = jnp.pad(samples.xs, ((0, 0), (0, unmeasured)), constant_values=jnp.nan)
    samples = replace(samples, xs=xs)
    least = min(stencil.nodes - 1, budget) if data.input_mode == "held" else 1
    steps = lax.stop_gradient(jnp.where(samples.linked, samples.steps, 0))
    spare = (budget - least) * present.sum()
    parts = least + (steps / steps.sum() * spare * (1 - 1e-6)).astype(int)
    parts = jnp.where(samples.linked, jnp.where(steps > 0, parts, 0), present[keep])
    guess = fill_gaps(samples, field.expansion.centres.x.mean(axis=0))
    return make_grid(samples, guess, parts, budget * len(keep), data.input_mode), keep


@compiled
def _refine(
    data: Trajectories, field: Field, noise: Noise, budget: int | None, max_steps: int
) -> Field:
    field, noise = as_dtype((field, noise), data.xs.dtype)
    noise.check_states(len(field.state_names))
    stencil, solver = field.recipe.stencil, field.recipe.solver
    if budget is None:
        budget = stencil.nodes - 1 if data.input_mode == "held" else 2
    grid, _ = _grid(data, field, stencil, budget)
    windows, scale = grid_windows(grid, stencil), field.scale
    if isinstance(solver, LowRank):  # Picking centres anew at each step would never settle.
        solver = replace(solver, centres=field.expansion.centres)
    penalty = field.recipe.penalty and field.recipe.penalty.placed(windows.nodes, windows.used)
    filter = field.recipe.filter or Tikhonov(1 / windows.count.astype(scale.dtype))
    step = lax.stop_gradient(jnp.mean(windows.steps, where=windows.valid))
    slope_units = scale[:, None] / scale / step

    def packed(states: States, model: Field) -> Array:
        slopes = jacobians(model.free_rates, nodes_at(windows, states))
        return jnp.append(states / scale, slopes / slope_units)

    def improved(point: Array) -> tuple[States, Field]:
        states = point[: grid.measured.size].reshape(grid.measured.shape) * scale
        slopes = point[grid.measured.size :].reshape(-1, *slope_units.shape) * slope_units
        variance, _ = entry_variance(grid, states, noise, scale)
        local = Linearised.about(grid, windows, states, slopes, field.given_rates, variance, noise)
        problem = replace(local.problem, penalty=penalty)
        solution = solver.assemble(problem, field.kernel).solve(filter, with_duals=True)
        assert solution.duals is not None
        model = replace(field, expansion=solution.expansion, posterior=solution.posterior)
        return local.states(solution.duals), model

    # Rounding in an ill-conditioned solve may keep the steps from ever reaching the tolerance.
    eps = float(jnp.finfo(scale.dtype).eps)
    start = packed(grid.chain.xs, field)
    point, last_move = fixed_point(lambda p: packed(*improved(p)), start, eps**0.62, max_steps)
    refined = improved(point)[1]
    finite = jnp.isfinite(refined.expansion.coefficients).all()
    status = first_failure(
        data.status,
        field.status,
        windows.status,
        failure_unless(finite, Status.FACTORISATION_FAILED),
        failure_unless(last_move < eps ** (1 / 3), Status.NOT_CONVERGED),
    )
    recipe = replace(field.recipe, noise=noise, penalty=penalty)
    return replace(refined, status=status, recipe=recipe, report=None)


@compiled
def _smooth(
    data: Trajectories, field: Field, noise: Noise | None, budget: int | None
) -> tuple[Array, Array]:
    field, noise = as_dtype((field, noise or field.noise), data.xs.dtype)
    scale, eps = field.scale, jnp.finfo(data.xs.dtype).eps
    noise = noise or Noise(scale / 100)
    noise.check_states(len(scale))
    stencil = CentredAdams(4 if data.input_mode == "held" else 6)
    grid, keep = _grid(data, field, stencil, 4 if budget is None else budget)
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
