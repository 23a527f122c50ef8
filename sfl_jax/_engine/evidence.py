"""The evidence of one linearisation, as a function of the hyperparameters."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import Weights
from .._numerics.compiling import compiled
from .._numerics.trees import replace, trainable
from .._solvers import AbstractSolver, Expansion, LinearProblem, Segments, Solution
from .._solvers.low_rank import LowRankPosterior, LowRankSystem, checked_basis
from .._solvers.whitener import Whitener
from .grid import States
from .local import Shared
from .problem import Point, Problem, Segment, State
from .separated import linearised


class Hyperparameters(eqx.Module):
    kernel: Any
    noise: Any
    known: Any

    @classmethod
    def of(cls, problem: Problem) -> "Hyperparameters":
        return cls(problem.dynamics.kernel, problem.noise, problem.dynamics.given.known)

    def put_in(self, problem: Problem) -> Problem:
        given = replace(problem.dynamics.given, known=self.known)
        dynamics = replace(problem.dynamics, given=given, kernel=self.kernel)
        return replace(problem, dynamics=dynamics, noise=self.noise)


class Scored(NamedTuple):
    """The solution of a linearised problem, with its evidence and the gradient of that.

    Attributes:
        neg_log_evidence: Without the terms that the Jacobians alone decide.
        duals: How hard each equation is pulled, and `pulls` each entry.
        variance: Of each entry's anchor.
    """

    neg_log_evidence: Float[Array, ""]
    gradient: Hyperparameters
    states: States
    weights: Weights
    expansion: Expansion
    posterior: LowRankPosterior
    duals: States
    pulls: States
    variance: States
    regression: LinearProblem
    whitener: Whitener


@compiled
def scored(problem: Problem, segment: Segment, point: Point) -> Scored:
    """If the states are too many to couple, they stay where they are."""
    hyper = Hyperparameters.of(problem)
    tuned, rest = eqx.partition(hyper, trainable(hyper))

    def score(variables: tuple[Hyperparameters, States]) -> tuple[Array, Any]:
        trial = eqx.combine(variables[0], rest).put_in(problem)
        linear, dynamics = linearised(trial, segment, point), trial.dynamics
        regression = linear.regression
        regression = replace(regression, labels=regression.labels + variables[1])
        basis = checked_basis(regression, *dynamics.learned, problem.coupled)
        system = LowRankSystem.of(basis, Segments.of(regression))
        value, weights, posterior = _integrated(system)
        value += linear.normaliser()
        return value, (linear, weights, basis.expansion(weights), posterior, system.rows.whiten)

    # The slope in the labels is the duals, so they cost no further sweep.
    variables = tuned, jnp.zeros_like(point.states)
    (value, extra), (gradient, duals) = eqx.filter_value_and_grad(score, has_aux=True)(variables)
    linear, weights, expansion, posterior, whiten = extra
    duals = duals if problem.units is None else duals / problem.units[None]
    return Scored(
        neg_log_evidence=value,
        gradient=gradient,
        states=linear.states(duals) if problem.coupled else point.states,
        weights=weights,
        expansion=expansion,
        posterior=posterior,
        duals=duals,
        pulls=linear.pulls(duals) if problem.coupled else linear.own_pulls(duals),
        variance=linear.measurements.root**2,
        regression=replace(linear.regression, covariance=None, penalty=None),
        whitener=whiten,
    )


def _integrated(system: LowRankSystem) -> tuple[Float[Array, ""], Weights, LowRankPosterior]:
    """The labels' negative log density without its constant, and the posterior of the weights."""
    weights, posterior, normaliser = system.posterior()
    squares = system.squared_residual(weights) + system.prior_squares(weights)
    return (squares + system.sums.noise_log_determinant) / 2 + normaliser, weights, posterior


def points_of(problem: Problem, segments: Segment, state: State) -> Point:
    """Of every segment."""
    shared = Shared.of(problem, state.weights)
    return lax.map(lambda piece: shared.point(*piece), (segments, state.states))


def linear_evidence(
    problem: Problem, segments: Segment, points: Point
) -> tuple[Float[Array, ""], Weights]:
    """The `neg_log_evidence` and the `weights` of `scored`, for any number of coupled segments."""
    basis, rest = problem.dynamics.basis(coupled=True), Shared.of(problem, None).problem
    assert basis is not None
    build = eqx.Partial(_regression_at, replace(rest, penalty=None))
    count = segments.windows.count.astype(problem.scale.dtype)
    system = LowRankSystem.of(basis, Segments(build, (segments, points), count, problem.penalty))
    value, weights, _ = _integrated(system)
    normalisers = lax.map(lambda piece: linearised(rest, *piece).normaliser(), (segments, points))
    return value + normalisers.sum(), weights


def _regression_at(problem: Problem, piece: tuple[Segment, Point]) -> LinearProblem:
    return linearised(problem, *piece).regression


@compiled
def solved_about(
    problem: Problem,
    segment: Segment,
    point: Point,
    solver: AbstractSolver,
    filter: AbstractFilter | None,
) -> Solution:
    """The linearised problem by any solver and filter, where a step takes the posterior mean."""
    regression, dynamics = linearised(problem, segment, point).regression, problem.dynamics
    if problem.coupled:
        system = solver.assemble(regression, dynamics.learned[0])
    else:
        basis = checked_basis(regression, *dynamics.learned, coupled=False)
        system = LowRankSystem.of(basis, Segments.of(regression))
    return system.solve(filter or Tikhonov(1 / regression.count))


def regressions(problem: Problem, segments: Segment, state: State) -> Segments:
    """The linearised problem of every segment, as the solvers take it."""
    build = eqx.Partial(_regression, Shared.of(replace(problem, penalty=None), state.weights))
    count = segments.windows.count.astype(problem.scale.dtype)
    return Segments(build, (segments, state.states), count, problem.penalty)


def _regression(shared: Shared, piece: tuple[Segment, States]) -> LinearProblem:
    return _regression_at(shared.problem, (piece[0], shared.point(*piece)))
