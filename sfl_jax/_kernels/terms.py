"""Kernels made of named terms, from which `fit` selects a few."""

import abc
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.compiling import cold_program
from .._numerics.trees import (
    ArrayLike,
    Stored,
    fixed,
    log_positive,
    needs_two,
    replace,
    require_count,
    times,
)
from .._symbolic import Expression, call, number
from .arrays import Features, Points, Rates, Scales, Weights, unless_idle
from .base import AbstractKernel, per_output, with_more_variance
from .coordinates import Coords, as_coords, chosen
from .polynomial import monomial_factors, monomials

TermValues = Float[Array, "*outputs points terms"]
# Each term as a factor times an expression, or `None` if it is not to be shown.
Names = list[tuple[float, Expression] | None]


def monomial_name(factors: Iterable[int], variables: Sequence[Expression]) -> Expression:
    """For indices into `[1, *variables]`."""
    powers = Counter(int(factor) for factor in factors if factor)
    ordered = sorted(powers, key=lambda k: (variables[k - 1].op == "/", k))  # Fractions come last.
    return math.prod((_power(variables[k - 1], powers[k]) for k in ordered), start=number(1))


def _power(base: Expression, exponent: int) -> Expression:
    is_reciprocal = base.op == "/" and base.args[0] == number(1)
    return 1 / base.args[1] ** exponent if is_reciprocal else base**exponent


class AbstractTerms(AbstractKernel):
    """A field `Σ coefficient * term`, with independent Gaussian coefficients."""

    @abc.abstractmethod
    def values(self, points: Points) -> TermValues: ...

    @abc.abstractmethod
    def deviations(self) -> Float[Array, "*outputs #terms"]:
        """The prior standard deviation of each coefficient; zero for a term that is off."""

    @abc.abstractmethod
    def names(self, variables: Sequence[Expression], output: int) -> Names: ...

    def weighted(self, points: Points) -> TermValues:
        return times(self.values(points), self.deviations()[..., None, :])

    def gram(self, a: Points, b: Points) -> Array:
        return self.weighted(a) @ self.weighted(b).mT

    def features(self, points: Points, centres: Points) -> Features:
        return Features.of(self.weighted(points))

    def is_finite(self, states: int, inputs: int) -> bool:
        return True


class Terms(AbstractTerms):
    """A library of symbolic terms, in the data's own units.

    `solve` uses them all. `fit(data, kernel=Terms(...))` selects the few that the data supports.

    Args:
        degree: All monomials up to this degree.
        trig: Also the sine and cosine of each coordinate.
        custom: Your own terms by name: functions `term(x)` or `term(x, u)` that give a number.
        variance: Of the coefficients: one for all, or one per output.
        coords: The coordinates of the monomials, sines and cosines; see `RBF`.
    """

    log_variance: Float[Array, "..."]
    # Each term's prior deviation, relative to `variance`. `fit` sets it, and zero drops a term.
    weights: Float[Array, "*outputs #terms"] = fixed()
    degree: int = eqx.field(static=True)
    trig: bool = eqx.field(static=True)
    custom_names: tuple[str, ...] = eqx.field(static=True)
    custom: tuple[Callable[..., Any], ...] = eqx.field(static=True)
    coords: tuple[int, ...] | None = eqx.field(static=True)
    # Set by `fit`: drops monomials and waves that are not affine in the inputs.
    affine: bool = eqx.field(static=True)

    def __init__(
        self,
        degree: int = 3,
        trig: bool = False,
        custom: Mapping[str, Callable[..., Any]] | None = None,
        *,
        variance: ArrayLike = 1.0,
        coords: Coords = None,
    ):
        require_count(degree, "degree", 0)
        custom = {} if custom is None else custom
        if not isinstance(custom, Mapping) or not all(map(callable, custom.values())):
            raise TypeError("`custom` must map names to functions: {'sign(v)': lambda x: ...}.")
        self.log_variance = log_positive(variance, "variance")
        self.weights = jax.device_put(np.ones(1))
        self.degree, self.trig, self.coords = degree, trig, as_coords(coords)
        self.custom_names, self.custom = tuple(custom), tuple(custom.values())
        self.affine = False

    _with_more_variance = with_more_variance

    def factors(self, variables: int) -> np.ndarray:
        """The monomials, as indices into `[1, states, inputs]`."""
        index = chosen(self.coords, variables)
        return np.append(0, index + 1)[monomial_factors(len(index), self.degree)]

    def waves(self, variables: int) -> np.ndarray:
        return chosen(self.coords, variables)[: None if self.trig else 0]

    def input_degrees(self, states: int, inputs: int) -> np.ndarray:
        """Of each term. Your own are taken to be affine."""
        waves = np.where(self.waves(states + inputs) >= states, np.inf, 0)
        powers = (self.factors(states + inputs) > states).sum(axis=1)
        return np.concatenate([powers, waves, waves, np.ones(len(self.custom))])

    def values(self, points: Points) -> TermValues:
        z = points.joined
        angles = z[:, self.waves(z.shape[1])]
        columns = [monomials(z, self.factors(z.shape[1])), jnp.sin(angles), jnp.cos(angles)]
        for name, term in zip(self.custom_names, self.custom, strict=True):
            column = jax.vmap(term)(*((points.x, points.u) if needs_two(term) else (points.x,)))
            if column.size != len(z):
                raise ValueError(f"The term {name!r} must give one number, not {column.shape[1:]}.")
            columns.append(column.reshape(-1, 1).astype(z.dtype))
        return jnp.concatenate(columns, axis=1)

    def deviations(self) -> Array:
        return times(jnp.exp(self.log_variance / 2)[..., None], self.weights)

    def names(self, variables: Sequence[Expression], output: int) -> Names:
        powers = [monomial_name(row, variables) for row in self.factors(len(variables))]
        waves = [call(f, variables[k]) for f in ("sin", "cos") for k in self.waves(len(variables))]
        custom = [Expression("opaque", value=text) for text in self.custom_names]
        return [(1.0, name) for name in (*powers, *waves, *custom)]

    def input_degree(self, states: int, inputs: int) -> float:
        return min(self.input_degrees(states, inputs).max(), 1 if self.affine else np.inf)

    def scaled_to(self, scales: Scales) -> Self:
        sizes = np.sqrt(np.mean(np.asarray(term_values(self, scales.sample)) ** 2, axis=0))
        if not np.isfinite(sizes).all():
            bad = self.custom_names[np.argmin(np.isfinite(sizes[-len(self.custom) :]))]
            raise ValueError(f"The term {bad!r} is not finite on the data. Guard its domain.")
        usable = sizes > 0
        inputs = len(scales.spread) - scales.states
        if scales.affine:
            usable &= self.input_degrees(scales.states, inputs) <= 1
        weights = np.where(usable, 1 / np.where(usable, sizes, 1), 0)
        return replace(
            self,
            log_variance=2 * log_positive(scales.amplitude, "amplitude"),
            weights=np.broadcast_to(weights, scales.amplitude.shape + weights.shape),
            affine=scales.affine,
        )


@cold_program
def term_values(terms: AbstractTerms, points: Points) -> TermValues:
    return terms.values(points)


class Gated(AbstractKernel):
    """A kernel whose fields are multiplied by `gate`, which can switch it off for an output."""

    kernel: AbstractKernel
    gate: Float[Stored, " outputs"] = fixed()

    def gram(self, a: Points, b: Points) -> Array:
        return times(per_output(self.gate**2), self.kernel.gram(a, b))

    def features(self, points: Points, centres: Points) -> Features:
        features = self.kernel.features(points, centres)
        return features._replace(values=self.gate[:, None, None, None] * features.values)

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        own = functools.partial(self.kernel.combined, points, centres, weights)
        return self.gate[None] * unless_idle(jnp.any(self.gate != 0), own)

    def input_degree(self, states: int, inputs: int) -> float:
        return self.kernel.input_degree(states, inputs)

    def scaled_to(self, scales: Scales) -> Self:
        return replace(self, kernel=self.kernel.scaled_to(scales))
