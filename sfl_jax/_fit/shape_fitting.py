"""Fitting the free parameters of selected shapes, from the coefficients of their slopes."""

import numpy as np

from .._kernels import AbstractKernel, SelectedTerms
from .._numerics.trees import replace
from .candidate import Candidate
from .library import MONOMIAL_SLOTS
from .prior import Prior
from .search import LONGEST_MOVE

_NEGLIGIBLE_GAIN = 0.02


def _is_slope(terms: SelectedTerms) -> np.ndarray:
    """Each shape has three columns: itself, and its slopes in its two parameters."""
    column = np.arange(terms.weights.shape[1]) - MONOMIAL_SLOTS
    return np.broadcast_to((column >= 0) & (column % 3 > 0), terms.weights.shape)


def _shaped_terms(candidate: Candidate) -> SelectedTerms | None:
    terms = candidate.prior.inner(candidate.hyper.kernel)
    has_shapes = isinstance(terms, SelectedTerms) and np.any(terms.weights[:, MONOMIAL_SLOTS:])
    return terms if has_shapes and np.isfinite(candidate.neg_log_evidence) else None


def _without_slopes(candidate: Candidate, terms: SelectedTerms) -> tuple[np.ndarray, float]:
    """The best weights if those of the slopes are zero, and what that costs in nats."""
    weights, slopes = np.ravel(candidate.weights), _is_slope(terms).ravel()
    precision, rest = np.asarray(candidate.posterior.precision)[0], ~slopes
    change = np.where(slopes, -weights, 0)
    change[rest] = np.linalg.solve(precision[rest][:, rest], -precision[rest] @ change)
    return (weights + change).reshape(terms.weights.shape), float(change @ precision @ change / 2)


def moved_shapes(candidate: Candidate, share: float = 1.0) -> Candidate | None:
    """After one Gauss-Newton step in the parameters, with the coefficients projected out.

    It has to be solved again. `None` if the parameters are as good as the data can tell.
    """
    if (terms := _shaped_terms(candidate)) is None:
        return None
    held, gain = _without_slopes(candidate, terms)
    if gain < _NEGLIGIBLE_GAIN:
        return None

    def by_shape(weights: np.ndarray) -> np.ndarray:
        scaled = np.reshape(weights, terms.weights.shape) * terms.weights
        return scaled[:, MONOMIAL_SLOTS:].reshape(len(scaled), -1, 3)

    sizes = by_shape(held)[..., :1]
    moves = by_shape(candidate.weights)[..., 1:] / np.where(sizes == 0, np.inf, sizes)
    moves /= np.maximum(np.abs(moves).max(axis=-1, keepdims=True) / (LONGEST_MOVE / 2), 1)
    moved = replace(terms, parameters=terms.parameters + share * moves)
    return candidate.with_hyper(kernel=candidate.prior.with_inner(moved))


def with_fitted_shapes(candidate: Candidate, steps: int) -> Candidate:
    """A move of the parameters is kept only if the field without its slopes then scores better."""
    share = 1.0
    for _ in range(steps):
        if (moved := moved_shapes(candidate, share)) is None:
            break
        moved = moved.restarted(candidate.point).settled(1)
        gain = with_final_shapes(candidate).score - with_final_shapes(moved).score
        candidate, share = (moved, min(2 * share, 1)) if gain > 0 else (candidate, share / 4)
        if 0 < gain < 2 * candidate.negligible or share < 0.1:
            break
    return candidate


def with_final_shapes(candidate: Candidate) -> Candidate:
    """The field exactly as its equations print. The posterior keeps the slopes' uncertainty."""
    if (terms := _shaped_terms(candidate)) is None:
        return candidate
    weights, cost = _without_slopes(candidate, terms)
    return replace(
        candidate,
        weights=weights.reshape(candidate.weights.shape),
        expansion=replace(candidate.expansion, coefficients=weights[..., None]),
        cost=candidate.cost + cost,
    )


def without_slope_columns(kernel: AbstractKernel, prior: Prior) -> AbstractKernel:
    if not isinstance(terms := prior.inner(kernel), SelectedTerms):
        return kernel
    return prior.with_inner(replace(terms, weights=np.where(_is_slope(terms), 0, terms.weights)))
