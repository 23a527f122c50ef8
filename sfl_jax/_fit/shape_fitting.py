"""Fitting the parameters of derived variables, from the weights of their slopes.

The engine gives each output's slopes weights of their own. Where outputs share a variable, those
are tied here, by restricting the engine's Gaussian posterior.
"""

from typing import Any, NamedTuple

import numpy as np

from .._engine.dynamics import Dynamics
from .._kernels import AbstractKernel, DerivedTerms
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .candidate import Candidate
from .padding import terms_of, with_terms
from .prior import Prior
from .terms.projection import LONGEST_MOVE
from .terms.variables import INNER_DEVIATION, TERM_SLOTS

_NEGLIGIBLE_GAIN = 0.02


class _Restricted(NamedTuple):
    """Attributes:
    held: The best weights if those of the slopes are zero, one row for each output.
    cost: What that costs in nats, less the Occam factors that sharing saves.
    steps: The best common weight of each direction, and `gain` what taking them would save.
    directions: Those, as changes to all the parameters.
    """

    held: np.ndarray
    cost: float
    steps: np.ndarray
    gain: float
    directions: np.ndarray


def _terms_with_slopes(candidate: Candidate) -> Any:
    terms = terms_of(candidate.prior.inner(candidate.hyper.kernel))
    if not (isinstance(terms, DerivedTerms) and np.isfinite(candidate.neg_log_evidence)):
        return None
    is_on = np.asarray(terms.weights)[:, TERM_SLOTS:] > 0
    weights = np.reshape(candidate.weights, (len(is_on), -1))
    return terms if is_on.any() and weights[:, -is_on.shape[1] :][is_on].any() else None


def _restricted(candidate: Candidate, terms: Any) -> _Restricted:
    outputs, slots = terms.slope_of.shape
    weights = np.ravel(candidate.weights).astype(float)
    precision = np.asarray(candidate.posterior.precision, float)[0]
    places = np.arange(len(weights)).reshape(outputs, -1)[:, -slots:]
    ties: dict[tuple[int, int], np.ndarray] = {}
    directions = {}
    for o, k in np.argwhere(terms.weights[:, TERM_SLOTS:] > 0):
        variable = terms.slope_of[o, k]
        key = variable, np.count_nonzero(terms.slope_of[o, :k] == variable)
        tie = ties.setdefault((int(key[0]), int(key[1])), np.zeros(len(weights)))
        tie[places[o, k]] = 1 / terms.weights[o, TERM_SLOTS + k]
        directions[key] = np.outer(np.arange(len(terms.links)) == variable, terms.directions[o, k])
    rest = np.delete(np.eye(len(weights)), places.ravel(), axis=0)
    tied = np.vstack([rest, *ties.values()])

    def best(basis: np.ndarray) -> tuple[np.ndarray, float, float]:
        own = basis @ precision @ basis.T
        start = basis @ weights
        found = start + np.linalg.solve(own, basis @ (precision @ (weights - start @ basis)))
        change = found @ basis - weights
        return found, float(change @ precision @ change / 2), float(np.linalg.slogdet(own)[1] / 2)

    (held, cost, _), (steps, least, occam) = best(rest), best(tied)
    saved = float(np.linalg.slogdet(precision)[1] / 2) - occam
    return _Restricted(
        (held @ rest).reshape(outputs, -1),
        cost - saved,
        steps[len(rest) :],
        cost - least,
        np.array(list(directions.values())),
    )


def moved_parameters(candidate: Candidate, share: float = 1.0) -> Candidate | None:
    """After one Gauss-Newton step in the parameters, with the coefficients projected out.

    It has to be solved again. `None` if the parameters are as good as the data can tell.
    """
    if (terms := _terms_with_slopes(candidate)) is None:
        return None
    found = _restricted(candidate, terms)
    if found.gain < _NEGLIGIBLE_GAIN:
        return None
    share /= max(np.abs(found.steps).max() * INNER_DEVIATION / (LONGEST_MOVE / 2), 1)
    coefficients = found.held[:, -terms.weights.shape[1] :] * terms.weights
    moved = replace(
        terms,
        parameters=terms.parameters + share * np.tensordot(found.steps, found.directions, 1),
        coefficients=coefficients[:, :TERM_SLOTS],
    )
    return candidate.with_hyper(kernel=_with(candidate.hyper.kernel, moved, candidate.prior))


def with_fitted_parameters(candidate: Candidate, steps: int) -> Candidate:
    """A move of the parameters is kept only if the field without its slopes then scores better."""
    share = 1.0
    for _ in range(steps):
        if (moved := moved_parameters(candidate, share)) is None:
            break
        moved = moved.restarted(candidate.point).settled(1)
        gain = with_final_parameters(candidate).score - with_final_parameters(moved).score
        candidate, share = (moved, min(2 * share, 1)) if gain > 0 else (candidate, share / 4)
        if 0 < gain < 2 * candidate.negligible or share < 0.1:
            break
    return candidate


def with_final_parameters(candidate: Candidate) -> Candidate:
    """The field exactly as its equations print. The posterior keeps the slopes' uncertainty."""
    if (terms := _terms_with_slopes(candidate)) is None:
        return candidate
    found = _restricted(candidate, terms)
    weights = found.held.reshape(candidate.weights.shape).astype(candidate.weights.dtype)
    return replace(
        candidate,
        weights=weights,
        expansion=_expansion(candidate.problem.dynamics, weights),
        neg_log_evidence=candidate.neg_log_evidence + found.cost,
    )


@cold_program
def _expansion(dynamics: Dynamics, weights: Any) -> Any:
    return dynamics.field(dynamics.basis(coupled=True), weights).expansion


def without_slope_columns(kernel: AbstractKernel, prior: Prior) -> AbstractKernel:
    if not isinstance(terms := terms_of(prior.inner(kernel)), DerivedTerms):
        return kernel
    is_term = np.arange(terms.weights.shape[1]) < TERM_SLOTS
    return _with(kernel, replace(terms, weights=np.asarray(terms.weights) * is_term), prior)


def _with(kernel: AbstractKernel, terms: DerivedTerms, prior: Prior) -> AbstractKernel:
    return prior.with_inner(with_terms(prior.inner(kernel), terms))
