"""A default candidate has a smooth kernel, terms, or both. A model holds both, with gates.

Fits of the same shape then share one structure, and with it the user's compiled code.
"""

from typing import Any

import numpy as np

from .._kernels import (
    AbstractKernel,
    DerivedTerms,
    Gated,
    Sum,
    has_remainder,
    lawful_part,
    terms_of,
    with_terms,
)
from .._numerics.trees import replace
from .._solvers import Expansion
from .._solvers.low_rank import LowRankPosterior
from .prior import Prior


def gates_of(inner: Any) -> np.ndarray:
    """How much of the smooth kernel each output of a sparse candidate keeps."""
    return (
        np.asarray(inner.parts[0].gate)
        if has_remainder(inner)
        else np.zeros(len(terms_of(inner).weights))
    )


def whole_kernel(kernel: AbstractKernel, prior: Prior) -> AbstractKernel:
    if prior.no_terms is None or has_remainder(prior.inner(kernel)):
        return kernel
    own = prior.inner(kernel)
    is_sparse = isinstance(own, DerivedTerms)
    smooth, terms = (prior.inner(prior.kernel), own) if is_sparse else (own, prior.no_terms)
    gate = np.full(len(prior.amplitude) if prior.units is None else 1, float(not is_sparse))
    return prior.with_inner(Sum((Gated(smooth, gate), terms)))


def _first_weight(own: Expansion, prior: Prior) -> tuple[int, int]:
    """Where the weights of `own` start among each output's, and how many each output has."""
    whole = whole_kernel(own.kernel, prior).feature_shapes(own.centres).values.shape[-1]
    is_sparse = isinstance(prior.inner(own.kernel), DerivedTerms)
    return (whole - own.coefficients.shape[1] if is_sparse else 0), whole


def padded_expansion(own: Expansion, prior: Prior) -> Expansion:
    coefficients = own.coefficients
    if prior.no_terms is not None:
        (first, whole), size = _first_weight(own, prior), coefficients.shape[1]
        coefficients = np.pad(coefficients, ((0, 0), (first, whole - first - size), (0, 0)))
    elif lawful_part(own.kernel) is None:
        return own
    # The rivals took no part in the fit, so their weights have a mean of zero and their prior.
    inner = prior.inner(whole_kernel(own.kernel, prior))
    kernel = prior.with_inner(with_terms(inner, terms_of(inner).with_rivals_on()))
    return replace(own, kernel=kernel, coefficients=coefficients)


def padded_posterior(posterior: LowRankPosterior, own: Expansion, prior: Prior) -> LowRankPosterior:
    """The weights of the part that is off keep their prior."""
    if prior.no_terms is None:
        return posterior
    (first, whole), known = _first_weight(own, prior), np.asarray(posterior.precision)
    outputs, size = len(own.coefficients) // len(known), own.coefficients.shape[1]
    index = (whole * np.arange(outputs)[:, None] + first + np.arange(size)).ravel()
    precision = np.tile(np.eye(outputs * whole, dtype=known.dtype), (len(known), 1, 1))
    precision[:, index[:, None], index] = known
    return replace(posterior, precision=precision)
