"""The certificate: an error bound for the windows at hand, tight enough to use."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._numerics.trees import ArrayLike
from .._regression.linear import solve
from .._solvers import Noise
from .._windows import Windows
from .._windows.laws import design_law, points_like
from .bound import LINEAR_ONLY, SMOOTH, Bound, log_odds, omitted, require_size
from .dense import DenseProblem, Matrices, largest_eigenvalue, linear_regression
from .truncation_error import Derivative, defect_bounds, root_mean_square


def certificate(
    windows: Windows,
    kernel: AbstractKernel,
    filter: AbstractFilter | None = None,
    x: ArrayLike | None = None,
    u: ArrayLike | None = None,
    *,
    noise: Noise | None = None,
    whiten: bool = True,
    radius: float | None = None,
    derivative: Derivative = None,
    confidence: float = 0.9,
    known: Callable[..., Any] | None = None,
) -> Bound:
    """Bound the root mean square error of `solve`, with the same arguments, at given points.

    The windows may overlap, and the points may lie anywhere: away from the data the bound grows.

    Args:
        x: The query states. By default the samples, weighted by time.
        u: Their inputs.
        noise: The Gaussian noise in the data. `None` says that there is none.
        whiten: If false, certify `solve` without its `noise` argument, on the same noisy data.
        radius: A bound on the kernel norm of the field, less `known`. By default the estimate's
            norm stands in, which tends to be too small.
        derivative: As in `truncation`. By default it is taken from the estimate.
        confidence: The probability, over the noise, with which the bound holds.
    """
    regression = linear_regression(windows, kernel, known, noise)
    odds = log_odds(confidence)
    require_size(radius, "radius")
    weighting = noise if whiten else None
    resolved = regression._replace(noise=weighting).resolved(filter)
    if x is None and u is None:
        law = design_law(windows)
        queries, weights = law.points, np.asarray(law.weights, float)
    else:
        _, queries = points_like(windows.nodes, np.zeros(0) if x is None else x, u)
        if not len(queries):
            raise ValueError("`x` is empty. Give at least one query, or leave it out.")
        weights = np.full(len(queries), 1 / len(queries))
    estimate = None
    if derivative is None:
        estimate = solve(windows, kernel, filter, known=known, noise=weighting)
    defects = defect_bounds(windows, derivative, estimate)

    dense = DenseProblem.of(regression, queries, whiten)
    gains, roots = dense.gains(resolved), np.repeat(np.sqrt(weights), dense.coupled)[:, None]
    # From raw labels to weighted predictions.
    smoother = roots * dense.cross.mT @ (gains[..., None] * dense.rotation) / dense.count
    missed = roots * dense.unexplained(gains * (2 - dense.spectrum * gains)) * roots.T
    norm = dense.norm(resolved) if radius is None else float(radius)
    return Bound(
        subject="the RMS error of the field at the queries",
        regularisation=norm * math.sqrt(largest_eigenvalue(missed)),
        noise=_noise_quantile(smoother, dense, odds),
        bias=_worst_defect(smoother, defects, dense.coupled),
        confidence=confidence,
        constants={
            "windows": dense.count,
            "lam": float(resolved.strength(dense.top)),
            "radius": norm,
            "defect": root_mean_square(defects),
        },
        estimated=omitted(radius=radius, defect=derivative),
        assumptions=(
            "The states at which the kernel is evaluated are exact, so under measurement noise "
            "the bound is approximate.",
            "The labels are free of noise."
            if noise is None
            else "The noise in the labels is Gaussian, with the covariance that `noise` gives.",
            "The field, less `known`, has a kernel norm of at most `radius`.",
            SMOOTH,
            LINEAR_ONLY,
        ),
    )


def _noise_quantile(smoother: Matrices, dense: DenseProblem, odds: float) -> float:
    """The tail bound of Laurent and Massart on a Gaussian quadratic form."""
    if dense.covariance is None:
        return 0.0
    variances = np.maximum(np.linalg.eigvalsh(smoother @ dense.covariance @ smoother.mT), 0)
    total, squares = (dense.shared * np.sum(variances**power) for power in (1, 2))
    return math.sqrt(total + 2 * math.sqrt(odds * squares) + 2 * odds * variances.max())


def _worst_defect(smoother: Matrices, defects: np.ndarray, coupled: int) -> float:
    """The most that errors of these lengths in the labels can add: the lesser of two bounds."""
    blocks = smoother.reshape(len(smoother), -1, coupled, len(defects), coupled)
    by_query = np.sqrt(np.sum(blocks**2, axis=(2, 4))).max(axis=0) @ defects
    by_norm = math.sqrt(largest_eigenvalue(smoother @ smoother.mT)) * np.linalg.norm(defects)
    return float(min(np.linalg.norm(by_query), by_norm))
