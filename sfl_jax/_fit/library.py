"""The terms that the sparse search may choose from, and the kernel that a choice makes."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._kernels import Points, Scales, SelectedTerms, Terms
from .._kernels.polynomial import monomial_factors
from .._kernels.shapes import SHAPES, WAVES, with_slopes
from .._kernels.terms import term_values
from .._numerics.trees import replace

# The prior deviation of a term of unit RMS, in units of its output's RMS rate. Uncentred terms
# cancel, so each may be much larger than their sum.
TERM_DEVIATION = 10.0
SLOPE_WEIGHT = 0.3
MONOMIAL_SLOTS, SHAPE_SLOTS = 14, 3
_HIGHEST_DEGREE = 5
_MOST_MONOMIALS = 60
_MOST_SHAPE_VARIABLES = 4
_SHAPE_COST = 8.0
_PARAMETER_COST = 3.0


class Monomial(NamedTuple):
    factors: tuple[int, ...]


class Curve(NamedTuple):
    kind: int
    argument: int
    multiplier: int
    parameters: tuple[float, float]


class Listed(NamedTuple):
    """A term of the user's `Terms`."""

    position: int


class Entry(NamedTuple):
    """Attributes:
    values: At the nodes: the function and any slopes, scaled so that the function has unit RMS.
    cost: Twice the negative log of its prior odds.
    rank: The degree of a monomial, by which the search forms its starts.
    """

    term: Any
    values: np.ndarray
    size: float
    cost: float
    rank: int


def _entry(term: Any, values: np.ndarray, used: np.ndarray, cost: float, rank: int) -> list[Entry]:
    size = float(np.sqrt(np.mean(values[used, 0] ** 2)))
    if not (np.isfinite(values).all() and size > 0):
        return []
    weights = np.array([1, SLOPE_WEIGHT, SLOPE_WEIGHT])[: values.shape[1]]
    return [Entry(term, values * weights / size, size, cost, rank)]


def monomial_cost(variables: int, degree: int) -> float:
    """Terms of each degree share one part of the prior, and higher degrees get smaller parts."""
    return 2 * math.log(math.comb(variables + degree - 1, degree)) + 2 * degree


def _highest_degree(variables: int) -> int:
    counts = (math.comb(variables + d, d) for d in range(3, _HIGHEST_DEGREE + 1))
    return 2 + sum(count <= _MOST_MONOMIALS for count in counts)


def empty_selection(scales: Scales, outputs: int) -> SelectedTerms:
    variables = len(scales.spread)
    slots = SHAPE_SLOTS if variables <= _MOST_SHAPE_VARIABLES else 0
    shapes = np.zeros((outputs, slots), int)
    return SelectedTerms(
        factors=np.zeros((outputs, MONOMIAL_SLOTS, _highest_degree(variables)), int),
        kinds=shapes,
        arguments=shapes,
        multipliers=shapes,
        parameters=np.zeros((outputs, slots, 2)),
        weights=np.zeros((outputs, MONOMIAL_SLOTS + 3 * slots)),
        unit=scales.spread,
        centre=scales.centre,
        affine=scales.affine,
    )


class DefaultLibrary(NamedTuple):
    """Monomials, and the functions of `SHAPES` times at most one coordinate."""

    scales: Scales
    room = (MONOMIAL_SLOTS, SHAPE_SLOTS)

    def entries(self, nodes: Points, used: np.ndarray, extra: list[Any]) -> list[Entry]:
        scales = self.scales
        w = np.hstack([nodes.x, nodes.u]) / scales.spread
        with_one, variables = np.column_stack([np.ones(len(w)), w]), w.shape[1]
        nonlinear = scales.states if scales.affine else variables
        entries = []
        for row in monomial_factors(variables, _highest_degree(variables)):
            if np.sum(row > nonlinear) <= 1:
                values, rank = with_one[:, row].prod(axis=1, keepdims=True), np.count_nonzero(row)
                cost = monomial_cost(variables, int(rank))
                entries += _entry(Monomial(tuple(row)), values, used, cost, int(rank))

        curves = [term for term in extra if isinstance(term, Curve)]
        # A wave whose frequency is now known may do without a phase of its own.
        curves += [c._replace(kind=k) for c in curves if c.kind in WAVES for k in WAVES[:2]]
        for argument in range(nonlinear if variables <= _MOST_SHAPE_VARIABLES else 0):
            # Noise may push a positive quantity a little below zero.
            positive = w[used, argument].min() > -0.1
            for kind, shape in enumerate(SHAPES):
                multipliers = [
                    k
                    for k in range(variables + 1)
                    if k == 0 or (shape.times_itself if k == argument + 1 else shape.times_others)
                ]
                if positive or not shape.positive:
                    curves += [
                        Curve(kind, argument, k, p) for p in shape.starts for k in multipliers
                    ]
        alone: dict[Curve, np.ndarray] = {}
        for curve in dict.fromkeys(curves):
            shape, key = SHAPES[curve.kind], curve._replace(multiplier=0)
            if key not in alone:
                centre = np.asarray((scales.centre / scales.spread)[curve.argument])
                values = with_slopes(
                    np, shape.value, w[:, curve.argument], centre, np.array(curve.parameters)
                )
                alone[key] = values[: 1 + shape.parameters].T
            cost = _SHAPE_COST + _PARAMETER_COST * shape.parameters + 2 * math.log(variables)
            cost += monomial_cost(variables, curve.multiplier > 0)
            if curve.kind in WAVES:  # A fast wave can follow any noise.
                cost += _PARAMETER_COST * max(curve.parameters[0] - 0.5, 0)
            entries += _entry(
                curve, alone[key] * with_one[:, curve.multiplier, None], used, cost, -1
            )
        return entries

    def kernel(self, like: Any, chosen: list[list[Entry]], amplitude: np.ndarray) -> SelectedTerms:
        empty = empty_selection(self.scales, len(chosen))
        names = ("factors", "kinds", "arguments", "multipliers", "parameters", "weights")
        slots = {name: np.array(getattr(empty, name)) for name in names}
        for output, entries in enumerate(chosen):
            deviation = TERM_DEVIATION * amplitude[output]
            for k, entry in enumerate(e for e in entries if isinstance(e.term, Monomial)):
                slots["factors"][output, k] = entry.term.factors
                slots["weights"][output, k] = deviation / entry.size
            for k, entry in enumerate(e for e in entries if isinstance(e.term, Curve)):
                for name, value in zip(names[1:5], entry.term, strict=True):
                    slots[name][output, k] = value
                weights = np.array([1, SLOPE_WEIGHT, SLOPE_WEIGHT])[: entry.values.shape[1]]
                start = MONOMIAL_SLOTS + 3 * k
                slots["weights"][output, start : start + len(weights)] = (
                    deviation / entry.size * weights
                )
        return replace(empty, **slots)

    def terms(self, kernel: Any) -> list[list[Any]]:
        """The inverse of `kernel`."""
        on = np.asarray(kernel.weights) > 0
        slots = (kernel.kinds, kernel.arguments, kernel.multipliers, kernel.parameters)
        return [
            [Monomial(tuple(row)) for row in kernel.factors[output][on[output, :MONOMIAL_SLOTS]]]
            + [
                Curve._make([*(int(s[output, k]) for s in slots[:3]), tuple(slots[3][output, k])])
                for k in np.flatnonzero(on[output, MONOMIAL_SLOTS::3])
            ]
            for output in range(len(on))
        ]


class ListedLibrary(NamedTuple):
    """The user's `Terms`, after `scaled_to`."""

    library: Terms
    room = (10**6, 0)

    def entries(self, nodes: Points, used: np.ndarray, extra: list[Any]) -> list[Entry]:
        values, variables = (
            np.asarray(term_values(self.library, nodes)),
            nodes.x.shape[1] + nodes.u.shape[1],
        )
        degrees = np.count_nonzero(self.library.factors(variables), axis=1)
        others = values.shape[1] - len(degrees)
        costs = [monomial_cost(variables, int(degree)) for degree in degrees]
        costs += [2 * math.log(max(others, 1)) + 2] * others
        ranks = [*degrees, *[1] * others]
        allowed = np.asarray(self.library.weights).reshape(-1, values.shape[1])[0] > 0
        return [
            entry
            for k in np.flatnonzero(allowed)
            for entry in _entry(Listed(int(k)), values[:, k, None], used, costs[k], int(ranks[k]))
        ]

    def kernel(self, like: Any, chosen: list[list[Entry]], amplitude: np.ndarray) -> Terms:
        weights = np.zeros(np.shape(like.weights))
        for output, entries in enumerate(chosen):
            for entry in entries:
                weights[output, entry.term.position] = TERM_DEVIATION / entry.size
        return replace(like, weights=weights, log_variance=2 * np.log(amplitude))

    def terms(self, kernel: Any) -> list[list[Any]]:
        return [[Listed(int(k)) for k in np.flatnonzero(row)] for row in np.asarray(kernel.weights)]
