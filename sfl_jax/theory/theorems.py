"""Theorems 1 and 2: finite-sample bounds for independent windows.

They show rates and are far too loose for error bars. For those, use `certificate`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._data import Trajectories
from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._numerics.trees import replace
from .._regression.flow_rows import flow_rows
from .._regression.linear import solve
from .._windows import Windows
from .._windows.observability import observability
from .bound import LINEAR_ONLY, SMOOTH, Bound, log_odds, omitted, require_size
from .constants import filter_constants, require_qualified
from .dense import DenseProblem, linear_regression, refuse_model
from .spectrum import observed_share, on_design
from .truncation_error import Derivative, defect_bounds, root_mean_square

# The proof carries an operator inequality to powers up to 1, and that power is `r - 1/2`.
_LARGEST_EXPONENT = 1.5
_BLIND = 1e-6


def flow_bound(
    data: Trajectories,
    kernel: AbstractKernel,
    filter: AbstractFilter,
    *,
    r: float = 0.5,
    radius: float | None = None,
    label_noise: float | None = None,
    defect: float | None = None,
    confidence: float = 0.9,
    ratios: int = 0,
    step_kernel: AbstractKernel | None = None,
    ratio_kernel: AbstractKernel | None = None,
) -> Bound:
    """Theorem 1, for `solve_flow` with the same arguments and no `noise`.

    It bounds the root mean square of `|learned flow - true flow| / h` under the step law.

    Args:
        r: The source exponent of `(flow(x, h) - x) / h`: from 1/2 up to the filter's qualification.
        radius: Its source norm; at `r = 1/2`, its norm in the product kernel's space. There it
            may be left out, and the estimate's norm stands in.
        label_noise: A bound on the length of the noise in `(x[k+1] - x[k]) / h`. By default the
            largest residual stands in.
        defect: The root mean square of any systematic error in those labels. It is 0 unless the
            inputs are smooth, and then it is required.
        confidence: The probability with which the bound holds.
    """
    refuse_model(data)
    _check_arguments(filter, r, radius, label_noise)
    require_size(defect, "defect")
    rows, product, _ = flow_rows(data, kernel, ratios, step_kernel, ratio_kernel)
    if defect is None and data.input_mode == "smooth":
        raise ValueError(
            "`solve_flow` replaces a smooth input by its mean over each step, which biases the "
            "labels by O(h²). Pass the root mean square of that error as `defect=`."
        )
    dense = DenseProblem.of(linear_regression(rows, product))
    bound = _regression_bound(dense, filter, r, radius, label_noise, defect or 0.0, confidence)
    return replace(
        bound,
        subject="the RMS error of (flow(x, h) - x) / h",
        constants=bound.constants | {"longest_step": float(product.longest_step)},
        estimated=(*bound.estimated, "longest_step"),
        assumptions=(
            *bound.assumptions,
            "The step kernel's centre and scale come from the sample, but count as fixed.",
        ),
    )


def field_bound(
    windows: Windows,
    kernel: AbstractKernel,
    filter: AbstractFilter,
    *,
    r: float = 0.5,
    radius: float | None = None,
    label_noise: float | None = None,
    derivative: Derivative = None,
    basis: Callable[..., Any] | None = None,
    confidence: float = 0.9,
    known: Callable[..., Any] | None = None,
) -> Bound:
    """Theorem 2, for `solve` with the same arguments and no `noise`.

    It bounds the time-weighted root mean square error of the field.

    Args:
        r: The source exponent of the field, less `known`, for the kernel pushed through `B`.
        radius: Its source norm; at `r = 1/2`, its norm in the kernel's space. There it may be left
            out, and the estimate's norm stands in.
        label_noise: A bound on the length of the noise in a label. By default the largest
            residual stands in.
        derivative: As in `truncation`. By default it is taken from the estimate.
        basis: As in `sfl.observability`: a subspace that holds the error. By default the bound
            uses `regularised_observability`, which needs none.
        confidence: The probability with which the bound holds.
    """
    regression = linear_regression(windows, kernel, known)
    _check_arguments(filter, r, radius, label_noise)
    estimate = solve(windows, kernel, filter, known=known) if derivative is None else None
    defect = root_mean_square(defect_bounds(windows, derivative, estimate))
    dense, weights = on_design(regression)
    bound = _regression_bound(dense, filter, r, radius, label_noise, defect, confidence)
    if basis is None:
        seen = observed_share(dense, weights, bound.constants["lam"])
        space = "The regularised observability of the sample equals that of its law."
    else:
        seen = float(observability(windows, basis))
        space = "The error lies in the span of `basis`, whose observability equals the sample's."
        if seen < _BLIND:
            raise ValueError(
                "The windows are blind to a field in the span of `basis`, so nothing bounds the "
                "error. Use a smaller basis or none, more varied steps, or more data."
            )
    return replace(
        bound,
        subject="the time-weighted RMS error of the field",
        regularisation=bound.regularisation / seen,
        noise=bound.noise / seen,
        bias=bound.bias / seen,
        constants=bound.constants | {"observability": seen},
        estimated=(*bound.estimated, *omitted(defect=derivative), "observability"),
        assumptions=(*bound.assumptions, space, SMOOTH),
    )


def _check_arguments(
    filter: AbstractFilter, r: float, radius: float | None, label_noise: float | None
) -> None:
    require_qualified(filter, r)
    if r < 0.5:
        raise ValueError(f"The bound needs r ≥ 1/2, a target in the kernel's space; got {r:g}.")
    if r > 0.5 and radius is None:
        raise ValueError("An exponent above 1/2 means nothing without its `radius`. Pass both.")
    require_size(radius, "radius")
    require_size(label_noise, "label_noise")


def _regression_bound(
    dense: DenseProblem,
    filter: AbstractFilter,
    r: float,
    radius: float | None,
    label_noise: float | None,
    defect: float,
    confidence: float,
) -> Bound:
    """The bound on `sqrt(|B error|² + lam |error|²_kernel)` that both theorems start from."""
    estimated = ("kappa2", *omitted(radius=radius, label_noise=label_noise))
    power, kappa2 = min(r, _LARGEST_EXPONENT), dense.kappa2
    lam, D, E, gamma = filter_constants(filter, power, dense.top)
    dense.require_resolved(lam)
    radius = dense.norm(filter) if radius is None else float(radius)
    if label_noise is None:
        left_over = (1 - dense.spectrum * dense.gains(filter))[..., None] * dense.labels
        residuals = (dense.rotation.mT @ left_over).reshape(len(left_over), dense.count, -1)
        label_noise = math.sqrt(np.sum(residuals**2, axis=(0, 2)).max())

    deviation = math.sqrt(2 * (math.log(4) + log_odds(confidence)) / dense.count)
    theta = 1 + math.sqrt(2) * kappa2 * deviation / lam
    smoothing = max(1, 2 ** (power - 1)) * (1 + gamma) * (theta * lam) ** power
    return Bound(
        subject="",
        regularisation=smoothing * radius * kappa2 ** (r - power),
        noise=math.sqrt(theta * (D + E) * E * kappa2 / lam) * label_noise * deviation,
        bias=math.sqrt(theta * D * (D + E)) * defect,
        confidence=confidence,
        constants={
            "windows": dense.count,
            "lam": lam,
            "r": r,
            "radius": radius,
            "label_noise": float(label_noise),
            "defect": defect,
            "kappa2": kappa2,
            "theta": theta,
            "D": D,
            "E": E,
            "gamma": gamma,
        },
        estimated=estimated,
        assumptions=(
            "The windows are independent draws from one law. Those along a trajectory are not.",
            "The states at which the kernel is evaluated are exact.",
            "The noise in a label has mean zero, and its length is at most `label_noise`.",
            "The target meets the source condition with `r` and `radius`.",
            "`kappa2`, the sample's largest, bounds the kernel's diagonal on the whole law.",
            LINEAR_ONLY,
        ),
    )
