import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._filters import AbstractFilter
from .._kernels import AbstractKernel, Points, combine, sections
from .._numerics.trees import fixed
from .problem import LinearProblem
from .spectral import Eigensystem


class Expansion(eqx.Module):
    """A learned field: a weighted sum of a kernel's features, or of its sections, at `centres`."""

    kernel: AbstractKernel
    centres: Points = fixed()
    coefficients: Float[Array, "groups size shared"]
    of_features: bool = eqx.field(static=True)

    def __call__(self, points: Points) -> Float[Array, "points n"]:
        if self.of_features:
            values, _, mixing = self.kernel.features(points, self.centres)
            return combine(values, self.coefficients, mixing)
        return combine(sections(self.kernel.gram(points, self.centres)), self.coefficients)


class Solution(NamedTuple):
    expansion: Expansion
    posterior: Any  # What the solver needs for variances; `None` unless the filter is Tikhonov.
    gcv: Float[Array, ""] | None
    duals: Float[Array, "rows n"] | None = None  # `C⁻¹ (labels - B F)`, for coupled noise.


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
    @abc.abstractmethod
    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> AbstractSystem: ...


def gcv_score(problem: LinearProblem, squares: Array, freedom: Array) -> Float[Array, ""]:
    equations = problem.count * problem.labels.shape[1]
    return squares / equations / (1 - freedom / equations) ** 2


def gaussian_score(problem: LinearProblem, squares: Array, log_determinant: Array) -> Array:
    """The negative log density of the labels."""
    equations = problem.count * problem.labels.shape[1]
    return (squares + log_determinant + equations * jnp.log(2 * jnp.pi)) / 2
