"""The terms that the search may choose from, and the kernel that a choice makes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._kernels import DerivedTerms, Points, Scales, Terms
from ..._kernels.links import Link
from ..._kernels.terms import term_values
from ..._numerics.trees import replace
from .faces import faces_of
from .laws import Law
from .projection import Equation
from .rivals import Rival, doubts
from .variables import (
    FEATURE_SLOTS,
    SLOPE_SLOTS,
    TERM_DEVIATION,
    TERM_SLOTS,
    VARIABLE_SLOTS,
    Table,
    Term,
    Variable,
    least_size,
    monomial_cost,
    row_of,
    term_sizes,
    variables_of,
)

_HIGHEST_DEGREE = 5
_MOST_MONOMIALS = 60
_MOST_COORDINATES = 12  # For derived variables.
_MOST_FACTORS = 4  # Of a term that has them.
# Noise may push a positive quantity this many spreads below zero.
_LEAST_POSITIVE = -0.1


class Columns(NamedTuple):
    """Fixed terms that any output may use.

    Attributes:
        values: At the nodes, as rows over their `sizes`.
        cost: Twice the negative log of each one's prior odds.
        rank: The degree of a monomial, by which the search forms its starts.
    """

    keys: list
    values: np.ndarray
    sizes: np.ndarray
    cost: np.ndarray
    rank: np.ndarray

    @classmethod
    def of(
        cls, keys: list, values: np.ndarray, cost: list[float], rank: list[int], least: float
    ) -> "Columns":
        sizes = term_sizes(values, least)
        kept = np.flatnonzero(np.isfinite(sizes) & (sizes > 0))
        scaled = values[kept] / sizes[kept, None]
        return cls(
            [keys[k] for k in kept], scaled, sizes[kept], np.take(cost, kept), np.take(rank, kept)
        )


class DefaultLibrary(NamedTuple):
    """Monomials, and their products with derived variables. Under a `law`, they are inside it.

    Attributes:
        positive: Each output that is the whole rate of a state that must stay positive, with it.
    """

    scales: Scales
    outputs: int
    law: Law | None = None
    positive: tuple[tuple[int, int], ...] = ()
    room = TERM_SLOTS

    @property
    def has_derived(self) -> bool:
        return len(self.scales.spread) <= _MOST_COORDINATES

    @property
    def order(self) -> int:
        return 0 if self.law is None else self.law.order

    @property
    def degree(self) -> int:
        counts = (math.comb(len(self.scales.spread) + d, d) for d in range(3, _HIGHEST_DEGREE + 1))
        return self.order + 2 + sum(count <= _MOST_MONOMIALS for count in counts)

    def table(self, nodes: Points) -> Table:
        scales = self.scales
        w = np.array((np.hstack([nodes.x, nodes.u]) / scales.spread).T, float, order="C")
        nonlinear = scales.states if scales.affine else len(w)
        positive = w.min(axis=1) > _LEAST_POSITIVE
        table = Table(w, scales.spread, positive, nonlinear, self.degree, self.order)
        table.faces = faces_of(table, dict(self.positive))
        return table

    def columns(self, table: Table, degree: int, most: int) -> Columns:
        keys = table.monomials(min(self.degree, degree))[:most]
        values = np.array([table.monomial(key) for key in keys])
        cost = list(map(table.cost, keys))
        return Columns.of(keys, values, cost, [len(key) for key in keys], table.least_size)

    def empty(self) -> Any:
        outputs, count = self.outputs, len(self.scales.spread)
        derived, slopes = (VARIABLE_SLOTS * outputs, SLOPE_SLOTS) if self.has_derived else (0, 0)
        degree = max(self.degree, _MOST_FACTORS * self.has_derived)
        return DerivedTerms(
            factors=np.zeros((outputs, TERM_SLOTS, degree), int),
            links=np.zeros(derived, int),
            summands=np.zeros((derived, FEATURE_SLOTS), int),
            free=np.zeros((derived, FEATURE_SLOTS + 1), bool),
            slope_of=np.zeros((outputs, slopes), int),
            positive=np.zeros(count, bool),
            parameters=np.zeros((derived, FEATURE_SLOTS + 1)),
            directions=np.zeros((outputs, slopes, FEATURE_SLOTS + 1)),
            coefficients=np.zeros((outputs, TERM_SLOTS)),
            probabilities=np.zeros((outputs, TERM_SLOTS)),
            rivals=np.zeros((outputs, slopes, TERM_SLOTS)),
            weights=np.zeros((outputs, TERM_SLOTS + slopes)),
            unit=self.scales.spread,
            affine=self.scales.affine,
        )

    def kernel(self, equation: Equation, table: Table, amplitude: np.ndarray) -> DerivedTerms:
        coefficients = dict(zip(equation.terms, equation.coefficients, strict=True))
        rows = self._rows(sorted(equation.terms, key=_reading_order))
        variables, users = variables_of(itertools.chain(*rows)), list(map(variables_of, rows))
        kernel = self._placed(rows, variables)
        for output, row in enumerate(rows):
            for k, term in enumerate(row):
                size = term_sizes(term.values(table)[None], table.least_size)[0]
                kernel.weights[output, k] = TERM_DEVIATION * amplitude[output] / size
                kernel.coefficients[output, k] = coefficients[term] * amplitude[output]
            slopes = [(each, direction) for each in users[output] for direction in each.directions]
            for k, (variable, direction) in enumerate(slopes):
                kernel.slope_of[output, k] = variables.index(variable)
                kernel.directions[output, k, _parameter_slots(len(variable.features))] = direction
                # The outputs that share a variable together have one prior's worth of precision.
                sharing = sum(variable in each for each in users)
                kernel.weights[output, TERM_SLOTS + k] = np.sqrt(sharing)
        return replace(kernel, positive=table.positive)

    def with_rivals(
        self, kernel: Any, table: Table, rivals: Sequence[Sequence[Rival]], amplitude: np.ndarray
    ) -> DerivedTerms:
        """The same field and columns, with the runners-up in its idle slots."""
        terms, idle = self.terms(kernel, table), np.asarray(kernel.weights)[:, TERM_SLOTS:] == 0
        found = [
            doubts(row, own, table, int(spare.sum()))
            for row, own, spare in zip(self._rows(terms), rivals, idle, strict=True)
        ]
        rows = [each.terms for each in found]
        new = self._placed(rows, variables_of(itertools.chain(terms, *rows)))
        for output, (_, probabilities, differences) in enumerate(found):
            new.probabilities[output, : len(probabilities)] = probabilities
            spare = np.flatnonzero(idle[output])[: len(differences)]
            new.rivals[output, spare, : len(probabilities)] = differences * amplitude[output]
        kept = ("slope_of", "positive", "directions", "coefficients", "weights")
        return replace(new, **{name: getattr(kernel, name) for name in kept})

    def _rows(self, terms: Sequence[Term]) -> list[tuple[Term, ...]]:
        return [row_of(terms, o) for o in range(self.outputs)]

    def _placed(self, rows: Sequence[Sequence[Term]], variables: list[Variable]) -> Any:
        """A kernel of NumPy arrays that holds these terms, all switched off."""
        kernel, count = self.empty(), len(self.scales.spread)
        for k, variable in enumerate(variables):
            own = _parameter_slots(len(variable.features))
            kernel.links[k], kernel.summands[k, own[:-1]] = variable.link, variable.features
            kernel.parameters[k, own], kernel.free[k, own] = variable.parameters, variable.free
        for output, row in enumerate(rows):
            for k, term in enumerate(row):
                factors = [*term.monomial, *(count + variables.index(v) for v in term.derived)]
                kernel.factors[output, k, : len(factors)] = np.add(factors, 1)
        return kernel

    def terms(self, kernel: DerivedTerms, table: Table) -> tuple[Term, ...]:
        """The inverse of `kernel`."""
        variables, count = [], len(table.w)
        slots = kernel.links, kernel.summands, kernel.parameters, kernel.free
        for link, features, parameters, free in zip(*map(np.asarray, slots), strict=True):
            own = _parameter_slots(1 + int(np.count_nonzero(features)))
            numbers = tuple(features[own[:-1]].tolist()), parameters[own], tuple(free[own].tolist())
            variables.append(Variable(table, Link(link), *numbers))
        terms = []
        for output, k in np.argwhere(np.asarray(kernel.weights)[:, :TERM_SLOTS] > 0).tolist():
            factors = [each - 1 for each in np.asarray(kernel.factors)[output, k].tolist() if each]
            derived = tuple(variables[each - count] for each in factors if each >= count)
            terms.append(Term(output, tuple(each for each in factors if each < count), derived))
        return tuple(terms)


def _parameter_slots(features: int) -> list[int]:
    return [*range(features), FEATURE_SLOTS]


def _reading_order(term: Term) -> tuple:
    return len(term.derived), len(term.monomial), term.monomial


class ListedLibrary(NamedTuple):
    """The user's `Terms`, after `scaled_to`."""

    library: Terms
    room = 10**6

    def columns(self, nodes: Points, used: np.ndarray) -> Columns:
        values = np.asarray(term_values(self.library, nodes), float)[used].T
        variables = nodes.x.shape[1] + nodes.u.shape[1]
        degrees = np.count_nonzero(self.library.factors(variables), axis=1).tolist()
        others = len(values) - len(degrees)
        cost = [monomial_cost(variables, degree) for degree in degrees]
        cost += [2 * math.log(max(others, 1)) + 2] * others
        allowed = np.asarray(self.library.weights).reshape(-1, len(values))[0] > 0
        keys, least = list(range(len(values))), least_size(np.hstack([nodes.x, nodes.u])[used].T)
        return Columns.of(keys, values * allowed[:, None], cost, degrees + [1] * others, least)

    def kernel(self, columns: Columns, chosen: list[list[int]], amplitude: np.ndarray) -> Terms:
        weights = np.zeros(np.shape(self.library.weights))
        for output, row in enumerate(chosen):
            weights[output, [columns.keys[k] for k in row]] = TERM_DEVIATION / columns.sizes[row]
        return replace(self.library, weights=weights, log_variance=2 * np.log(amplitude))
