"""Fitting the free parameters of selected shapes, from the coefficients of their slopes."""

import numpy as np

from .._kernels import AbstractKernel
from .._numerics.trees import replace
from .candidate import Candidate
from .library import MONOMIAL_SLOTS, SHAPE_SLOTS
from .parts import Part
from .prior import Prior
from .search import LONGEST_MOVE

_COLUMNS = 3 * SHAPE_SLOTS  # They come last among each output's features.


def _has_shapes(candidate: Candidate, prior: Prior) -> bool:
    if not (prior.is_default and candidate.part is not Part.SMOOTH):
        return False
    weights = prior.terms_of(candidate.hyper.kernel).weights
    return bool(
        np.any(weights[:, MONOMIAL_SLOTS:]) and np.isfinite(candidate.scored.neg_log_evidence)
    )


def _without_slopes(candidate: Candidate) -> tuple[np.ndarray, float]:
    """The best coefficients if those of the slopes are zero, and what that costs in nats."""
    solved = np.array(candidate.estimate.expansion.coefficients)
    precision = np.asarray(candidate.scored.posterior.precision)[0]
    own = solved[:, -len(precision) // len(solved) :, 0]  # Of the part of the kernel that is on.
    slopes, terms = np.zeros((2, *own.shape), bool)
    slopes[:, -_COLUMNS:] = np.arange(_COLUMNS) % 3 > 0
    terms[:, -_COLUMNS - MONOMIAL_SLOTS :] = True
    slopes, rest = slopes.ravel(), (terms & ~slopes).ravel()
    change = np.where(slopes, -own.ravel(), 0)
    change[rest] = np.linalg.solve(precision[rest][:, rest], -precision[rest] @ change)
    own += change.reshape(own.shape)
    return solved, float(change @ precision @ change / 2)


def with_moved_shapes(candidate: Candidate, prior: Prior) -> Candidate:
    """One Gauss-Newton step in the parameters, with the coefficients projected out."""
    if not _has_shapes(candidate, prior):
        return candidate
    terms = prior.terms_of(candidate.hyper.kernel)

    def by_shape(coefficients: np.ndarray) -> np.ndarray:
        scaled = coefficients[:, -_COLUMNS:, 0] * terms.weights[:, -_COLUMNS:]
        return scaled.reshape(len(scaled), SHAPE_SLOTS, 3)

    sizes = by_shape(_without_slopes(candidate)[0])[..., :1]
    slopes = by_shape(np.asarray(candidate.estimate.expansion.coefficients))[..., 1:]
    moves = slopes / np.where(sizes == 0, np.inf, sizes)
    moves /= np.maximum(np.abs(moves).max(axis=-1, keepdims=True) / (LONGEST_MOVE / 2), 1)
    terms = replace(terms, parameters=terms.parameters + moves)
    return candidate.with_hyper(kernel=prior.with_terms(candidate.hyper.kernel, terms))


def with_final_shapes(candidate: Candidate, prior: Prior) -> Candidate:
    """The field exactly as its equations print. The posterior keeps the slopes' uncertainty."""
    if not _has_shapes(candidate, prior):
        return candidate
    coefficients, cost = _without_slopes(candidate)
    expansion = replace(candidate.estimate.expansion, coefficients=coefficients)
    return replace(candidate.changed(expansion=expansion), cost=candidate.cost + cost)


def without_slope_columns(kernel: AbstractKernel, prior: Prior) -> AbstractKernel:
    if not prior.is_default:
        return kernel
    terms = prior.terms_of(kernel)
    weights = np.array(terms.weights)
    weights[:, MONOMIAL_SLOTS:] *= np.arange(weights.shape[1] - MONOMIAL_SLOTS) % 3 == 0
    return prior.with_terms(kernel, replace(terms, weights=weights))
