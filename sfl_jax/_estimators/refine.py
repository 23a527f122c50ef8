"""Estimating the states together with the field."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._data import Trajectories
from .._filters import Tikhonov
from .._models import Field
from .._numerics.fixed_point import fixed_point
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, compiled, replace, require_count
from .._solvers import (
    AbstractSolver,
    LowRank,
    Noise,
    Penalty,
    default_solver,
)
from .._solvers.centres import farthest_points
from .._stencils import AbstractStencil
from .._windows import flatten
from .grid import States, fill_gaps, make_grid
from .linear import check_penalty, expect
from .linearised import (
    Linearised,
    entry_variance,
    grid_windows,
    jacobians,
    nodes_at,
)


def refine(
    data: Trajectories,
    field: Field,
    *,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    nodes_per_sample: int | None = None,
    max_steps: int = 200,
) -> Field:
    """Improve a field by estimating the true states together with it.

    `solve` treats noisy samples as exact regressors. This does not, and it also uses incomplete
    samples. The result is a fixed point, differentiated implicitly with respect to the data and
    to the field's kernel, filter, noise and `known`. A failure raises, or sets `ok` under `jit`.

    Args:
        data: The measurements.
        field: The start, from `solve` or `fit`. Its stencil and kernel are kept. Its
            filter must be `Tikhonov` or `None`.
        noise: By default, the field's own.
        penalty: By default, the field's own.
        solver: By default, the field's own; but `Exact` gives way to `LowRank` past 4,096
            equations, of which there is one per node and state.
        nodes_per_sample: The budget of nodes; long intervals get more of them. By default 2,
            and with held inputs enough for the stencil to fit inside each interval.
        max_steps: Gauss-Newton steps before giving up.
    """
    check_match(field, data)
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
    refined = _refine(data, field.widened(), noise, solver, nodes_per_sample, max_steps)
    raise_on_failure(refined.status)
    return refined


def check_match(field: Any, data: Any) -> None:
    expect(field, Field, "field", "a model from `sfl.solve` or `sfl.fit`")
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
    have = (data.xs.shape[-1], len(data.input_names))
    want = (len(field.state_names), len(field.input_names))
    if have[0] > want[0] or have[1] != want[1]:
        raise ValueError(
            f"The data has {have[0]} states and {have[1]} inputs, but the model has {want[0]} "
            f"and {want[1]}."
        )


def grid_for(data: Trajectories, field: Field, stencil: AbstractStencil, budget: int) -> Any:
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
    data: Trajectories,
    field: Field,
    noise: Noise,
    solver: AbstractSolver | None,
    budget: int | None,
    max_steps: int,
) -> Field:
    field, noise = as_dtype((field, noise), data.xs.dtype)
    noise.check_states(len(field.state_names))
    stencil = field.recipe.stencil
    if budget is None:
        budget = stencil.nodes - 1 if data.input_mode == "held" else 2
    grid, _ = grid_for(data, field, stencil, budget)
    windows, scale = grid_windows(grid, stencil), field.scale
    if solver is None and isinstance(field.recipe.solver, LowRank):
        solver = replace(field.recipe.solver, centres=field.expansion.centres)
    solver = solver or default_solver(windows, field.kernel, coupled=True)
    if isinstance(solver, LowRank) and solver.centres is None:
        # Picking centres anew at each step would never settle.
        solver = replace(solver, centres=farthest_points(windows.nodes, windows.used, solver.rank))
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
    recipe = replace(field.recipe, noise=noise, solver=solver, penalty=penalty)
    return replace(refined, status=status, recipe=recipe, report=None, input_mode=data.input_mode)
