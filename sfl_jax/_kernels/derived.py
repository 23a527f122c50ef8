"""The terms that `fit` selected, in slots of fixed number so that no selection recompiles."""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.trees import Stored, fixed, replace
from .._symbolic import Expression
from .arrays import Points, Rates, Weights
from .link_expressions import Coordinate, derived_expression
from .links import Link, feature_table, link_slope, link_value, smooth_abs
from .terms import AbstractTerms, Names, TermValues, monomial_name

Rows = Float[Array, "_ points"]


def _with_one(rows: Rows) -> Rows:
    return jnp.concatenate([jnp.ones_like(rows[:1]), rows])


def _total(weights: Array, columns: Array) -> Rates:
    return (weights.mT @ columns)[:, 0].T


class DerivedTerms(AbstractTerms):
    """Products of the coordinates and of derived variables, which all outputs share.

    Each output's columns are its terms, then the slopes of their sum in the variables' parameters.
    The slopes carry the uncertainty of those parameters, and have zero weights in a finished model.
    So have the differences from rival equations, which take the places that the slopes leave.

    Attributes:
        factors: Of each term, as indices into `[1, states, inputs, derived variables]`.
        summands: Each variable's features, as rows of `feature_table`. The first is the constant.
        parameters: The coefficient of each feature, then an exponent.
        free: Which of those were fitted.
        slope_of: The variable of each slope, and `directions` the change in its parameters.
        coefficients: Of the terms in the sum whose slopes are taken.
        weights: The prior deviation of each column's coefficient.
        rivals: Those differences, as coefficients of the terms.
        probabilities: That each term is in the equation; zero where that was not worked out.
        positive: Which coordinates were positive in the data.
    """

    factors: Int[Stored, "outputs terms degree"]
    links: Int[Stored, " derived"]
    summands: Int[Stored, "derived features"]
    free: Bool[Stored, "derived parameters"]
    slope_of: Int[Stored, "outputs slopes"]
    positive: Bool[Stored, " variables"]
    parameters: Float[Stored, "derived parameters"] = fixed()
    directions: Float[Stored, "outputs slopes parameters"] = fixed()
    coefficients: Float[Stored, "outputs terms"] = fixed()
    rivals: Float[Stored, "outputs slopes terms"] = fixed()
    probabilities: Float[Stored, "outputs terms"] = fixed()
    weights: Float[Stored, "outputs columns"] = fixed()
    unit: Float[Stored, " variables"] = fixed()
    affine: bool = eqx.field(static=True)

    @property
    def has_slopes(self) -> Bool[Stored, "outputs slopes"]:
        return (self.directions != 0).any(axis=2) & (self.weights[:, self.factors.shape[1] :] > 0)

    def _coordinates(self, points: Points) -> Rows:
        return (points.joined / self.unit[None]).T

    def _sums(self, w: Rows, parameters: Stored, summands: Stored) -> Array:
        """Of features. Unrolled, so that no row is stored for each summand."""
        features, slots = feature_table(jnp, w), range(summands.shape[-1])
        rows = (parameters[..., k, None] * features[summands[..., k]] for k in slots)
        return functools.reduce(jnp.add, rows)

    def _derived(self, w: Rows) -> tuple[Rows, Rows, Rows]:
        """The variables, and their derivatives in their arguments and in their exponents."""
        q, exponent = self._sums(w, self.parameters, self.summands), self.parameters[:, -1:]
        value = slope = jnp.zeros_like(q)
        for link in Link:
            own, is_own = link_value(jnp, link, q, exponent), self.links[:, None] == int(link)
            value = jnp.where(is_own, own, value)
            slope = jnp.where(is_own, link_slope(jnp, link, q, exponent, own), slope)
        return value, slope, value * jnp.log(smooth_abs(jnp, q))

    def _monomials(self, w: Rows) -> Float[Array, "outputs terms points"]:
        factors = jnp.moveaxis(jnp.where(self.factors > len(w), 0, self.factors), -1, 0)
        return functools.reduce(jnp.multiply, (_with_one(w)[index] for index in factors))

    def _parts(self, w: Rows) -> tuple[Array, Array]:
        """The terms, and the slopes."""
        monomials, (value, in_argument, in_exponent) = self._monomials(w), self._derived(w)
        index = jnp.maximum(self.factors - len(w), 0)
        pair = (
            (last := index.max(axis=2)),
            index.sum(axis=2, dtype=index.dtype) - last,
        )  # At most two.
        first, second = (_with_one(value)[each] for each in pair)
        outer = sum(  # The product rule.
            jnp.where(each[:, None] == 1 + self.slope_of[..., None], self.coefficients[:, None], 0)
            @ (monomials * other)
            for each, other in zip(pair, (second, first), strict=True)
        )
        moves = self._sums(w, self.directions, jnp.asarray(self.summands)[self.slope_of])
        inner = moves * in_argument[self.slope_of]
        inner += self.directions[..., -1:] * in_exponent[self.slope_of]
        return monomials * first * second, outer * inner

    def values(self, points: Points) -> TermValues:
        w = self._coordinates(points)
        if not len(self.links):
            return self._monomials(w).mT
        terms, slopes = self._parts(w)
        return jnp.concatenate([terms, slopes + self.rivals @ terms], axis=1).mT

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        w, slots = self._coordinates(points), self.factors.shape[1]
        scaled = weights * self.weights[..., None]
        of_terms = scaled[:, :slots] + self.rivals.mT @ scaled[:, slots:]

        def plain() -> Array:
            return _total(of_terms, self._monomials(w))

        def derived() -> Array:
            terms, slopes = self._parts(w)
            return _total(of_terms, terms) + _total(scaled[:, slots:], slopes)

        if not len(self.links):
            return plain()
        return lax.cond(jnp.any(self.factors > len(w)), derived, plain)

    def deviations(self) -> Array:
        return self.weights

    def with_rivals_on(self) -> "DerivedTerms":
        is_rival = np.pad(np.any(self.rivals, axis=2), ((0, 0), (self.factors.shape[1], 0)))
        return replace(self, weights=np.where(is_rival, 1, self.weights))

    def names(self, variables: Sequence[Expression], output: int) -> Names:
        units, positive = np.asarray(self.unit).tolist(), np.asarray(self.positive).tolist()
        coordinates = list(map(Coordinate, variables, units, positive))
        slots = (np.asarray(each).tolist() for each in (self.links, self.summands, self.parameters))
        derived = [
            derived_expression(Link(link), features, parameters, coordinates)
            if any(features)
            else (1.0, variables[0])
            for link, features, parameters in zip(*slots, strict=True)
        ]
        scale = np.array([1.0, *(1 / unit for unit in units), *(each[0] for each in derived)])
        expressions = [*variables, *(each[1] for each in derived)]
        names: Names = [
            (scale[row].prod(), monomial_name(row, expressions))
            for row in np.asarray(self.factors)[output]
        ]
        return names + [None] * self.slope_of.shape[1]

    def input_degree(self, states: int, inputs: int) -> float:
        return 1 if self.affine else float("inf")
