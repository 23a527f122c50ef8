import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._filters import AbstractFilter
from .._kernels import AbstractKernel, Normals, Points, combine, sections
from .._numerics.status import Status
from .._numerics.streaming import length
from .._numerics.trees import Stored, fixed, replace
from .linear_problem import LinearProblem, Segments
from .spectral import Eigensystem


class Expansion(eqx.Module):
    """A learned field: a weighted sum of a kernel's features, or of its sections, at `centres`.

    Attributes:
        added: Further expansions that are part of it, from a penalty or a random draw.
    """

    kernel: AbstractKernel
    centres: Points = fixed()
    coefficients: Float[Stored, "groups size shared"]
    of_features: bool = eqx.field(static=True)
    added: tuple[Any, ...] = fixed(default=())

    def __call__(self, points: Points) -> Float[Array, "points n"]:
        if self.of_features:
            own = self.kernel.combined(points, self.centres, self.coefficients)
        else:
            own = combine(sections(self.kernel.gram(points, self.centres)), self.coefficients)
        return sum((part(points) for part in self.added), start=own)

    def map_kernels(self, fn: Callable[[AbstractKernel], AbstractKernel]) -> "Expansion":
        added = tuple(part.map_kernels(fn) for part in self.added)
        return replace(self, kernel=fn(self.kernel), added=added)


class AbstractPosterior(eqx.Module):
    """What a solver keeps so that it can say how uncertain its expansion, the `mean`, is."""

    @abc.abstractmethod
    def variance(self, mean: Expansion, points: Points) -> Float[Array, "points n"]: ...

    @abc.abstractmethod
    def sample(self, mean: Expansion, normals: Normals) -> Expansion: ...


class Solution(NamedTuple):
    expansion: Expansion
    posterior: AbstractPosterior | None  # `None` unless the filter is Tikhonov.
    gcv: Float[Array, ""] | None
    duals: Float[Array, "rows n"] | None = None  # `C⁻¹ (labels - B F)`, for coupled noise.
    freedom: Float[Array, ""] | None = None  # The degrees of freedom, where `gcv` is exact.


class AbstractSystem(eqx.Module):
    """A problem and a kernel, assembled once for any number of filters."""

    @abc.abstractmethod
    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution: ...

    @abc.abstractmethod
    def eigensystem(self) -> Eigensystem:
        """Of the whitened Gram matrix over the number of windows."""

    @abc.abstractmethod
    def neg_log_evidence(self) -> Float[Array, ""]: ...


class AbstractSolver(eqx.Module):
    # What a result that is not finite means.
    failure: ClassVar[Status] = Status.FACTORISATION_FAILED

    @abc.abstractmethod
    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> AbstractSystem: ...

    def assemble_segments(self, segments: Segments, kernel: AbstractKernel) -> AbstractSystem:
        """A solver that cannot stream takes a single segment."""
        assert length(segments.pieces) == 1
        return self.assemble(segments.whole(), kernel)


def gcv_score(equations: Array, squares: Array, freedom: Array) -> Float[Array, ""]:
    return squares / equations / (1 - freedom / equations) ** 2


def gaussian_score(equations: Array, terms: Array) -> Array:
    """The negative log density of the labels, from their squares plus the log determinant."""
    return (terms + equations * jnp.log(2 * jnp.pi)) / 2
