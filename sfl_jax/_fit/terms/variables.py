"""Derived variables and terms on the host, with the prior over them.

A cost is twice the negative log of a structure's prior odds.
"""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..._kernels.links import (
    Feature,
    Link,
    feature_at,
    feature_table,
    link_slope,
    link_value,
    smooth_abs,
)
from .subsets import orders

# The prior deviation of a term of unit RMS, in units of its output's RMS rate. Uncentred terms
# cancel, so each may be much larger than their sum.
TERM_DEVIATION = 10.0
# The prior deviation of each free parameter, as the RMS change that it makes in a link's argument.
INNER_DEVIATION = 2.0
TERM_SLOTS, VARIABLE_SLOTS, SLOPE_SLOTS = 14, 4, 10  # For each output.
FEATURE_SLOTS = 5
_MOST_OFFSET = 4.0
_LINK_COST = 6.0
_PARAMETER_COST = 1.5
_ODD_COST = 5.0
_REPEAT_COST = 2.0
_IDLE, _IDLE_COST = 1e-3, 30.0
_LEAST_PART = 0.1
_WIDEST_ARGUMENT = 100.0
_LARGEST_EXPONENT = 6.0


@cache
def monomial_cost(variables: int, degree: int) -> float:
    """Terms of each degree share one part of the prior, and higher degrees get smaller parts."""
    return 2 * math.log(math.comb(variables + degree - 1, degree)) + 2 * degree


@cache
def _monomials(count: int, nonlinear: int, degree: int) -> tuple[tuple[int, ...], ...]:
    combinations = itertools.combinations_with_replacement
    every = (each for d in range(degree + 1) for each in combinations(range(count), d))
    return tuple(each for each in every if len(each) < 2 or each[-2] < nonlinear)


def term_sizes(values: np.ndarray, least: float) -> np.ndarray:
    """The RMS of each row, or less for one that varies little, but at least `least` times that.

    Far from zero, as with temperatures in kelvin, a term is mostly cancelled by the constant.
    """
    squares = np.einsum("ij,ij->i", values, values) / values.shape[-1]
    if least == 1:
        return np.sqrt(squares)
    return np.sqrt(np.clip(_MOST_OFFSET**2 * values.var(axis=-1), least**2 * squares, squares))


def least_size(coordinates: np.ndarray) -> float:
    """For `term_sizes`: what the coordinate that is furthest from zero calls for."""
    moving = coordinates[np.ptp(coordinates, axis=1) > 0]
    return float(np.min(term_sizes(moving, 0.01) / term_sizes(moving, 1), initial=1))


class Table:
    """The coordinates at the nodes, over their units, and the functions that terms are made of.

    Attributes:
        nonlinear: How many coordinates may enter derived variables. A term has at most one other.
        degree: The highest of a plain monomial.
        faces: For the rate of each state that must stay positive, nodes where it is zero.
        order: One if the terms are of potentials, whose slopes are the field.
    """

    def __init__(
        self,
        w: np.ndarray,
        unit: np.ndarray,
        positive: np.ndarray,
        nonlinear: int,
        degree: int,
        order: int = 0,
    ):
        self.w, self.unit, self.positive = w, unit, positive
        self.nonlinear, self.degree, self.order = nonlinear, degree, order
        self.least_size = least_size(w)
        self.faces: dict[int, Table] = {}
        self._idle: dict[tuple[int, ...], bool] = {}
        self._monomials: dict[tuple[int, ...], np.ndarray] = {}

    @cached_property
    def features(self) -> np.ndarray:
        return feature_table(np, self.w)

    def monomials(self, degree: int) -> list[tuple[int, ...]]:
        """Up to this degree, each as its coordinates."""
        return list(_monomials(len(self.w), self.nonlinear, degree))

    @property
    def simplest(self) -> list[tuple[int, ...]]:
        """The monomials of a linear field, or for a potential those in one coordinate each."""
        return [each for each in self.monomials(1 + self.order) if len(set(each)) < 2]

    def monomial(self, coordinates: tuple[int, ...]) -> np.ndarray:
        if coordinates not in self._monomials:
            self._monomials[coordinates] = self.w[list(coordinates)].prod(axis=0)
        return self._monomials[coordinates]

    def cost(self, monomial: tuple[int, ...], is_alone: bool = True) -> float:
        """Alone in a potential, it costs what its slope would in a field."""
        if monomial not in self._idle:
            self._idle[monomial] = any(self._is_idle(monomial, k) for k in range(len(monomial)))
        degree = max(len(monomial) - self.order * is_alone, 0)
        return monomial_cost(len(self.w), degree) + _IDLE_COST * self._idle[monomial]

    def _is_idle(self, monomial: tuple[int, ...], k: int) -> bool:
        """Whether a factor varies only where the rest is zero, as a step does after a rest."""
        rest, factor = self.monomial(monomial[:k] + monomial[k + 1 :]) ** 2, self.w[monomial[k]]
        weights = rest / max(rest.sum(), 1e-300)
        return bool(weights @ (factor - weights @ factor) ** 2 < _IDLE * factor.var())

    def allowed_features(self, link: Link, coordinate: int) -> list[Feature]:
        positive = self.positive[coordinate]
        if link in (Link.POWER, Link.LOG):
            return [Feature.ABS, Feature.SQUARE] + [Feature.PLAIN] * (not positive)
        if link == Link.EXP:
            is_far_from_zero = self.w[coordinate].min() > 0.1
            return [Feature.PLAIN, Feature.SQUARE] + [Feature.RECIPROCAL] * int(is_far_from_zero)
        return [Feature.PLAIN] + [Feature.LOG] * int(positive and link == Link.LOGISTIC)


@dataclass(frozen=True, eq=False)
class Variable:
    """`link(Σ parameter * feature)`, laid out as in `DerivedTerms`.

    Where scaling the variable would change nothing, one parameter is not free: the constant of an
    exponential, and the first feature of a power.
    """

    table: Table
    link: Link
    features: tuple[int, ...]
    parameters: np.ndarray
    free: tuple[bool, ...]

    @cached_property
    def argument(self) -> np.ndarray:
        return self.parameters[:-1] @ self.table.features[list(self.features)]

    @cached_property
    def values(self) -> np.ndarray:
        return link_value(np, self.link, self.argument, self.parameters[-1])

    @property
    def coordinates(self) -> list[int]:
        return [feature_at(index)[1] for index in self.features[1:]]

    @property
    def parts(self) -> np.ndarray:
        """How much each feature moves the argument, over the most that any does."""
        parts = np.abs(self.parameters[1:-1]) * self.table.features[list(self.features[1:])].std(1)
        return parts / max(parts.max(), 1e-300)

    @cached_property
    def numerators(self) -> list[tuple[int, ...]]:
        """The monomials that make a saturation of it, if it is a reciprocal with a constant."""
        if self.link != Link.POWER or self.parameters[-1] != -1 or self.parameters[0] <= 0:
            return []
        kinds = map(feature_at, self.features[1:])
        return [(k,) * (1 + (feature == Feature.SQUARE)) for feature, k in kinds]

    @cached_property
    def form(self) -> tuple:
        """What stays as it is while the parameters are fitted."""
        return self.link, frozenset(zip((*self.features, -1), self.free, strict=True))

    @property
    def _is_polynomial(self) -> bool:
        """Whether it is a power that monomials could write out, or very nearly."""
        exponent, kinds = self.parameters[-1], map(feature_at, self.features[1:])
        is_whole = exponent > 0.5 and abs(exponent - round(exponent)) < 0.05
        has_kink = any(kind == Feature.ABS and not self.table.positive[k] for kind, k in kinds)
        return bool(self.link == Link.POWER and is_whole and not (has_kink and round(exponent) % 2))

    @cached_property
    def is_valid(self) -> bool:
        q, exponent = self.argument, self.parameters[-1]
        # A round coefficient means nothing where the coordinates are in unlike units.
        held = ~np.array(self.free[1:-1])
        if held[1:].any() and self.parts[held].min() < _LEAST_PART:
            return False
        if self.link in (Link.POWER, Link.LOG):
            has_pole = self.link == Link.LOG or exponent < 0
            is_clear = q.min() > 1e-4 * q.mean() * has_pole
            return bool(is_clear and abs(exponent) <= _LARGEST_EXPONENT and not self._is_polynomial)
        highest = 25 if self.link == Link.EXP else np.inf
        is_moderate = 1e-3 < q.std() < _WIDEST_ARGUMENT and q.max() < highest
        return bool(is_moderate and np.ptp(self.values) > 1e-4)  # A sigmoid may be saturated.

    @cached_property
    def cost(self) -> float:
        count = len(self.features) - 1
        cost = _LINK_COST + 2 * math.log(
            max(self.table.nonlinear**count / math.factorial(count), 1)
        )
        cost += count * (2 if self.link in (Link.SINE, Link.TANH, Link.LOG_COSH) else 3)
        return cost + _PARAMETER_COST * sum(self.free) + self._oddness()

    def _oddness(self) -> float:
        """The cost of what models seldom have, and what can follow noise."""
        kinds = [feature_at(k)[0] for k in self.features[1:]]
        if self.link in (Link.POWER, Link.LOG):
            # One of many round exponents, or a pole or a branch point just beyond the data.
            is_rare = not self.free[-1] and self.parameters[-1] not in (-1, 0.5, 1)
            return _ODD_COST * (
                is_rare + int(Feature.PLAIN in kinds or self.parameters[:-1].min() < 0)
            )
        if Feature.LOG in kinds:
            order = np.abs(self.parameters[1:-1]).max()  # At 1, a reciprocal says it more plainly.
            return _ODD_COST * (2 * max(math.log(order / 5), 0) + (order == 1))
        width = math.log(self.argument.std() + 1e-30)
        if self.link != Link.SINE:
            return 0.0
        if any(self.free[1:]):
            return _ODD_COST * ((len(kinds) > 1) + max(width - 0.5, 0) * len(kinds) / 2)
        return _ODD_COST * min(max(-1 - width, 0), 2)  # Too small an angle to bend its sine.

    def changes(self, features: Iterable[int]) -> np.ndarray:
        """What a coefficient of each feature does to the argument, or to its logarithm."""
        rows = self.table.features[list(features)]
        if self.link in (Link.POWER, Link.LOG):
            return rows / smooth_abs(np, self.argument)
        return rows

    @cached_property
    def derivative(self) -> np.ndarray:
        """In the argument."""
        return link_slope(np, self.link, self.argument, self.parameters[-1], self.values)

    @cached_property
    def directions(self) -> np.ndarray:
        """Changes of the parameters, as rows, whose weights are standard normal a priori."""
        free = np.array(self.free)
        directions = np.zeros((free.sum(), len(free)))
        if not free.any():
            return directions
        changes = self.changes(self.features)[free[:-1]]
        if free[-1]:
            changes = np.vstack([changes, np.log(smooth_abs(np, self.argument))])
        means = changes.mean(axis=1, keepdims=True) * (self.link in (Link.EXP, Link.POWER))
        centred = changes - means
        metric = centred @ centred.T / centred.shape[1]
        metric += np.diag(1e-3 * metric.diagonal() + 1e-12)
        directions[:, free] = INNER_DEVIATION * np.linalg.inv(np.linalg.cholesky(metric))
        if self.link == Link.EXP:  # The mean argument stays where it is.
            directions[:, :1] = -directions[:, free] @ means
        return directions

    @cached_property
    def slopes(self) -> np.ndarray:
        """Of the values, along each of `directions`."""
        along = self.directions[:, :-1] @ self.table.features[list(self.features)]
        slopes = along * self.derivative
        if self.free[-1]:
            slopes += self.directions[:, -1:] * (
                self.values * np.log(smooth_abs(np, self.argument))
            )
        return slopes

    def moved(self, step: np.ndarray) -> "Variable":
        if not len(step):
            return self
        return replace(self, parameters=self.parameters + step @ self.directions)


def likeness(variables: Sequence[Variable]) -> np.ndarray:
    """The size of the correlation between each two."""
    values = np.array([each.values - each.values.mean() for each in variables])
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-300
    return np.abs(values @ values.T)


class Term(NamedTuple):
    output: int
    monomial: tuple[int, ...]
    derived: tuple[Variable, ...] = ()

    def values(self, table: Table, omit: int = -1) -> np.ndarray:
        values = table.monomial(self.monomial)
        for k, variable in enumerate(self.derived):
            values = values if k == omit else values * variable.values
        return values

    @property
    def form(self) -> tuple:
        """Equal for terms that differ only in their numbers, or in their output."""
        return self.monomial, frozenset(each.form for each in self.derived), len(self.derived)

    def cost(self, table: Table, paid: Container[tuple] = ()) -> float:
        """Little if another output has it, as the species of a reaction share its rate."""
        if self.derived and paid and self.form in paid:
            return _REPEAT_COST
        # A saturation `x / (K + x)` counts as one factor, and is likelier than `1 / (K + x)`.
        rest, cost = list(self.monomial), (0, 2, 7)[len(self.derived)]
        for numerators in filter(None, (each.numerators for each in self.derived)):
            fitting = [each for each in numerators if rest.count(each[0]) >= len(each)]
            for k in fitting[0] if fitting else ():
                rest.remove(k)
            cost += 0 if fitting else 1
        return cost + table.cost(tuple(rest), not self.derived)


Terms = tuple[Term, ...]


def row_of(terms: Iterable[Term], output: int) -> Terms:
    return tuple(term for term in terms if term.output == output)


def variables_of(terms: Iterable[Term]) -> list[Variable]:
    return list(dict.fromkeys(variable for term in terms for variable in term.derived))


def substituted(terms: Iterable[Term], changes: dict[Variable, Variable]) -> Terms:
    renamed = (Term(o, m, tuple(changes.get(v, v) for v in derived)) for o, m, derived in terms)
    return tuple(dict.fromkeys(renamed))


def without_factor(terms: Iterable[Term], variable: Variable) -> Terms:
    """With one in place of the variable."""
    return tuple(Term(o, m, tuple(v for v in ds if v is not variable)) for o, m, ds in terms)


def form_of(terms: Iterable[Term]) -> frozenset:
    """Equal for equations that differ only in their numbers."""
    return frozenset((term.output, term.form) for term in terms)


def cost_of(terms: Terms, table: Table, paid: frozenset = frozenset()) -> float:
    """A variable or a rate that outputs share is paid for once, as are those of a `paid` form.

    So is a monomial that stands both alone and times a variable, as in `(a + b/v) x`.
    """
    total = sum(each.cost for each in variables_of(terms) if each.form not in paid)
    alone, rates = {term[:2] for term in terms if not term.derived}, set()
    for term in terms:
        cost = term.cost(table, paid)
        if term.derived and (term.monomial, frozenset(term.derived)) in rates:
            cost = min(cost, _REPEAT_COST)
        elif term.derived and term[:2] in alone:
            cost = min(cost, term._replace(monomial=()).cost(table) + _REPEAT_COST)
        rates.add((term.monomial, frozenset(term.derived)))
        total += cost
    # With the discount too, many derived terms would be a cheap imitation of a kernel.
    return total - orders([term.output for term in terms if not term.derived])


def is_one_power(derived: Sequence[Variable]) -> bool:
    """Whether two factors are positive powers of like sums, which one power would write."""
    powers = [set(v.features) for v in derived if v.link == Link.POWER and v.parameters[-1] > 0]
    return len(powers) == 2 and powers[0] == powers[1]


def is_allowed(terms: Terms) -> bool:
    """Whether its variables are defined on the data, and each output's terms fit their slots."""
    for output in {term.output for term in terms}:
        own = row_of(terms, output)
        variables = variables_of(own)
        if len(own) > TERM_SLOTS or len(variables) > VARIABLE_SLOTS:
            return False
        if sum(sum(each.free) for each in variables) > SLOPE_SLOTS:
            return False
    is_plain = not any(is_one_power(term.derived) for term in terms)
    return is_plain and all(each.is_valid for each in variables_of(terms))
