"""A step's work on one segment.

Each piece is a program of its own. When the host drives the step, those that do not depend on the
kernel are compiled once for all candidates. Inside a larger program they are inlined.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import Weights
from .._numerics.compiling import cold_program, compiled
from .._numerics.trees import replace
from .._solvers.basis import Basis, NormalEquations
from .._solvers.whitener import Whitener
from .averaging import averaging_gradient, log_volume
from .dynamics import Dynamics, Given, Jacobians, jacobians
from .grid import States
from .linearised import Coupled
from .measurements import outlier_weights
from .problem import Point, Problem, Segment
from .separated import Separated, linearised

Scalar = Float[Array, ""]


class Shared(NamedTuple):
    """What every segment needs. The `basis` stands for the kernel, which `problem` then lacks."""

    problem: Problem
    basis: Basis | None
    weights: Weights | None
    averages: bool

    @classmethod
    def of(cls, problem: Problem, weights: Weights | None, averages: bool = False) -> "Shared":
        basis = None if weights is None else _basis(problem.dynamics, problem.coupled)
        problem = replace(problem, dynamics=Dynamics(problem.dynamics.given))
        return cls(problem, basis, weights, averages and problem.coupled)

    def field_at(self, segment: Segment, states: States, weights: Weights | None) -> "_FieldValues":
        return _field_at(self.problem.dynamics, self.basis, weights, segment, states)

    def rates_at(self, segment: Segment, states: States, weights: Weights | None) -> Array:
        return _rates_at(self.problem.dynamics, self.basis, weights, segment, states)

    def point(self, segment: Segment, states: States) -> Point:
        return self.point_and_rates(segment, states)[0]

    def point_and_rates(self, segment: Segment, states: States) -> tuple[Point, Array]:
        rates, slopes = self.field_at(segment, states, self.weights)
        return Point(states, slopes, _outlier_weights(self.bare, segment.grid, states)), rates

    @property
    def bare(self) -> Problem:
        """Without the field, which may cost more to evaluate than all the rest of a step."""
        return replace(self.problem, dynamics=Dynamics(Given()))


_basis, _outlier_weights = cold_program(Dynamics.basis), cold_program(outlier_weights)


class _FieldValues(NamedTuple):
    rates: Float[Array, "points n"]
    jacobians: Jacobians


@compiled
def _field_at(
    dynamics: Dynamics, basis: Basis | None, weights: Any, segment: Segment, states: States
) -> _FieldValues:
    field, nodes = dynamics.field(basis, weights), segment.nodes(states)

    def shifted(shift: Array) -> tuple[Array, Array]:
        rates = field(replace(nodes, x=nodes.x + shift[None]))
        return rates, rates

    slopes, rates = jax.jacfwd(shifted, has_aux=True)(jnp.zeros_like(states[0]))
    return _FieldValues(rates, slopes)


@compiled
def _rates_at(
    dynamics: Dynamics, basis: Basis | None, weights: Any, segment: Segment, states: States
) -> Float[Array, "points n"]:
    return dynamics.field(basis, weights)(segment.nodes(states))


class Local(NamedTuple):
    """A segment linearised about its states.

    Attributes:
        rates: The field at the nodes.
        linear: Its labels are for the whole field, the given part included.
        averaging_cost: See `averaging`.
    """

    segment: Segment
    point: Point
    rates: Float[Array, "points n"]
    linear: Coupled | Separated
    whiten: Whitener
    averaging_cost: Scalar

    @classmethod
    def of(cls, shared: Shared, piece: tuple[Any, States]) -> "Local":
        segment = piece[0].built()
        point, rates = shared.point_and_rates(segment, piece[1])
        return cls(segment, point, rates, *_factorised(shared.bare, segment, point))


@compiled
def _factorised(problem: Problem, segment: Segment, point: Point) -> tuple[Any, Whitener, Scalar]:
    linear = linearised(problem, segment, point)
    whiten, volume = linear.whitener(), log_volume(linear.windows, point.jacobians, problem.coupled)
    return linear, whiten, whiten.log_determinant(whiten.groups) / 2 - volume


def equations(shared: Shared, local: Local) -> tuple[Any, None]:
    """The normal equations, the gradient of the averaging cost, and the number of rows."""
    by_jacobian = None
    if shared.averages:
        assert isinstance(local.linear, Coupled)
        by_jacobian = _averaging_gradient(local.linear, local.whiten, local.point.jacobians)
    field = shared.problem.dynamics.given, shared.basis, shared.weights
    return _equations(*field, local.linear, local.whiten, by_jacobian), None


_averaging_gradient = compiled(averaging_gradient)


@compiled
def _equations(
    given: Given,
    basis: Any,
    weights: Any,
    linear: Any,
    whiten: Whitener,
    by_jacobian: Jacobians | None,
) -> tuple[NormalEquations, Weights, Scalar]:
    def first_order(weights: Weights) -> Scalar:
        if by_jacobian is None:
            return jnp.zeros((), weights.dtype)
        return jnp.vdot(by_jacobian, jacobians(basis.expansion(weights), linear.windows.nodes))

    regression = linear.regression_without(given(linear.windows.nodes))
    sums = basis.rows(regression, whiten).normal_equations()
    return sums, jax.grad(first_order)(weights), linear.regression.count


class Totals(NamedTuple):
    """Attributes:
    promised: What the linearised problem gives for the objective, without the weights' prior.
    evidence: The states' part of the negative log evidence.
    """

    promised: Scalar
    evidence: Scalar
    squared_move: Scalar
    entries: Scalar


def proposal(shared: Shared, local: Local, weights: Weights | None) -> tuple[Totals, Any]:
    """The likeliest states under the new weights, and the duals of the equations there."""
    rates = local.rates
    if weights is not None:
        rates = shared.rates_at(local.segment, local.point.states, weights)
    return _proposal(shared.bare, local, rates)


@compiled
def _proposal(problem: Problem, local: Local, rates: Array) -> tuple[Totals, tuple[States, States]]:
    segment, point, _, linear, whiten, averaging_cost = local
    residuals = linear.labels - linear.windows.forcing(rates)
    duals = linear.duals(residuals, whiten)
    target, active = linear.states(duals), segment.grid.active[:, None]
    # Uncoupled states have the determinant of their own equations, so they need those squares.
    squares = jnp.vdot(residuals, duals if problem.coupled else linear.solve(residuals, whiten))
    totals = Totals(
        promised=_misfit(problem, local, target, duals),
        evidence=squares / 2 + averaging_cost + linear.normaliser(),
        squared_move=jnp.sum(((target - point.states) / problem.scale[None]) ** 2, where=active),
        entries=active.sum().astype(target.dtype) * target.shape[1],
    )
    return totals, (target, duals)


def objective(
    shared: Shared, local: Local, weights: Any, share: Any, target: States, duals: States
) -> tuple[Scalar, None]:
    """After a share of the step, without the weights' prior. A share of `None` is the start."""
    segment, point = local.segment, local.point
    states, rates = point.states, local.rates
    if share is not None:
        states = states + share * (target - states)
        rates = shared.rates_at(segment, states, weights)
    value = _augmented(shared.bare, local, rates, states, duals)
    if shared.averages and share is not None:
        moved = point._replace(jacobians=shared.field_at(segment, point.states, weights).jacobians)
        value += _factorised(shared.bare, segment, moved)[2] - local.averaging_cost
    return value, None


def tried_proposal(shared: Shared, local: Local, weights: Weights | None) -> tuple[Any, Any]:
    """The proposal, with the objective before it and after all of it."""
    totals, own = proposal(shared, local, weights)
    before = objective(shared, local, shared.weights, None, *own)[0]
    after = objective(shared, local, weights, jnp.ones_like(before), *own)[0]
    return (totals, before, after), own


def _misfit(problem: Problem, local: Local, states: States, duals: States) -> Scalar:
    """The cost of the measurements, and that of the process noise which the duals stand for."""
    measured = local.linear.measurements.cost(problem, local.segment.grid, local.point, states)
    return measured + jnp.vdot(duals, local.linear.allowance() * duals) / 2


@cold_program
def _augmented(
    problem: Problem, local: Local, rates: Array, states: States, duals: States
) -> Scalar:
    """The objective as an augmented Lagrangian.

    Where process noise is small the equations are constraints, and the plain objective would refuse
    any step along which they bend. So what a step misses of them is charged at first order, plus
    what it would cost to mend by moving the states. Where process noise is large, the two agree.
    """
    linear, windows = local.linear, local.linear.windows
    missed = windows.label_map(states) - windows.forcing(rates) - linear.allowance() * duals
    mending = jnp.sum(local.whiten(linear.stacked(missed)) ** 2) / 2
    return _misfit(problem, local, states, duals) + jnp.vdot(duals, missed) + mending
