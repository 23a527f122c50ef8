"""The constants through which a filter enters the bounds."""

from typing import NamedTuple

import numpy as np

from .._filters import AbstractFilter
from .._regression.linear import expect
from .dense import filter_values, require_between

_GRID = 4096


class FilterConstants(NamedTuple):
    """For `g` the filter and every eigenvalue `s`:

    Attributes:
        lam: The filter's strength.
        D: `|s g(s)| ≤ D`.
        E: `|g(s)| ≤ E / lam`.
        gamma: `|1 - s g(s)| s^r ≤ gamma lam^r`.
    """

    lam: float
    D: float
    E: float
    gamma: float


def require_qualified(filter: AbstractFilter, r: float) -> None:
    expect(filter, AbstractFilter, "filter", "a filter such as `sfl.Tikhonov(1e-3)`")
    if require_between(r, "r") > filter.qualification:
        raise ValueError(
            f"r = {r:g} is above the qualification of {type(filter).__name__}, which is "
            f"{filter.qualification:g}: it gains nothing from a smoother target. Lower `r`, or use "
            "`IteratedTikhonov` with more iterations, `GradientFlow` or `SpectralCutoff`."
        )


def filter_constants(filter: AbstractFilter, r: float = 0.5, top: float = 1.0) -> FilterConstants:
    """Measure any filter on a fine grid of eigenvalues from 0 to `top`."""
    require_qualified(filter, r)
    top = require_between(top, "top")
    if np.ndim(strength := filter.strength(top)):
        raise ValueError("The filter holds several values of `lam`. Give it one.")
    lam = float(strength)
    edges = lam * (1 + 4 * np.finfo(strength.dtype).eps * np.array([-1, 1]))  # Around a jump.
    logarithmic = np.geomspace(1e-4 * min(lam, top), top, _GRID)
    spectrum = np.minimum(np.hstack([logarithmic, np.linspace(0, top, _GRID), edges]), top)
    gains = filter_values(filter, spectrum, top)
    # Far above `lam` the residual is pure rounding, which `(s / lam)^r` would blow up.
    left_over = np.maximum(np.abs(1 - spectrum * gains) - 16 * np.finfo(strength.dtype).eps, 0)
    peaks = (spectrum * gains, lam * gains, left_over * (spectrum / lam) ** r)
    return FilterConstants(lam, *(float(np.abs(values).max()) for values in peaks))
