"""Estimating the states together with the field."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._data import Trajectories
from .._filters import Tikhonov
from .._models import Field
from .._numerics.compiling import compiled
from .._numerics.fixed_point import fixed_point
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.streaming import fold
from .._numerics.trees import as_dtype, replace, require_count
from .._solvers import (
    SEGMENT_ROWS,
    AbstractSolver,
    LinearProblem,
    LowRank,
    Noise,
    Penalty,
    Segments,
    default_solver,
)
from .._stencils import AbstractStencil
from .._windows import flatten
from .grid import States, fill_gaps, make_grid
from .linear import check_penalty, expect
from .linearised import (
    Linearised,
    entry_variance,
    grid_windows,
    nodes_at,
    slopes_and_rates,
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


def _linearised(given: tuple[Field, Noise], piece: Any) -> Linearised:
    (field, noise), (grid, windows, states, slopes) = given, piece
    variance, _ = entry_variance(grid, states, noise, field.scale)
    return Linearised.about(grid, windows, states, slopes, field.given_rates, variance, noise)


def _problem(given: tuple[Field, Noise], piece: Any) -> LinearProblem:
    return _linearised(given, piece).problem


def _moved(given: tuple[Field, Noise], piece: Any) -> tuple[None, States]:
    return None, _linearised(given, piece[0]).states(piece[1])


def _slopes(model: Field, piece: Any) -> tuple[None, Array]:
    return None, slopes_and_rates(model.free_rates, nodes_at(*piece))[0]


@compiled
@isolated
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
    whole, scale = grid_windows(grid, stencil), field.scale
    if solver is None and isinstance(field.recipe.solver, LowRank):
        solver = replace(field.recipe.solver, centres=field.expansion.centres)
    solver = solver or default_solver(whole, field.kernel, coupled=True)
    height = len(grid.measured)
    if isinstance(solver, LowRank):  # Picking centres anew at each step would never settle.
        solver, height = solver.with_centres(whole.nodes, whole.used), min(height, SEGMENT_ROWS)
    grids = grid.segments(height)
    windows = lax.map(jax.checkpoint(lambda each: grid_windows(each, stencil)), grids)
    penalty = field.recipe.penalty and field.recipe.penalty.placed(whole.nodes, whole.used)
    count = whole.count.astype(scale.dtype)
    filter = field.recipe.filter or Tikhonov(1 / count)
    step = lax.stop_gradient(jnp.mean(whole.steps, where=whole.valid))
    slope_units = scale[:, None] / scale / step

    def packed(states: States, model: Field) -> Array:
        _, slopes = fold(_slopes, model, (windows, states))
        return jnp.append(states / scale, slopes / slope_units)

    def improved(point: Array) -> tuple[States, Field]:
        states, slopes = jnp.split(point, [grids.measured.size])
        states = states.reshape(grids.measured.shape) * scale
        slopes = slopes.reshape(len(states), -1, *slope_units.shape) * slope_units
        pieces = grids, windows, states, slopes
        segments = Segments(eqx.Partial(_problem, (field, noise)), pieces, count, penalty)
        solution = solver.assemble_segments(segments, field.kernel).solve(filter, with_duals=True)
        assert solution.duals is not None
        duals = solution.duals.reshape(len(states), -1, len(scale))
        model = replace(field, expansion=solution.expansion, posterior=solution.posterior)
        return fold(_moved, (field, noise), (pieces, duals))[1], model

    # Rounding in an ill-conditioned solve may keep the steps from ever reaching the tolerance.
    eps = float(jnp.finfo(scale.dtype).eps)
    start = packed(grids.chain.xs, field)
    point, last_move = fixed_point(lambda p: packed(*improved(p)), start, eps**0.62, max_steps)
    refined = improved(point)[1]
    finite = jnp.isfinite(refined.expansion.coefficients).all()
    status = first_failure(
        data.status,
        field.status,
        whole.status,
        failure_unless(finite, solver.failure),
        failure_unless(last_move < eps ** (1 / 3), Status.NOT_CONVERGED),
    )
    recipe = replace(field.recipe, noise=noise, solver=solver, penalty=penalty)
    return replace(refined, status=status, recipe=recipe, report=None, input_mode=data.input_mode)
