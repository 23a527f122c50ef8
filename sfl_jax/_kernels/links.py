"""Derived variables `link(q)`, where `q` is a sparse sum of features of single coordinates.

Features are functions of `w = x / unit`, where `unit` is the coordinate's spread in the data. The
functions here take NumPy or `jax.numpy` as `xp`, and are finite for any finite argument.
"""

import math
from enum import IntEnum
from typing import Any


class Link(IntEnum):
    SINE = 0
    TANH = 1
    LOGISTIC = 2
    EXP = 3
    POWER = 4
    LOG = 5
    LOG_COSH = 6  # The potential of a force that saturates.


class Feature(IntEnum):
    PLAIN = 0
    ABS = 1
    SQUARE = 2
    LOG = 3
    RECIPROCAL = 4


def feature_index(feature: Feature, coordinate: int) -> int:
    """Its row in `feature_table`. Row zero is the constant."""
    return 1 + len(Feature) * coordinate + feature


def feature_at(index: int) -> tuple[Feature, int]:
    coordinate, feature = divmod(int(index) - 1, len(Feature))
    return Feature(feature), coordinate


def smooth_abs(xp: Any, w: Any) -> Any:
    """`|w|`, rounded off so that powers and logarithms have a slope at zero."""
    return xp.sqrt(w**2 + 1e-16)


def feature_table(xp: Any, w: Any) -> Any:
    """From one row for each coordinate, one row for each feature."""
    size = smooth_abs(xp, w)
    table = xp.stack([w, size, w**2, xp.log(size), 1 / size], axis=1)
    return xp.concatenate([xp.ones_like(w[:1]), table.reshape(len(Feature) * len(w), w.shape[1])])


def link_value(xp: Any, link: Link, q: Any, exponent: Any) -> Any:
    match link:
        case Link.SINE:
            return xp.sin(q)
        case Link.TANH:
            return xp.tanh(q)
        case Link.LOGISTIC:
            return (1 + xp.tanh(q / 2)) / 2
        case Link.EXP:
            return xp.exp(xp.minimum(q, 30))
        case Link.POWER:
            return xp.exp(xp.minimum(exponent * xp.log(smooth_abs(xp, q)), 30))
        case Link.LOG:
            return xp.log(smooth_abs(xp, q))
        case Link.LOG_COSH:
            return xp.logaddexp(q, -q) - math.log(2)


def link_slope(xp: Any, link: Link, q: Any, exponent: Any, value: Any) -> Any:
    """The derivative in `q`."""
    match link:
        case Link.SINE:
            return xp.cos(q)
        case Link.TANH:
            return 1 - value**2
        case Link.LOGISTIC:
            return value * (1 - value)
        case Link.EXP:
            return value
        case Link.POWER:
            return exponent * value * q / smooth_abs(xp, q) ** 2
        case Link.LOG:
            return q / smooth_abs(xp, q) ** 2
        case Link.LOG_COSH:
            return xp.tanh(q)
