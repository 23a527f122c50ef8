"""The compiled steps of `fit`. All candidates of one fit share them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._estimators.grid import Grid, States
from .._estimators.linearised import (
    Jacobians,
    Linearised,
    entry_variance,
    equation_slack,
    jacobians,
    nodes_at,
)
from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Points
from .._models import Baseline
from .._numerics.trees import replace, trainable
from .._solvers import AbstractSolver, Expansion, LowRank, Noise
from .._solvers.covariance import Whitener
from .._windows import Windows
from .compiling import hot_program


class Hyperparameters(eqx.Module):
    kernel: AbstractKernel
    noise: Noise
    known: Any


class Estimate(eqx.Module):
    """Where refinement stands.

    Attributes:
        expansion: The last learned field.
        slopes: Its Jacobian at `states`, about which the next step linearises.
        slack: Its `equation_slack`.
        distrust: Variance added to measurements that look like outliers.
    """

    hyper: Hyperparameters
    baseline: Baseline
    penalty: Any
    centres: Points
    expansion: Any
    slopes: Any
    slack: Any
    states: States
    distrust: States
    spread: Float[Array, " n"]

    def given_rates(self, points: Points) -> Array:
        rates, known = self.baseline(points.x), self.hyper.known
        return rates if known is None else rates + points.evaluate(known)

    def rates(self, points: Points) -> Array:
        return self.expansion(points) + self.given_rates(points)


class Step(NamedTuple):
    """The result of one Gauss-Newton step."""

    states: States
    expansion: Expansion
    posterior: Any
    pulls: States


class Scored(NamedTuple):
    neg_log_evidence: Float[Array, ""]
    gradient: Hyperparameters
    variance_gradient: States
    step: Step
    local: Linearised
    whitener: Whitener


@hot_program
def linearise(estimate: Estimate, windows: Windows) -> tuple[Jacobians, States]:
    """The estimate's `slopes` and `slack`."""
    nodes = nodes_at(windows, estimate.states)
    slack = equation_slack(windows, estimate.states, estimate.rates, estimate.hyper.noise)
    return jacobians(estimate.rates, nodes), slack


def _linearised(estimate: Estimate, grid: Grid, windows: Windows) -> tuple[Linearised, Array]:
    noise, states, slopes = estimate.hyper.noise, estimate.states, estimate.slopes
    variance, normaliser = entry_variance(grid, states, noise, estimate.spread)
    variance += estimate.distrust
    local = Linearised.about(
        grid, windows, states, slopes, estimate.given_rates, variance, noise, estimate.slack
    )
    if estimate.penalty is not None:
        local = local._replace(problem=replace(local.problem, penalty=estimate.penalty))
    return local, normaliser


def _step(local: Linearised, system: Any, filter: AbstractFilter | None) -> Step:
    solution = system.solve(filter or Tikhonov(1 / local.problem.count), with_duals=True)
    duals = solution.duals
    return Step(local.states(duals), solution.expansion, solution.posterior, local.pulls(duals))


@hot_program
def step(
    estimate: Estimate,
    grid: Grid,
    windows: Windows,
    solver: AbstractSolver,
    filter: AbstractFilter | None,
) -> Step:
    local, _ = _linearised(estimate, grid, windows)
    return _step(local, solver.assemble(local.problem, estimate.hyper.kernel), filter)


@hot_program
def scored_step(estimate: Estimate, hyper: Hyperparameters, grid: Grid, windows: Windows) -> Scored:
    """A step with `hyper`, the evidence of the measurements and its gradient, in one program."""
    tuned, rest = eqx.partition(hyper, trainable(hyper))
    solver = LowRank(len(estimate.centres), estimate.centres)

    def score(tuned: Hyperparameters, distrust: States) -> tuple[Array, Any]:
        trial = replace(estimate, hyper=eqx.combine(tuned, rest), distrust=distrust)
        local, normaliser = _linearised(trial, grid, windows)
        system = solver.assemble(local.problem, trial.hyper.kernel)
        return system.neg_log_evidence() - normaliser, (local, system)

    differentiate = eqx.filter_value_and_grad(lambda both: score(*both), has_aux=True)
    (value, (local, system)), (gradient, by_variance) = differentiate((tuned, estimate.distrust))
    # From the density of rates to that of standardised measurements, whatever the grid and units.
    units = jnp.sum(windows.valid[:, None] * jnp.log(windows.steps[:, None] / estimate.spread))
    result = _step(local, system, None)
    return Scored(value + units, gradient, by_variance, result, local, system.rows.whitener)
