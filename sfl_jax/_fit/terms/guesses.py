"""First guesses of derived variables, coarse enough to screen them all."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..._kernels.links import Feature, Link, feature_index
from .variables import Table, Variable

_MOST_MIXTURES = 240
_HALVES = (0.03, 0.15, 0.6, 2.0)  # Where a saturation is half way, over its feature's mean.


def guesses(table: Table) -> list[Variable]:
    coordinates = range(table.nonlinear)
    found = [each for k in coordinates for each in _of_one(table, k)]
    found += [
        each for pair in itertools.combinations(coordinates, 2) for each in _of_two(table, pair)
    ]
    found += _mixtures(table)
    if table.order:  # A force that saturates is likelier than an energy that does.
        found = [replace(v, link=Link.LOG_COSH) if v.link == Link.TANH else v for v in found]
    return [each for each in found if each.is_valid]


def saturations(table: Table) -> list[Variable]:
    """The denominators of `x / (K + x)`."""
    sizes = ([feature_index(Feature.ABS, k)] for k in range(table.nonlinear))
    found = (_power(table, size, constant, -1) for size in sizes for constant in _HALVES)
    return [each for each in found if each.is_valid]


def _centred(
    table: Table, link: Link, features: Sequence[int], slopes: Sequence[float], middle: float = 0.0
) -> Variable:
    """`slopes` are per deviation of each feature, and `middle` is the mean argument."""
    rows = table.features[list(features)]
    inner = np.asarray(slopes) / np.maximum(rows.std(axis=1), 1e-9)
    parameters = np.array([middle - inner @ rows.mean(axis=1), *inner, 1.0])
    free = (link != Link.EXP, *[True] * len(inner), False)
    return Variable(table, link, (0, *features), parameters, free)


def _waves(table: Table, coordinates: Sequence[int], multiples: Sequence[int]) -> list[Variable]:
    """The sine and cosine of a sum of angles in radians, which have no parameters to fit."""
    features = (0, *(feature_index(Feature.PLAIN, k) for k in coordinates))
    inner, free = table.unit[list(coordinates)] * multiples, (False,) * (len(features) + 1)
    return [
        Variable(table, Link.SINE, features, np.array([phase, *inner, 1.0]), free)
        for phase in (0, np.pi / 2)
    ]


def _power(
    table: Table, features: Sequence[int], constant: float, exponent: float, ratio: float = 1.0
) -> Variable:
    """`constant` is a share of the mean of the rest. A zero, and a common exponent, are held."""
    means = np.maximum(table.features[list(features)].mean(axis=1), 1e-9)
    inner = np.array([1, ratio])[: len(features)] / means
    free = (constant != 0, False, *[True] * (len(features) - 1), exponent not in (-1, 0.5))
    parameters = np.array([constant * inner @ means, *inner, exponent])
    return Variable(table, Link.POWER, (0, *features), parameters, free)


def _of_one(table: Table, k: int) -> Iterator[Variable]:
    plain, size, square, log, reciprocal = ([feature_index(each, k)] for each in Feature)
    yield from _waves(table, [k], [1]) + _waves(table, [k], [2])
    for rate, phase in itertools.product((0.6, 1.1, 1.7, *np.arange(2.4, 10, 0.7)), (0, 1, 2)):
        yield _centred(table, Link.SINE, plain, [rate], phase * np.pi / 3)
    for rate, middle in itertools.product((0.7, 2.0), (-1.5, -0.7, 0, 0.7, 1.5)):
        yield _centred(table, Link.TANH, plain, [rate], rate * middle)
    for rate in (1.0, 4.0, 12.0, 40.0):
        parameters = np.array([0, rate, 1.0])
        yield Variable(table, Link.TANH, (0, *plain), parameters, (False, True, False))
    for rate in (-2.0, -0.9, -0.4, 0.4, 0.9, 2.0):
        yield _centred(table, Link.EXP, plain, [rate])
        if rate < 0 and Feature.RECIPROCAL in table.allowed_features(Link.EXP, k):
            yield _centred(table, Link.EXP, reciprocal, [rate])
    for rate in (-3.0, -1.0):
        yield _centred(table, Link.EXP, square, [rate])
    for exponent in (-2, -1, 0.5, 0.6, 1.5):
        yield _power(table, size, 0, exponent)
    for constant in _HALVES:
        yield _power(table, size, constant, -1)
        yield _power(table, square, constant, -1)
    if table.positive[k]:
        for constant, ratio in itertools.product((0.1, 0.5), (0.3, 1.0, 3.0)):
            yield _power(table, size + square, constant, -1, ratio)
        for constant in (0.0, 0.3):
            parameters = np.array([constant, 1, 1.0])
            yield Variable(table, Link.LOG, (0, *size), parameters, (constant > 0, True, False))
        halves = np.log(np.maximum(np.quantile(table.w[k], [0.15, 0.4, 0.65, 0.9]), 1e-3))
        for order, half in itertools.product((2.5, 6.0), halves):
            parameters = np.array([order * half, -order, 1.0])
            yield Variable(table, Link.LOGISTIC, (0, *log), parameters, (True, True, False))


def _of_two(table: Table, pair: tuple[int, int]) -> Iterator[Variable]:
    plain, size, square, *_ = ([feature_index(f, k) for k in pair] for f in Feature)
    for sign in (-1, 1):
        yield from _waves(table, pair, [sign, 1])
        # Neighbours in a chain act on each other through their difference.
        yield _centred(table, Link.EXP, plain, [sign * 0.7, -sign * 0.7])
        yield _centred(table, Link.TANH, plain, [sign, 1])
    for ratio in (0.3, 1.0, 3.0):
        if table.positive[list(pair)].all():
            yield from (_power(table, size, constant, -1, ratio) for constant in (0, 0.5))
        yield _power(table, square, 0, table.order - 1.5, ratio)
    yield _power(table, square, 0, 0.5)
    yield _power(table, square, 1.0, -1)


def _mixtures(table: Table) -> Iterator[Variable]:
    """Sigmoids, waves and exponentials along random directions in two or three coordinates."""
    rng, count = np.random.default_rng(0), table.nonlinear
    links = (Link.TANH, Link.TANH, Link.TANH, Link.SINE, Link.SINE, Link.EXP)
    for k in range(min(60 * (count - 1), _MOST_MIXTURES)):
        link, chosen = links[k % len(links)], rng.permutation(count)[: rng.integers(2, 4)]
        features = [feature_index(Feature.PLAIN, int(each)) for each in chosen]
        slopes = rng.normal(size=len(chosen)) * (0.5 if link == Link.EXP else 1.0)
        yield _centred(table, link, features, slopes.tolist(), rng.normal() * (link != Link.EXP))
