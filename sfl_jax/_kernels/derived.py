"""The terms that `fit` selected, in slots of fixed number so that no selection recompiles."""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._numerics.trees import Stored, fixed, replace
from .._symbolic import Expression
from .arrays import Points, Rates, Weights, unless_idle
from .link_expressions import Coordinate, derived_expression
from .links import Link, feature_table, link_slope, link_value, smooth_abs
from .terms import AbstractTerms, Names, TermValues, monomial_name

Rows = Float[Array, "_ points"]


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

    def _derived(self, w: Rows) -> tuple[Rows, Float[Array, "derived parameters points"]]:
        """The variables, and their derivatives in their parameters."""
        features, exponent = feature_table(jnp, w)[self.summands], self.parameters[:, -1:]
        q = jnp.sum(self.parameters[:, :-1, None] * features, axis=1)
        value = slope = jnp.zeros_like(q)
        for link in Link:
            own, is_own = link_value(jnp, link, q, exponent), self.links[:, None] == int(link)
            value = jnp.where(is_own, own, value)
            slope = jnp.where(is_own, link_slope(jnp, link, q, exponent, own), slope)
        in_exponent = value * jnp.log(smooth_abs(jnp, q))
        return value, jnp.concatenate([slope[:, None] * features, in_exponent[:, None]], axis=1)

    def _factors(self, w: Rows, derived: Rows) -> list[Float[Array, "outputs terms points"]]:
        table = jnp.concatenate([jnp.ones_like(w[:1]), w, derived])
        return [table[index] for index in jnp.moveaxis(self.factors, -1, 0)]

    def _terms(self, w: Rows, derived: Rows) -> Float[Array, "outputs terms points"]:
        return functools.reduce(jnp.multiply, self._factors(w, derived))

    def _slopes(self, w: Rows) -> Float[Array, "outputs slopes points"]:
        derived, gradients = self._derived(w)
        factors, index = self._factors(w, derived), 1 + len(w) + self.slope_of[:, :, None]
        outer = 0
        for k in range(len(factors)):  # The product rule.
            others = functools.reduce(jnp.multiply, factors[:k] + factors[k + 1 :])
            hits = self.factors[:, None, :, k] == index
            outer += jnp.where(hits, self.coefficients[:, None], 0) @ others
        return outer * jnp.sum(self.directions[..., None] * gradients[self.slope_of], axis=2)

    def values(self, points: Points) -> TermValues:
        w = self._coordinates(points)
        if not len(self.links):
            return self._terms(w, w[:0]).mT
        terms = self._terms(w, self._derived(w)[0])
        return jnp.concatenate([terms, self._slopes(w) + self.rivals @ terms], axis=1).mT

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        w, slots = self._coordinates(points), self.factors.shape[1]
        scaled = weights * self.weights[..., None]
        if not len(self.links):
            return jnp.sum(scaled * self._terms(w, w[:0]), axis=1).T
        derived = unless_idle(jnp.any(self.factors > len(w)), lambda: self._derived(w)[0])
        of_terms = scaled[:, :slots] + self.rivals.mT @ scaled[:, slots:]
        rates = jnp.sum(of_terms * self._terms(w, derived), axis=1)
        rates += unless_idle(
            jnp.any(self.directions != 0),
            lambda: jnp.sum(scaled[:, slots:] * self._slopes(w), axis=1),
        )
        return rates.T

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
