"""The terms of models in files of version 1. `fit` now gives `DerivedTerms`."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.trees import fixed
from .._symbolic import Expression
from .arrays import Points, Rates, Weights, unless_idle
from .shapes import SHAPES, with_slopes
from .terms import AbstractTerms, Names, TermValues, monomial_name


class SelectedTerms(AbstractTerms):
    """Monomials, then shapes of one coordinate times at most one other.

    A shape takes three columns: itself and its slopes in its two parameters. The slopes carry
    the uncertainty of those parameters, and have zero coefficients in a finished model.
    """

    factors: Int[Array, "outputs monomials degree"]
    kinds: Int[Array, "outputs shapes"]
    arguments: Int[Array, "outputs shapes"]
    multipliers: Int[Array, "outputs shapes"]  # Like `factors`, indices into [1, states, inputs].
    parameters: Float[Array, "outputs shapes 2"] = fixed()
    weights: Float[Array, "outputs terms"] = fixed()
    unit: Float[Array, " variables"] = fixed()
    centre: Float[Array, " variables"] = fixed()
    affine: bool = eqx.field(static=True)

    def _variables(self, points: Points) -> Float[Array, "factors points"]:
        w = (points.joined / self.unit[None]).T
        return jnp.concatenate([jnp.ones_like(w[:1]), w])

    def _monomials(self, with_one: Array) -> Float[Array, "outputs monomials points"]:
        factors = jnp.moveaxis(self.factors, -1, 0)
        return functools.reduce(jnp.multiply, (with_one[index] for index in factors))

    def _shapes(self, with_one: Array) -> Float[Array, "outputs columns points"]:
        def value(xp: Any, *args: Array) -> Array:
            kinds = self.kinds[:, :, None, None]
            return sum(jnp.where(kinds == k, s.value(xp, *args), 0) for k, s in enumerate(SHAPES))  # pyright: ignore[reportReturnType]

        centre = (self.centre / self.unit)[self.arguments][..., None]
        arguments = with_one[self.arguments + 1]
        shapes = with_slopes(jnp, value, arguments, centre, self.parameters[:, :, None])
        shapes = shapes * with_one[self.multipliers][:, :, None]
        return shapes.reshape(len(shapes), 3 * self.kinds.shape[1], with_one.shape[1])

    def values(self, points: Points) -> TermValues:
        with_one = self._variables(points)
        return jnp.concatenate([self._monomials(with_one), self._shapes(with_one)], axis=1).mT

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        with_one, slots = self._variables(points), self.factors.shape[1]
        scaled = weights * self.weights[..., None]
        rates = jnp.sum(scaled[:, :slots] * self._monomials(with_one), axis=1)
        rates += unless_idle(
            jnp.any(self.weights[:, slots:] != 0),
            lambda: jnp.sum(scaled[:, slots:] * self._shapes(with_one), axis=1),
        )
        return rates.T

    def deviations(self) -> Array:
        return self.weights

    def names(self, variables: Sequence[Expression], output: int) -> Names:
        unit = np.append(1, np.asarray(self.unit, float))
        names: Names = [
            (1 / unit[row].prod(), monomial_name(row, variables))
            for row in np.asarray(self.factors)[output]
        ]
        slots = (self.kinds, self.arguments, self.multipliers, self.parameters)
        for kind, k, multiplier, (p, q) in zip(
            *(np.asarray(s)[output] for s in slots), strict=True
        ):
            centre = float(np.asarray(self.centre)[k]) / unit[k + 1]
            numbers = map(float, (unit[k + 1], centre, np.exp(p), q))
            factor, shape = SHAPES[kind].expression(variables[k], *numbers)
            term = monomial_name([multiplier], variables) * shape
            names += [(factor / unit[multiplier], term), None, None]
        return names

    def input_degree(self, states: int, inputs: int) -> float:
        return 1 if self.affine else float("inf")
