"""Selected terms inside a physical law: as potentials, or before averaging over a group."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.trees import replace
from .arrays import Features, Points
from .base import AbstractKernel, Sum
from .constrained import AbstractConstrained
from .derived import DerivedTerms
from .gradients import Gradients
from .structure import Projected
from .symmetry import Symmetrised


class LawfulTerms(AbstractKernel):
    """The drift of a constrained kernel, once `fit` has chosen its terms. It holds `g u` too.

    Attributes:
        law: Its kernel is a `DerivedTerms`.
        bound: How many outputs of that pass through the law. Any others are the rows of `g u`.
    """

    law: Gradients | Symmetrised
    bound: int = eqx.field(static=True)

    def _outputs(self, points: Points) -> Float[Array, "points outputs size"]:
        features = self.law.kernel.features(points, points)
        return features.coupled(len(features.values)).values[0]

    def _values(self, points: Points) -> Float[Array, "points n size"]:
        values = self.law.applied(lambda each: self._outputs(each)[:, : self.bound], points)
        forced = self._outputs(points)[:, self.bound :]
        return values + forced if forced.shape[1] else values

    def features(self, points: Points, centres: Points) -> Features:
        values = self._values(points)[None]
        return Features(values, jnp.eye(values.shape[-1], dtype=values.dtype)[None])

    def gram(self, a: Points, b: Points) -> Array:
        return jnp.einsum("aik,bjk->aibj", self._values(a), self._values(b))

    def potential_features(self, points: Points, centres: Points) -> Features:
        return Features.of(self._outputs(points)[:, 0])

    def potential_gram(self, a: Points, b: Points) -> Float[Array, "1 a b n"]:
        return jnp.einsum("apk,bjk->pabj", self._outputs(a)[:, :1], self._values(b))

    def is_finite(self, states: int, inputs: int) -> bool:
        return True

    def input_degree(self, states: int, inputs: int) -> float:
        return min(inputs, 1)


def lawful_part(kernel: Any) -> LawfulTerms | None:
    is_lawful = isinstance(kernel, AbstractConstrained) and isinstance(kernel.drift, LawfulTerms)
    return kernel.drift if is_lawful else None  # pyright: ignore[reportReturnType]


def has_remainder(kernel: Any) -> bool:
    return isinstance(kernel, Sum) and isinstance(kernel.parts[-1], DerivedTerms)


def terms_of(kernel: Any) -> Any:
    """A kernel from `fit` without its projection, its remainder, or the law around it."""
    if isinstance(kernel, Projected):
        return terms_of(kernel.kernel)
    if (part := lawful_part(kernel)) is not None:
        return part.law.kernel
    return kernel.parts[-1] if has_remainder(kernel) else kernel


def with_terms(kernel: Any, terms: DerivedTerms) -> AbstractKernel:
    if isinstance(kernel, Projected):
        return replace(kernel, kernel=with_terms(kernel.kernel, terms))
    if (part := lawful_part(kernel)) is not None:
        return replace(kernel, drift=replace(part, law=replace(part.law, kernel=terms)))
    return replace(kernel, parts=(*kernel.parts[:-1], terms)) if has_remainder(kernel) else terms
