"""Fitting the parameters of a candidate's derived variables."""

from typing import Any

import jax
import numpy as np

from .._engine.dynamics import Dynamics
from .._engine.inner_parameters import Restricted, restricted
from .._kernels import DerivedTerms, terms_of, with_terms
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .candidate import Candidate

_NEGLIGIBLE_GAIN = 0.02


def _restricted(candidate: Candidate) -> Restricted | None:
    """`None` if no slope has a weight."""
    terms = jax.device_get(terms_of(candidate.hyper.kernel))
    if not (isinstance(terms, DerivedTerms) and np.isfinite(candidate.neg_log_evidence)):
        return None
    weights, is_on = np.asarray(candidate.weights, float), terms.has_slopes
    if not (is_on.any() and weights.reshape(len(is_on), -1)[:, -is_on.shape[1] :][is_on].any()):
        return None
    return restricted(np, terms, weights, np.asarray(candidate.posterior.precision, float)[0])


def moved_parameters(candidate: Candidate, share: float = 1.0) -> Candidate | None:
    """After one Gauss-Newton step in the parameters, with the coefficients projected out.

    It has to be solved again. `None` if the parameters are as good as the data can tell.
    """
    if (found := _restricted(candidate)) is None or found.gain < _NEGLIGIBLE_GAIN:
        return None
    kernel = candidate.hyper.kernel
    return candidate.with_hyper(kernel=with_terms(kernel, found.moved(terms_of(kernel), share)))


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
    if (found := _restricted(candidate)) is None:
        return candidate
    held = with_weights(candidate, found.held)
    return replace(held, neg_log_evidence=candidate.neg_log_evidence + float(found.cost))


def with_weights(candidate: Candidate, weights: np.ndarray) -> Candidate:
    weights = weights.astype(candidate.weights.dtype)
    expansion = _expansion(candidate.problem.dynamics, weights)
    return replace(candidate, weights=weights, expansion=expansion)


@cold_program
def _expansion(dynamics: Dynamics, weights: Any) -> Any:
    return dynamics.field(dynamics.basis(coupled=True), weights).expansion
