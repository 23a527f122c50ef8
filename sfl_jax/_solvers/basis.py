"""A finite basis for a kernel, and the rows of a problem written in it."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import AbstractKernel, Features, Points, Weights, combine
from .._numerics.band import Band
from .._numerics.linalg import Stack, add_diagonal, inverse_cholesky, rounding_ridge
from .._numerics.trees import shapes_of
from .base import Expansion
from .linear_problem import LinearProblem
from .penalty import Penalty
from .whitener import AnyWhitener, Columns, Unweighted

# The centres' Gram matrix is singular to working precision; this many rounding ridges mend it.
_JITTER = 4
# Past this many entries in the whitened design, its groups are whitened in turn.
MOST_ENTRIES = 2**24
# The products of more residual columns than this are mostly waste.
_FEW_COLUMNS = 8


class NormalEquations(NamedTuple):
    """The sums over whitened rows that determine the weights."""

    normal: Stack
    projected: Weights
    noise_log_determinant: Float[Array, ""]


class Rows(eqx.Module):
    """`labels = design @ weights + noise`.

    Attributes:
        functions: The design before any coupling of the outputs, which would fill it with zeros.
    """

    functions: Features
    labels: Columns
    whiten: AnyWhitener
    coupled: bool = eqx.field(static=True)

    @property
    def design(self) -> Columns:
        functions = self.functions
        if self.coupled:
            functions = functions.coupled(self.labels.shape[1] // functions.values.shape[1])
        values = functions.values
        return values.reshape(len(values), -1, values.shape[-1])

    def residuals(self, weights: Weights) -> Columns:
        if not self.coupled:
            return self.labels - self.design @ weights
        values, _, mixing = self.functions
        fitted = combine(values, weights.reshape(-1, values.shape[-1], 1), mixing)
        return self.labels - fitted.reshape(self.labels.shape)

    def squares(self, weights: Weights) -> Float[Array, ""]:
        """Of the whitened residuals. Taken from the normal equations, it would cancel."""
        residuals = self.residuals(weights)
        if residuals.shape[2] > _FEW_COLUMNS:
            return jnp.sum(self.whiten(residuals) ** 2)
        return jnp.trace(self.whiten.products(residuals), axis1=1, axis2=2).sum()

    def duals(self, weights: Weights) -> Columns:
        """`C⁻¹` times the residuals."""
        return self.whiten.solve(self.residuals(weights))

    def normal_equations(self) -> NormalEquations:
        design, labels, whiten = self.design, self.labels, self.whiten
        groups = len(labels)
        if groups == 1 or groups * design[0].size <= MOST_ENTRIES:
            normal, projected = _products(design, labels, whiten)
        else:

            @jax.checkpoint
            def one(k: Array) -> tuple[Array, Array]:
                products = _products(
                    design[k % len(design), None], labels[k, None], whiten.group(k)
                )
                return products[0][0], products[1][0]

            normal, projected = jax.lax.map(one, jnp.arange(groups))
        log_determinant = jnp.asarray(whiten.log_determinant(groups), design.dtype)
        return NormalEquations(normal, projected, log_determinant)


def _products(design: Columns, labels: Array, whiten: AnyWhitener) -> tuple[Stack, Weights]:
    if isinstance(whiten, Unweighted):
        return whiten.products(design), design.mT @ labels
    # One sweep whitens both, with the same rounding.
    size, design = design.shape[2], jnp.broadcast_to(design, (len(labels), *design.shape[1:]))
    both = whiten.products(jnp.concatenate([design, labels], axis=2))
    return both[:, :size, :size], both[:, :size, size:]


class Basis(eqx.Module):
    """A kernel's features, transformed so that their weights are standard normal a priori.

    Attributes:
        coupled: Whether all outputs share one vector of weights. If not, the outputs are those
            before the kernel's `mixing`.
    """

    kernel: AbstractKernel
    centres: Points
    transform: Stack
    coupled: bool = eqx.field(static=True)

    @classmethod
    def of(cls, kernel: AbstractKernel, centres: Points, coupled: bool) -> "Basis":
        inner = kernel.features(centres[:1], centres).inner
        inner = add_diagonal(inner, _JITTER * rounding_ridge(inner))
        return cls(kernel, centres, inverse_cholesky(inner).mT, coupled)

    def functions(self, points: Points, forcing: Band | None = None) -> Features:
        """The basis at `points`, after any `forcing` along them."""
        features = self.kernel.features(points, self.centres)
        groups, count, coupled, size = features.values.shape
        # With the points last, both the stencil and the products that follow run along memory.
        values = self.transform.mT @ features.values.reshape(groups, -1, size).mT
        values = values.reshape(groups, size, count, coupled)
        values = values if forcing is None else forcing.along(values, 2)
        return features._replace(values=jnp.moveaxis(values, 1, 3))

    def design(self, points: Points) -> Float[Array, "groups rows size"]:
        """Coupled outputs run fastest along the rows."""
        like = points.x.reshape(1, -1, 1)
        return Rows(self.functions(points), like, Unweighted(), self.coupled).design

    def rows(self, problem: LinearProblem, whiten: AnyWhitener | None = None) -> Rows:
        functions = self.functions(problem.nodes, problem.forcing)
        labels = problem.stacked_labels(len(functions.values), self.coupled)
        return Rows(functions, labels, whiten or problem.whitener(self.coupled), self.coupled)

    def weight_count(self) -> int:
        return shapes_of(_design_at_one, self).shape[-1]

    def point_bytes(self) -> int:
        """Of the design, for each point."""
        design = shapes_of(_design_at_one, self)
        return design.size * design.dtype.itemsize

    def penalised(self, penalty: Penalty) -> Rows:
        design = penalty.design(self.expansion, 1, self.weight_count(), 1)[None, :, 0, None, :, 0]
        return Rows(Features(design, design), penalty.labels()[None, :, None], Unweighted(), False)

    def expansion(self, weights: Array) -> Expansion:
        if self.coupled:
            weights = weights.reshape(-1, self.transform.shape[-1], 1)
        return Expansion(self.kernel, self.centres, self.transform @ weights, True)


def _design_at_one(basis: Basis) -> Array:
    return basis.design(basis.centres[:1])
