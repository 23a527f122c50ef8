"""Coefficients that are exact in most models that have them, and are held so if the data agrees."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._engine.dynamics import Dynamics
from .._kernels import DerivedTerms, Points, terms_of, with_terms
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .candidate import Candidate
from .shape_fitting import with_weights

_MOST_DEVIATIONS = 3.0
_MOST_GAP, _NO_ROOM = 0.1, 1e-9
_LEFT_VARIANCE = 1e-4  # A share of what it was, so that the precision stays well conditioned.

# The gradient of a coefficient in the weights, and its exact value.
Condition = tuple[np.ndarray, float]


def with_exact_coefficients(candidate: Candidate) -> Candidate:
    """With the posterior conditioned on each exact value that is within its reach."""
    terms = terms_of(candidate.hyper.kernel)
    if not (isinstance(terms, DerivedTerms) and candidate.problem.coupled):
        return candidate
    weights = np.array(candidate.weights, float).ravel()
    places = np.arange(len(weights)).reshape(len(terms.weights), -1)
    units = dict(_unit_rates(candidate))
    conditions = [*_cancellations(candidate, terms, places), *units.values()]
    if not conditions:
        return candidate
    # The slopes of derived variables come last among each output's weights, and stay at zero.
    free = places[:, : places.shape[1] - terms.slope_of.shape[1]].ravel()
    precision = np.array(candidate.posterior.precision[0], float)
    covariance = np.linalg.inv(precision[np.ix_(free, free)])
    for gradient, value in conditions:
        change, gap = covariance @ gradient[free], value - gradient @ weights
        variance = gradient[free] @ change
        if gap**2 < _MOST_DEVIATIONS**2 * variance:
            weights[free] += change * gap / variance
            covariance -= np.outer(change, change) / variance
            precision += np.outer(gradient, gradient) / (_LEFT_VARIANCE * variance)
    posterior = replace(
        candidate.posterior, precision=precision[None].astype(candidate.states.dtype)
    )
    for entry, (gradient, value) in units.items():
        if np.count_nonzero(gradient) == 1 and abs(gradient @ weights - value) < 1e-9:
            is_term = (gradient != 0).reshape(places.shape)[:, -terms.weights.shape[1] :]
            candidate, weights[gradient != 0] = _in_baseline(candidate, entry, is_term), 0
    weights = weights.reshape(np.shape(candidate.weights))
    return with_weights(replace(candidate, posterior=posterior), weights)


def _in_baseline(candidate: Candidate, entry: tuple[int, int], is_term: np.ndarray) -> Candidate:
    """With a unit rate in the given part, and no room left in its term, so `refine` keeps it."""
    prior, given = candidate.prior, candidate.problem.dynamics.given
    assert given.baseline is not None
    matrix, inner = np.array(given.baseline.matrix), prior.inner(candidate.hyper.kernel)
    matrix[entry] += 1
    sizes = np.asarray(terms_of(inner).weights)
    terms = replace(terms_of(inner), weights=np.where(is_term, _NO_ROOM * sizes, sizes))
    candidate = candidate.with_hyper(kernel=prior.with_inner(with_terms(inner, terms)))
    baseline = replace(given.baseline, matrix=matrix)
    return candidate.with_dynamics(given=replace(given, baseline=baseline))


def _cancellations(candidate: Candidate, terms: Any, places: np.ndarray) -> Iterator[Condition]:
    """Under `conserve`, a flow between two states is absent from the row that follows from them."""
    directions = candidate.prior.directions
    if not candidate.prior.is_projected:
        return
    slots, (factors, sizes) = (
        terms.factors.shape[1],
        map(np.asarray, (terms.factors, terms.weights)),
    )
    own, sizes = places[:, -sizes.shape[1] :][:, :slots], sizes[:, :slots]
    factors = np.sort(factors)
    for mixing in directions[np.count_nonzero(directions, axis=1) > 1]:
        for term in np.unique(factors[sizes > 0], axis=0):
            gradient = np.zeros(places.size)
            gradient[own] = mixing[:, None] * sizes * np.all(factors == term, axis=2)
            if np.count_nonzero(gradient) > 1:
                yield gradient, 0.0


def _unit_rates(candidate: Candidate) -> Iterator[tuple[tuple[int, int], Condition]]:
    """In `dx/dt = c v`, the state `v` is most often the velocity of `x`."""
    slopes = np.asarray(candidate.point.jacobians, float)
    slopes = slopes[candidate.layout.nodes(candidate.states)[1]]
    is_single = np.any(slopes, axis=0).sum(axis=1, keepdims=True) == 1
    is_near = (np.ptp(slopes, axis=0) < 1e-9) & (np.abs(slopes[0] - 1) < _MOST_GAP)
    spread, start = candidate.layout.recording.spread, candidate.centres[np.zeros(2, int)]
    for row, state in np.argwhere(is_single & is_near & ~np.eye(len(spread), dtype=bool)):
        xs = np.array(start.x)
        xs[1, state] += spread[state]
        design = _design(candidate.problem.dynamics, Points(xs, start.u))
        before, after = np.asarray(design, float).reshape(*xs.shape, -1)[:, row]
        yield (row, state), ((after - before) / spread[state], 1.0)


@cold_program
def _design(dynamics: Dynamics, points: Points) -> Any:
    basis = dynamics.basis(coupled=True)
    assert basis is not None
    return basis.design(points)
