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
    slopes_and_slack,
)
from .._estimators.separated import LOOSENESS, Separated
from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Points
from .._models import Baseline
from .._numerics.compiling import compiled
from .._numerics.trees import replace, trainable
from .._solvers import AbstractSolver, Expansion, LinearProblem, Noise, Segments
from .._solvers.basis import Basis
from .._solvers.low_rank import LowRankSystem, checked_basis
from .._solvers.whitener import Whitener
from .._windows import Windows
from .parts import Part


class Hyperparameters(eqx.Module):
    kernel: AbstractKernel
    noise: Noise
    known: Any


class Estimate(eqx.Module):
    """Where refinement stands.

    Attributes:
        expansion: The last learned field.
        slopes: Its Jacobian at `states`, about which the next step linearises.
        slack: How much to loosen each equation.
        distrust: Variance added to measurements that look like outliers.
        units: Of the kernel's outputs, if the states are too many to couple.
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
    units: Float[Array, " n"] | None

    def given_rates(self, points: Points) -> Array:
        rates, known = self.baseline(points.x), self.hyper.known
        return rates if known is None else rates + points.evaluate(known)

    def rates(self, points: Points) -> Array:
        return self.expansion(points) + self.given_rates(points)

    def slopes_and_slack(self, windows: Windows) -> tuple[Jacobians, States]:
        return slopes_and_slack(windows, self.states, self.rates, self.hyper.noise)

    def linearised(self, grid: Grid, windows: Windows) -> tuple[Linearised | Separated, Array]:
        """The problem of the next step, and the normaliser of its unmeasured entries."""
        noise, units = self.hyper.noise, self.units
        looseness = None if units is None else LOOSENESS
        variance, normaliser = entry_variance(grid, self.states, noise, self.spread, looseness)
        place = grid, windows, self.states, self.slopes, self.given_rates
        arguments = *place, variance + self.distrust, noise, self.slack
        if units is not None:
            return Separated.about(*arguments, units), normaliser
        local = Linearised.about(*arguments)
        return local._replace(problem=replace(local.problem, penalty=self.penalty)), normaliser

    def basis(self, problem: LinearProblem, part: Part) -> Basis:
        kernel, coupled = part.of(self.hyper.kernel), self.units is None
        return checked_basis(problem, kernel, self.centres, coupled)


class Scored(NamedTuple):
    """A Gauss-Newton step, with the evidence of the measurements and its gradient.

    Attributes:
        posterior: Of the part of the kernel that is on.
        duals: How hard each equation is pulled, and `pulls` each entry.
    """

    neg_log_evidence: Float[Array, ""]
    gradient: Hyperparameters
    variance_gradient: States
    states: States
    expansion: Expansion
    posterior: Any
    duals: States
    pulls: States
    variance: States
    problem: LinearProblem
    whitener: Whitener


linearise = compiled(Estimate.slopes_and_slack)


@compiled
def scored_step(
    estimate: Estimate, grid: Grid, windows: Windows, part: Part, sweeps: Array
) -> Scored:
    """`sweeps` are spent on moving states that are too many to couple."""
    tuned, rest = eqx.partition(estimate.hyper, trainable(estimate.hyper))

    def score(variables: tuple[Hyperparameters, States, States]) -> tuple[Array, Any]:
        tuned, distrust, shift = variables
        trial = replace(estimate, hyper=eqx.combine(tuned, rest), distrust=distrust)
        local, normaliser = trial.linearised(grid, windows)
        problem = replace(local.problem, labels=local.problem.labels + shift)
        system = LowRankSystem.of(trial.basis(problem, part), Segments.of(problem))
        value, solution = system.scored_posterior()
        return value - normaliser, (local, solution, system.rows.whiten)  # pyright: ignore

    # The slope in the labels is the duals, so they cost no further sweep.
    variables = tuned, estimate.distrust, jnp.zeros_like(estimate.states)
    differentiate = eqx.filter_value_and_grad(score, has_aux=True)
    (value, (local, solution, whiten)), (gradient, by_variance, duals) = differentiate(variables)
    if estimate.units is None:
        states, unit = local.states(duals), 1.0
    else:
        states = local.smoothed(solution.expansion(local.windows.nodes), whiten, sweeps)
        unit = estimate.units
    # From the density of rates to that of standardised measurements, whatever the grid and units.
    scales = windows.steps[:, None] * unit / estimate.spread
    return Scored(
        neg_log_evidence=value + jnp.sum(windows.valid[:, None] * jnp.log(scales)),
        gradient=gradient,
        variance_gradient=by_variance,
        states=states,
        expansion=part.in_whole(solution.expansion, estimate.hyper.kernel),
        posterior=solution.posterior,
        duals=duals / unit,
        pulls=local.pulls(duals),
        variance=local.variance,
        problem=replace(local.problem, covariance=None, penalty=None),
        whitener=whiten,
    )


@compiled
def solved_as_given(
    estimate: Estimate,
    grid: Grid,
    windows: Windows,
    solver: AbstractSolver,
    filter: AbstractFilter | None,
) -> tuple[Expansion, Any]:
    """The field and its posterior, by the user's own solver and filter."""
    problem = estimate.linearised(grid, windows)[0].problem
    if estimate.units is None:
        system = solver.assemble(problem, estimate.hyper.kernel)
    else:
        system = LowRankSystem.of(estimate.basis(problem, Part.WHOLE), Segments.of(problem))
    return system.solve(filter or Tikhonov(1 / problem.count))[:2]
