"""PySINDy's STLSQ on polynomials and waves, from derivative estimates and from the weak form."""

import warnings
from itertools import combinations, product

import numpy as np
import pysindy

from .derivatives import derivative_estimates

DEGREES = (2, 3, 5)
WAVE_DEGREES = (1, 2)  # Of the monomials that go with sines and cosines.
THRESHOLDS = (0.001, 0.01, 0.03, 0.1, 0.2, 0.5)
# PySINDy's default, and next to none: the default swamps the small features of the weak form.
RIDGES = (0.05, 1e-8)
WEAK_HALF_WIDTHS = (1 / 20, 1 / 10)  # As shares of a trajectory's duration.
WEAK_WINDOWS = 100


def monomials(states, powers):
    return np.prod(states[..., None, :] ** powers, axis=-1)


def waves(states):
    """The sine and cosine of each state and of each difference, and the first times each state."""
    columns = list(np.moveaxis(np.asarray(states), -1, 0))
    own, mixed = (
        [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        for angles in (columns, [a - b for a, b in combinations(columns, 2)])
    )
    return np.stack([*own, *mixed, *(a * b for a, b in product(own, columns))], axis=-1)


def terms(states, powers):
    return np.concatenate([monomials(states, powers), waves(states)], axis=-1)


class Library(pysindy.PolynomialLibrary):
    """Monomials and then waves, in the form that the weak library takes."""

    def fit(self, xs, y=None):
        super().fit(xs)
        self.n_output_features_ += waves(np.zeros(self.n_features_in_)).size
        return self

    def transform(self, xs):
        if isinstance(xs, list):
            return [self.transform(each) for each in xs]
        return pysindy.AxesArray(terms(np.asarray(xs), self.powers_), xs.axes)


def weak_form(ts, xs, half_width):
    # One library per trajectory, since each has its own times.
    with warnings.catch_warnings(action="ignore"):  # About PySINDy's own axis labels.
        library = pysindy.WeakPDELibrary(
            function_library=Library(max(DEGREES)),
            spatiotemporal_grid=ts,
            H_xt=half_width * (ts[-1] - ts[0]),
            K=WEAK_WINDOWS,
        )
        xs = pysindy.AxesArray(xs, {"ax_time": 0, "ax_coord": 1})
        return np.asarray(library.fit_transform(xs)), np.asarray(library.convert_u_dot_integral(xs))


def regressions(ts, xs, powers):
    """Yields (name, features, labels) with every term; smaller libraries drop columns."""
    for name, states, rates in derivative_estimates(ts, xs):
        yield name, terms(states, powers), rates
    np.random.seed(0)  # PySINDy places its windows with the global generator.
    for half_width in WEAK_HALF_WIDTHS:
        forms = (weak_form(t, x, half_width) for t, x in zip(ts, xs, strict=True))
        try:
            features, labels = zip(*forms, strict=True)
        except ValueError:  # PySINDy fails on a window with one sample; its other settings stand.
            continue
        yield f"weak {half_width}", np.concatenate(features), np.concatenate(labels)


def sparse_field(features, labels, powers, kept, threshold, ridge):
    coefficients = np.zeros((len(kept), labels.shape[1]))
    with warnings.catch_warnings(action="ignore"):  # A wide grid has hopeless corners.
        coefficients[kept] = pysindy.STLSQ(threshold, ridge).fit(features[:, kept], labels).coef_.T
    plain, wavy = np.split(coefficients, [len(powers)])
    used = plain.any(axis=1)
    if not wavy.any():
        return lambda states: monomials(states, powers[used]) @ plain[used]
    return lambda states: monomials(states, powers[used]) @ plain[used] + waves(states) @ wavy


def libraries(powers):
    """Yields (name, which columns it keeps)."""
    size, degrees = powers.shape[1], powers.sum(axis=1)
    wave = np.arange(waves(np.zeros(size)).size)
    for degree in DEGREES:
        yield f"degree {degree}", np.append(degrees <= degree, wave < 0)
    counts = {"waves": 2 * size, "waves of differences": size * (size + 1), "all waves": len(wave)}
    for degree, (name, count) in product(WAVE_DEGREES, counts.items()):
        yield f"degree {degree} and {name}", np.append(degrees <= degree, wave < count)


def candidates(ts, xs):
    powers = pysindy.PolynomialLibrary(max(DEGREES)).fit(xs[0]).powers_
    for name, features, labels in regressions(ts, xs, powers):
        for (library, kept), threshold, ridge in product(libraries(powers), THRESHOLDS, RIDGES):
            field = sparse_field(features, labels, powers, kept, threshold, ridge)
            yield f"{name}, {library}, threshold {threshold}, ridge {ridge}", field
