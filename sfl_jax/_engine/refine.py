"""Estimating the states together with the field."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._data import Trajectories
from .._filters import Tikhonov
from .._models import Field
from .._models.refitting import refine_law
from .._numerics.compiling import compiled
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, constant, replace
from .._regression.linear import check_penalty, expect
from .._solvers import AbstractSolver, LowRank, Noise, Penalty, default_solver
from .._solvers.centres import farthest_points
from .dynamics import Dynamics, Given, nearest_weights
from .estimate import estimate
from .evidence import Hyperparameters, regressions
from .inner_parameters import solved_as_terms
from .nodes import place_nodes
from .problem import Problem, Segment, State
from .tune import tuned

# The states are estimated in a basis with at most this many centres, whatever the final solver.
_MOST_CENTRES = 256
# The start is carried into that basis at about this many nodes.
_FITTED_NODES = 1024


def refine(
    data: Trajectories,
    field: Field,
    *,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
    nodes_per_sample: int | None = None,
    max_steps: int = 200,
    tune: bool = False,
) -> Field:
    """Improve a field by estimating the true states together with it.

    `solve` treats noisy samples as exact regressors. This does not, and it also uses incomplete
    samples and sets outliers aside. The result is differentiated implicitly with respect to the
    data and to the field's kernel, filter, noise and `known`. A failure raises, or sets `ok` under
    `jit`.

    Args:
        data: The measurements.
        field: The start, from `solve` or `fit`. Its stencil and kernel are kept. Its
            filter must be `Tikhonov` or `None`. Of a stated, linear or network model, the
            parameters are estimated again.
        noise: By default, the field's own.
        penalty: By default, the field's own.
        solver: By default, the field's own; but `Exact` gives way to `LowRank` past 4,096
            equations, of which there is one per node and state.
        nodes_per_sample: The budget of nodes; long intervals get more of them. By default 2,
            and with held inputs enough for the stencil to fit inside each interval.
        max_steps: Gauss-Newton steps before giving up.
        tune: Also move the noise levels, the kernel's hyperparameters and the arrays of `known`
            to raise the evidence, under a weak prior about their start. The result holds them.
            A source of noise that is zero stays zero.
    """
    if isinstance(field, Field) and field.law is not None:
        if penalty is not None or solver is not None:
            raise ValueError("This model has no kernel, so it takes no `penalty` or `solver`.")
        return refine_law(data, field, noise, nodes_per_sample, max_steps, bool(tune))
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
    refined = _refine(data, field.widened(), noise, solver, nodes_per_sample, max_steps, bool(tune))
    raise_on_failure(refined.status)
    return refined


def check_match(field: Any, data: Any, is_direct: bool = True) -> None:
    expect(field, Field, "field", "a model from `sfl.solve` or `sfl.fit`")
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
    have = (data.xs.shape[-1], len(data.input_names))
    want = (len(field.state_names), len(field.input_names))
    if (is_direct and have[0] > want[0]) or have[1] != want[1]:
        raise ValueError(
            f"The data has {have[0]} states and {have[1]} inputs, but the model has {want[0]} "
            f"and {want[1]}."
        )


@compiled
@isolated
def _refine(
    data: Trajectories,
    field: Field,
    noise: Noise,
    solver: AbstractSolver | None,
    budget: int | None,
    max_steps: int,
    tune: bool,
) -> Field:
    field, noise = as_dtype((field, noise), data.xs.dtype)
    noise.check_states(len(field.state_names))
    stencil = field.recipe.stencil
    if budget is None:
        budget = stencil.nodes - 1 if data.input_mode == "held" else 2
    typical = lax.stop_gradient(field.expansion.centres.x.mean(axis=0))
    nodes = place_nodes(data, stencil, budget, Given.of(field), typical)
    whole = Segment.of(nodes.grid, stencil)
    windows, count = whole.windows, whole.windows.count.astype(field.scale.dtype)
    if solver is None and isinstance(field.recipe.solver, LowRank):
        solver = replace(field.recipe.solver, centres=field.expansion.centres)
    solver = solver or default_solver(windows, field.kernel, coupled=True)
    if isinstance(solver, LowRank):
        solver, segments = solver.with_centres(windows.nodes, windows.used), nodes.segments
        centres = solver.centres
    else:  # It cannot stream, so it takes the nodes in one piece.
        centres = farthest_points(windows.nodes, windows.used, _MOST_CENTRES)
        segments = jax.tree.map(lambda x: x[None], whole)
    penalty = field.recipe.penalty and field.recipe.penalty.placed(windows.nodes, windows.used)
    filter = field.recipe.filter or Tikhonov(1 / count)
    given = Given(field.known, field.baseline)
    dynamics = Dynamics(given, field.kernel, centres, filter.strength() * count)
    problem = Problem(dynamics, noise, field.scale, penalty=penalty)

    some = windows.nodes[:: len(windows.nodes) // _FITTED_NODES + 1]
    start: Any = constant((dynamics.basis(True), field.expansion, some))
    state = State(nodes.guess, nearest_weights(*start))
    if tune:
        problem, state, converged = tuned(problem, nodes.segments, state, max_steps)
    else:
        state, converged = estimate(problem, nodes.segments, state, max_steps)
    hyper = Hyperparameters.of(problem)
    states = state.states.reshape(-1, len(field.scale))[: segments.grid.counts[..., 0].size]
    state = state._replace(states=states.reshape(segments.grid.chain.xs.shape))
    assemble = functools.partial(solver.assemble_segments, regressions(problem, segments, state))
    solution = solved_as_terms(assemble, hyper.kernel, filter, isinstance(solver, LowRank))
    status = first_failure(
        data.status,
        field.status,
        windows.status,
        failure_unless(jnp.isfinite(solution.expansion.coefficients).all(), solver.failure),
        failure_unless(converged, Status.NOT_CONVERGED),
    )
    return replace(
        field,
        expansion=solution.expansion,
        known=hyper.known,
        posterior=solution.posterior,
        status=status,
        recipe=replace(field.recipe, noise=hyper.noise, solver=solver, penalty=penalty),
        report=None,
        input_mode=data.input_mode,
    )
