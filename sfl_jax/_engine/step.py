"""The Gauss-Newton step. It sums over segments, and small data is one segment."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from .._kernels import Weights
from .._numerics.compiling import cold_program
from .._numerics.line_search import backtrack
from .._numerics.streaming import HostStack, first, fold, length, zipped
from .._numerics.trees import is_traced, shapes_of
from .._solvers import Expansion, LinearProblem
from .._solvers.basis import Basis, NormalEquations
from .._solvers.low_rank import LowRankPosterior, LowRankSystem, segments_at_once
from .local import Local, Scalar, Shared, equations, objective, proposal, tried_proposal
from .problem import Problem, State

# One step expects the averaging cost to fall by at most half this many nats for each equation.
_AVERAGING_ROOM = 1 / 8


class Step(NamedTuple):
    """Attributes:
    share: How much of the Gauss-Newton step was kept; zero if none lowered the objective.
    gain: By how much the objective fell, and `promise` by how much the linearisation expected.
    move: The RMS change of the states in the whole step, over their scale.
    neg_log_evidence: Of the measurements, with the states and the weights integrated out.
    system: The normal equations of the weights, if there are any.
    """

    state: State
    share: Scalar
    gain: Scalar
    promise: Scalar
    move: Scalar
    neg_log_evidence: Scalar
    expansion: Expansion | None
    posterior: LowRankPosterior | None
    system: LowRankSystem | None


def step(
    problem: Problem, segments: Any, state: State, averages: bool = False, search: bool = True
) -> Step:
    """Solve the linearised problem, and go towards its solution as far as the objective falls.

    Args:
        segments: A stack of `Segment`s, or a `HostStack` of what builds them.
        averages: Whether the weights' objective includes the averaging cost. States that are too
            many to couple are never averaged over.
        search: If false, the whole step is taken untried, and the result is differentiable.
    """
    shared = Shared.of(problem, state.weights, averages)
    pieces = zipped(segments, state.states)
    is_stored = length(pieces) == 1 and not isinstance(pieces, HostStack)
    over_segments = (_on_the_only if is_stored else _on_each)(shared, pieces)
    solved = _Solved(None, None, None, 0.0, 0.0)
    if shared.basis is not None:
        solved = _solve(shared, *over_segments(equations, (), ())[0])
    before = after = None
    if search and not is_stored:  # Most steps are kept whole, and then need no further pass.
        (totals, before, after), own = over_segments(tried_proposal, (solved.weights,), ())
    else:
        totals, own = over_segments(proposal, (solved.weights,), ())
    target = own[0]

    def partly(share: Any) -> tuple[Weights | None, Any]:
        return _partly(state.weights, solved, share)

    def value_after(share: Any, known: Scalar | None = None) -> Scalar:
        weights, prior = partly(zero if share is None else share)
        if known is None:
            known = over_segments(objective, (weights, share), own)[0]
        return prior + known

    zero, share = np.arange(2, dtype=target.dtype)
    start = value = promised = totals.promised + partly(share)[1] + solved.averaging
    if search:
        start, whole = (
            value_after(None, before),
            None if after is None else value_after(share, after),
        )
        share, value = backtrack(value_after, start, start - promised, totals.entries, whole)
    # Streamed states stay on the host.
    share = share if is_traced(share) else cast(Scalar, np.asarray(share))
    weights, _ = partly(share)
    return Step(
        state=State(state.states + share * (target - state.states), weights),
        share=share,
        gain=start - value,
        promise=start - promised,
        move=jnp.sqrt(totals.squared_move / jnp.maximum(totals.entries, 1)),
        # What the step fell short of its promise has not been shown to be attainable.
        neg_log_evidence=totals.evidence + solved.evidence + jnp.maximum(value - promised, 0),
        expansion=shared.basis and _expansion(shared.basis, weights),
        posterior=solved.posterior,
        system=solved.system,
    )


_expansion: Callable[..., Expansion] = cold_program(Basis.expansion)


class _OnSegment(NamedTuple):
    work: Callable[..., Any]

    def __call__(self, given: Any, piece: Any) -> Any:
        shared, arguments = given
        return self.work(shared, Local.of(shared, piece[0]), *arguments, *piece[1])


def _on_each(shared: Shared, pieces: Any) -> Callable[..., Any]:
    """A function of some work, its arguments, and stacks with an argument for each segment.

    The segments are linearised anew in each pass, so that none has to be stored.
    """
    at_once = side_by_side(shared, pieces)
    return lambda work, arguments, stacks: fold(
        _OnSegment(work), (shared, arguments), zipped(pieces, stacks), at_once
    )


def _on_the_only(shared: Shared, pieces: Any) -> Callable[..., Any]:
    """Likewise for a single segment, which is linearised once."""
    local = Local.of(shared, first(pieces))

    def over(work: Callable[..., Any], arguments: Any, stacks: Any) -> Any:
        total, own = work(shared, local, *arguments, *first(stacks))
        return total, jax.tree.map(lambda x: (x if is_traced(x) else np.asarray(x))[None], own)

    return over


def side_by_side(shared: Shared, pieces: Any) -> int:
    """How many segments, each paired with its states, the device should take at once."""
    return segments_at_once(shapes_of(_outline, shared, first(pieces)), shared.basis)


def _outline(shared: Shared, piece: Any) -> LinearProblem:
    return Local.of(shared, piece).linear.regression


class _Solved(NamedTuple):
    """Attributes:
    averaging: The expected change of the averaging cost over the whole step.
    evidence: The weights' part of the negative log evidence.
    """

    weights: Weights | None
    posterior: LowRankPosterior | None
    system: LowRankSystem | None
    averaging: Scalar | float
    evidence: Scalar | float


@cold_program
def _solve(shared: Shared, sums: NormalEquations, slope: Weights, count: Scalar) -> _Solved:
    assert shared.basis is not None and shared.weights is not None
    penalty = shared.problem.penalty and shared.problem.penalty.summed_over(count)
    system = LowRankSystem.of_sums(shared.basis, sums, count, penalty)
    weights, posterior, normaliser = system.posterior()
    averaging = jnp.zeros_like(count)
    if shared.averages:
        # The averaging cost is bounded below, so it gets a curvature along its slope. Without one,
        # weights that the data holds loosely would follow the slope far past the minimum.
        correction, room = posterior.times_covariance(slope), _AVERAGING_ROOM * count
        plain, reach = jnp.vdot(slope, weights - shared.weights), jnp.vdot(slope, correction)
        share = jnp.maximum(room + plain, 0) / (room + reach)
        weights, change = weights - share * correction, jnp.maximum(plain - share * reach, -room)
        averaging = change + change**2 / (2 * room)
    evidence = system.prior_squares(weights) / 2 + averaging + normaliser
    return _Solved(weights, posterior, system, averaging, evidence)


@cold_program
def _partly(start: Weights | None, solved: _Solved, share: Any) -> tuple[Weights | None, Any]:
    """The weights after a share of the step, and their negative log prior."""
    if start is None or solved.weights is None or solved.system is None:
        return None, 0.0
    weights = start + share * (solved.weights - start)
    return weights, solved.system.prior_squares(weights) / 2
