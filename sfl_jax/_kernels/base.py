"""The kernel protocol, and sums and products of kernels."""

import abc
import functools
import operator
from typing import Any, Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.hyperparameters import AbstractTunable
from .._numerics.trees import (
    ArrayLike,
    aligned,
    floating,
    log_positive,
    precise,
    replace,
    shapes_of,
    times,
)
from .arrays import (
    Features,
    Points,
    Rates,
    Scales,
    Weights,
    as_matrix,
    combine,
    concatenate,
    sections,
)


class AbstractKernel(AbstractTunable):
    """A prior over fields `F(x, u)`. A new kernel needs only `gram`.

    Kernels add and multiply, and `2.0 * kernel` has twice the variance.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in {"gram", "features", "combined"} & vars(cls).keys():
            setattr(cls, name, precise(vars(cls)[name]))

    @abc.abstractmethod
    def gram(self, a: Points, b: Points) -> Array:
        """The kernel between all pairs of points. Its number of axes declares its kind:

        - `(A, B)`: scalar, one kernel shared by independent outputs;
        - `(n, A, B)`: diagonal, a kernel for each independent output;
        - `(A, n, B, n)`: a full matrix that couples the outputs.
        """

    def kind(self, points: Points) -> Literal["scalar", "diagonal", "matrix"]:
        """What `gram` returns on points like these."""
        return ("scalar", "diagonal", "matrix")[self._gram_shape(points).ndim - 2]

    def check_outputs(self, points: Points) -> None:
        shape, states = self._gram_shape(points).shape, points.x.shape[1]
        outputs = states if len(shape) == 2 else shape[len(shape) - 3]
        if outputs != states and shape != (1, 1, 1):
            raise ValueError(
                f"The kernel has {outputs} outputs but the data has {states} states. Give one "
                "`variance`, or row of `lengthscale`, for each state or one for all."
            )

    def _gram_shape(self, points: Points) -> Any:
        return shapes_of(_gram_at_one, self, points)

    def feature_shapes(self, centres: Points) -> Features:
        """The shapes of `features` at one point."""
        return shapes_of(_features_at_one, self, centres)

    def features(self, points: Points, centres: Points) -> Features:
        """A finite basis at `points`. By default, the kernel's sections at `centres`."""
        inner = sections(self.gram(centres, centres))
        size = inner.shape[-1]
        return Features(sections(self.gram(points, centres)), inner.reshape(-1, size, size))

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        """The field with these weights on its `features`. A kernel may have a shorter way to it."""
        values, _, mixing = self.features(points, centres)
        return combine(values, weights, mixing)

    def is_finite(self, states: int, inputs: int) -> bool:
        """Whether `features` represents the kernel exactly, whatever the centres."""
        return False

    def input_degree(self, states: int, inputs: int) -> float:
        """The degree in `u` of the fields it holds: at most 1 if they are control-affine."""
        return float("inf") if inputs else 0

    def scaled_to(self, scales: Scales) -> Self:
        """The same structure with hyperparameters that suit data of these scales."""
        return self

    @precise
    def __call__(
        self, x: ArrayLike, y: ArrayLike, u: ArrayLike | None = None, v: ArrayLike | None = None
    ) -> Array:
        """The kernel between `(x, u)` and `(y, v)`: shape `()`, `(n,)` or `(n, n)`."""

        def point(state: Any, control: Any) -> Points:
            state = jnp.atleast_1d(floating(state))
            control = state[:0] if control is None else jnp.atleast_1d(floating(control))
            return Points(state[None], control[None])

        gram = self.gram(point(x, u), point(y, v))
        return gram[0, :, 0, :] if gram.ndim == 4 else gram[..., 0, 0]

    def __add__(self, other: "AbstractKernel") -> "Sum":
        return Sum((self, other)) if isinstance(other, AbstractKernel) else NotImplemented

    def __mul__(self, other: "AbstractKernel | ArrayLike") -> "AbstractKernel":
        if isinstance(other, AbstractKernel):
            return Product((self, other))
        if not eqx.is_array_like(other):
            return NotImplemented
        if np.ndim(other):
            raise ValueError("A kernel can be multiplied by one number. Use `variance=` for more.")
        return self._with_more_variance(log_positive(other, "factor"))

    __rmul__ = __mul__
    __array_ufunc__ = None  # A NumPy number on the left then leaves the product to the kernel.

    def _with_more_variance(self, log_factor: Array) -> "AbstractKernel":
        return Scaled(self, log_factor)


def _gram_at_one(kernel: AbstractKernel, points: Points) -> Array:
    return kernel.gram(points[:1], points[:1])


def _features_at_one(kernel: AbstractKernel, centres: Points) -> Features:
    return kernel.features(centres[:1], centres)


def add_grams(grams: list[Array]) -> Array:
    outputs = next((gram.shape[1] for gram in grams if gram.ndim == 4), None)
    if outputs is not None:
        grams = [as_matrix(gram, outputs) for gram in grams]
    return functools.reduce(operator.add, aligned(*grams))


def multiply_grams(first: Array, second: Array) -> Array:
    if first.ndim < second.ndim:
        first, second = second, first
    if first.ndim < 4:
        return times(first, second)
    if second.ndim > 2:
        raise ValueError(
            "A matrix-valued kernel can only be multiplied by a scalar one: any other product "
            "loses its structure. Give the other factor a single variance and length scale."
        )
    return first * second[:, None, :, None]


class Sum(AbstractKernel):
    """`a + b`: the field is a sum of independent parts."""

    parts: tuple[AbstractKernel, ...]

    def gram(self, a: Points, b: Points) -> Array:
        return add_grams([part.gram(a, b) for part in self.parts])

    def features(self, points: Points, centres: Points) -> Features:
        return concatenate([part.features(points, centres) for part in self.parts])

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        shapes = [part.feature_shapes(centres) for part in self.parts]
        if any(each.is_coupled for each in shapes):
            return super().combined(points, centres, weights)
        ends = np.cumsum([each.values.shape[-1] for each in shapes])[:-1]
        pairs = zip(self.parts, jnp.split(weights, ends, axis=1), strict=True)
        return functools.reduce(jnp.add, (k.combined(points, centres, w) for k, w in pairs))

    def is_finite(self, states: int, inputs: int) -> bool:
        return all(part.is_finite(states, inputs) for part in self.parts)

    def input_degree(self, states: int, inputs: int) -> float:
        return max(part.input_degree(states, inputs) for part in self.parts)

    def _with_more_variance(self, log_factor: Array) -> AbstractKernel:
        return Sum(tuple(part._with_more_variance(log_factor) for part in self.parts))

    def scaled_to(self, scales: Scales) -> Self:
        return replace(self, parts=tuple(part.scaled_to(scales) for part in self.parts))


class Product(AbstractKernel):
    """`a * b`: the field is a sum of products of the factors' functions."""

    factors: tuple[AbstractKernel, AbstractKernel]

    def gram(self, a: Points, b: Points) -> Array:
        return multiply_grams(*(factor.gram(a, b) for factor in self.factors))

    def input_degree(self, states: int, inputs: int) -> float:
        return sum(factor.input_degree(states, inputs) for factor in self.factors)

    def _with_more_variance(self, log_factor: Array) -> AbstractKernel:
        return Product((self.factors[0]._with_more_variance(log_factor), self.factors[1]))

    def scaled_to(self, scales: Scales) -> Self:
        # One factor carries the amplitude, and the other is scalar.
        carrier = int(self.factors[1].kind(scales.sample) == "matrix")
        factors = tuple(
            factor.scaled_to(scales if k == carrier else scales.with_amplitude(1.0))
            for k, factor in enumerate(self.factors)
        )
        return replace(self, factors=factors)


class Scaled(AbstractKernel):
    """A number times a kernel that has no variance of its own to take it in."""

    kernel: AbstractKernel
    log_variance: Float[Array, ""]

    def gram(self, a: Points, b: Points) -> Array:
        return jnp.exp(self.log_variance) * self.kernel.gram(a, b)

    def input_degree(self, states: int, inputs: int) -> float:
        return self.kernel.input_degree(states, inputs)

    def scaled_to(self, scales: Scales) -> Self:
        return replace(self, kernel=self.kernel.scaled_to(scales))


def with_more_variance(self: Any, log_factor: Array) -> Any:
    """The method of a kernel with a `log_variance`."""
    log_variance = self.log_variance
    return replace(self, log_variance=log_variance + log_factor.astype(log_variance.dtype))


def per_output(value: Float[Array, "*outputs"]) -> Array:
    """Shape a scalar or per-output factor to multiply a Gram or feature matrix."""
    return value[..., None, None]
