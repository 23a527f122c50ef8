"""PySINDy's STLSQ on polynomials, from derivative estimates and from the weak form."""

import warnings
from itertools import product

import numpy as np
import pysindy

from .derivatives import derivative_estimates

DEGREES = (2, 3, 5)
THRESHOLDS = (0.001, 0.01, 0.03, 0.1, 0.2, 0.5)
# PySINDy's default, and next to none: the default swamps the small features of the weak form.
RIDGES = (0.05, 1e-8)
WEAK_HALF_WIDTHS = (1 / 20, 1 / 10)  # As shares of a trajectory's duration.
WEAK_WINDOWS = 100


def monomials(states, powers):
    return np.prod(states[..., None, :] ** powers, axis=-1)


def weak_form(ts, xs, half_width):
    # One library per trajectory, since each has its own times.
    with warnings.catch_warnings(action="ignore"):  # About PySINDy's own axis labels.
        library = pysindy.WeakPDELibrary(
            function_library=pysindy.PolynomialLibrary(max(DEGREES)),
            spatiotemporal_grid=ts,
            H_xt=half_width * (ts[-1] - ts[0]),
            K=WEAK_WINDOWS,
        )
        xs = pysindy.AxesArray(xs, {"ax_time": 0, "ax_coord": 1})
        return np.asarray(library.fit_transform(xs)), np.asarray(library.convert_u_dot_integral(xs))


def regressions(ts, xs, powers):
    """Yields (name, features, labels) at the highest degree; lower degrees drop columns."""
    for name, states, rates in derivative_estimates(ts, xs):
        yield name, monomials(states, powers), rates
    np.random.seed(0)  # PySINDy places its windows with the global generator.
    for half_width in WEAK_HALF_WIDTHS:
        forms = (weak_form(t, x, half_width) for t, x in zip(ts, xs, strict=True))
        try:
            features, labels = zip(*forms, strict=True)
        except ValueError:  # PySINDy fails on a window with one sample; its other settings stand.
            continue
        yield f"weak {half_width}", np.concatenate(features), np.concatenate(labels)


def sparse_field(features, labels, powers, threshold, ridge):
    with warnings.catch_warnings(action="ignore"):  # A wide grid has hopeless corners.
        coefficients = pysindy.STLSQ(threshold, ridge).fit(features, labels).coef_
    used = coefficients.any(axis=0)
    powers, coefficients = powers[used], coefficients[:, used].T
    return lambda states: monomials(states, powers) @ coefficients


def candidates(ts, xs):
    powers = pysindy.PolynomialLibrary(max(DEGREES)).fit(xs[0]).powers_
    for name, features, labels in regressions(ts, xs, powers):
        for degree, threshold, ridge in product(DEGREES, THRESHOLDS, RIDGES):
            kept = powers.sum(axis=1) <= degree
            field = sparse_field(features[:, kept], labels, powers[kept], threshold, ridge)
            yield f"{name}, degree {degree}, threshold {threshold}, ridge {ridge}", field
