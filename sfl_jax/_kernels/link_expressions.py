"""Derived variables as a person would write them, in the user's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._symbolic import Expression, call, number, total
from .links import Feature, Link, feature_at

_DEGREES = {Feature.SQUARE: 2, Feature.LOG: 0, Feature.RECIPROCAL: -1}
# A larger constant stays inside an exponential, or its coefficient would leave float32.
_LARGEST_LOG_FACTOR = 60


class Coordinate(NamedTuple):
    name: Expression
    unit: float
    positive: bool  # In the data. Its absolute value then prints as itself.


class _Summand(NamedTuple):
    coefficient: float
    feature: Feature
    of: Coordinate


def derived_expression(
    link: Link,
    features: Sequence[int],
    parameters: Sequence[float],
    coordinates: Sequence[Coordinate],
) -> tuple[float, Expression]:
    """A factor and an expression. The first feature is the constant; the exponent comes last."""
    constant, summands = parameters[0], []
    for index, value in sorted(zip(features[1:], parameters[1:-1], strict=True)):
        if index:
            feature, k = feature_at(index)
            unit = coordinates[k].unit
            summands.append(
                _Summand(value / unit ** _DEGREES.get(feature, 1), feature, coordinates[k])
            )
            constant -= value * math.log(unit) * (feature == Feature.LOG)
    match link:
        case Link.SINE:
            return _wave(constant, summands)
        case Link.TANH | Link.LOG_COSH:
            sign = math.copysign(1, summands[0].coefficient)
            q = _sum(summands, sign) + sign * constant
            is_odd = link == Link.TANH
            return (sign, call("tanh", q)) if is_odd else (1.0, call("log", call("cosh", q)))
        case Link.LOGISTIC if len(summands) == 1 and summands[0].feature == Feature.LOG:
            return 1.0, _hill(constant, summands[0])
        case Link.LOGISTIC:
            return 1.0, 1 / (1 + call("exp", _sum(summands, -1) - constant))
        case Link.EXP if abs(constant) < _LARGEST_LOG_FACTOR:
            return math.exp(constant), call("exp", _sum(summands))
        case Link.EXP:
            return 1.0, call("exp", _sum(summands) + constant)
        case Link.POWER:
            lead = abs(summands[0].coefficient)
            base = constant / lead + _sum(summands, 1 / lead)
            return lead ** parameters[-1], _power(base, parameters[-1])
        case Link.LOG:
            return 1.0, call("log", constant + _sum(summands))


def _tidy(value: float) -> float:
    """Undoes the rounding that a change of units leaves on a whole number."""
    return round(value) if math.isclose(value, round(value), rel_tol=1e-12) else value


def _size(coordinate: Coordinate) -> Expression:
    return coordinate.name if coordinate.positive else call("abs", coordinate.name)


def _sum(summands: Sequence[_Summand], factor: float = 1.0) -> Expression:
    def written(summand: _Summand) -> Expression:
        x, size = summand.of.name, _size(summand.of)
        forms = x, size, x**2, call("log", size), 1 / size
        return _tidy(factor * summand.coefficient) * forms[summand.feature]

    return total(map(written, sorted(summands, key=lambda each: factor * each.coefficient < 0)))


def _wave(phase: float, summands: Sequence[_Summand]) -> tuple[float, Expression]:
    sign = math.copysign(1, summands[-1].coefficient)
    angle, quarters = _sum(summands, sign), _tidy(8 + sign * phase % math.tau / (math.pi / 2))
    if quarters != round(quarters):
        halves = round(sign * phase / math.pi)
        return sign * (-1) ** halves, call("sin", angle + (sign * phase - halves * math.pi))
    return sign * (-1) ** (int(quarters) // 2), call("cos" if quarters % 2 else "sin", angle)


def _hill(constant: float, summand: _Summand) -> Expression:
    order, x = _tidy(abs(summand.coefficient)), _size(summand.of)
    half = _tidy(math.exp(-constant / summand.coefficient))
    if summand.coefficient < 0:
        return 1 / (1 + (x / half) ** order)
    return x**order / (number(half) ** order + x**order)


def _power(base: Expression, exponent: float) -> Expression:
    power = call("sqrt", base) if abs(exponent) == 0.5 else base ** abs(exponent)
    return power if exponent > 0 else 1 / power
