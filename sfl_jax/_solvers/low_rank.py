"""The solver that streams the rows through a finite basis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Normals, Points
from .._numerics.linalg import (
    Stack,
    add_diagonal,
    cholesky,
    inverse_cholesky,
    rounding_ridge,
    solve_lower,
)
from .._numerics.trees import fixed, precise, replace, require_count
from .base import (
    AbstractPosterior,
    AbstractSolver,
    AbstractSystem,
    Expansion,
    Solution,
    gaussian_score,
    gcv_score,
)
from .centres import farthest_points
from .covariance import Whitener
from .memory import require_memory
from .penalty import Penalty
from .prior import column_squares, prior_variance, with_unresolved_draw
from .problem import SEGMENT_ROWS, LinearProblem
from .spectral import Eigensystem, apply_filter, ridged

Weights = Float[Array, "groups size shared"]

# The centres' Gram matrix is singular to working precision; this many rounding ridges mend it.
_JITTER = 4


class WhitenedRows(NamedTuple):
    """`labels = design @ weights + unit noise`."""

    design: Float[Array, "groups rows size"]
    labels: Float[Array, "groups rows shared"]
    whitener: Whitener

    def residuals(self, weights: Weights) -> Array:
        return self.labels - self.design @ weights


class Basis(eqx.Module):
    """A kernel's features, transformed so that their weights are standard normal a priori."""

    kernel: AbstractKernel
    centres: Points
    transform: Stack
    coupled: bool = eqx.field(static=True)

    @classmethod
    def of(cls, kernel: AbstractKernel, centres: Points, coupled: bool) -> "Basis":
        features = kernel.features(centres[:1], centres)
        inner = add_diagonal(features.inner, _JITTER * rounding_ridge(features.inner))
        return cls(kernel, centres, inverse_cholesky(inner).mT, coupled or features.is_coupled)

    def design(
        self, points: Points, operator: Callable[[Array], Array] = lambda values: values
    ) -> Float[Array, "groups rows size"]:
        """The basis at `points`, after a linear map along them. Coupled outputs run fastest."""
        features = self.kernel.features(points, self.centres)
        values = operator(features.values.swapaxes(0, 1)).swapaxes(0, 1)
        groups, _, _, size = values.shape
        values = (values.reshape(groups, -1, size) @ self.transform).reshape(values.shape)
        if self.coupled:
            values = features._replace(values=values).coupled(points.x.shape[1]).values
        return values.reshape(len(values), -1, values.shape[-1])

    def whitened(self, problem: LinearProblem) -> WhitenedRows:
        design = self.design(problem.nodes, problem.forcing.__matmul__)
        labels = problem.stacked_labels(len(design), self.coupled)
        whiten = problem.whitener(self.coupled)
        return WhitenedRows(whiten(design), whiten(labels), whiten)

    def weight_count(self) -> int:
        return jax.eval_shape(lambda: self.design(self.centres[:1])).shape[-1]

    def penalised(self, penalty: Penalty) -> WhitenedRows:
        design = penalty.design(self.expansion, 1, self.weight_count(), 1)[None, :, 0, :, 0]
        return WhitenedRows(design, penalty.labels()[None, :, None], Whitener(None, None))

    def expansion(self, weights: Weights) -> Expansion:
        if self.coupled:
            weights = weights.reshape(-1, self.transform.shape[-1], 1)
        return Expansion(self.kernel, self.centres, self.transform @ weights, True)


class LowRankPosterior(AbstractPosterior):
    """The precision of the weights of the `Basis` that the field's kernel and centres give."""

    precision: Stack
    coupled: bool = eqx.field(static=True)

    def _factor(self) -> Stack:
        # Storing the precision may have rounded it.
        return cholesky(add_diagonal(self.precision, rounding_ridge(self.precision)))

    def variance(self, mean: Expansion, points: Points) -> Float[Array, "points n"]:
        design = Basis.of(mean.kernel, mean.centres, self.coupled).design(points).mT
        columns = jnp.broadcast_to(design, (len(self.precision), *design.shape[1:]))
        variance = column_squares(solve_lower(self._factor(), columns), points)
        if mean.kernel.is_finite(points.x.shape[1], points.u.shape[1]):
            return jnp.broadcast_to(variance, points.x.shape)
        unresolved = prior_variance(mean.kernel, points) - column_squares(design, points)
        return variance + jnp.maximum(unresolved, 0)

    def sample(self, mean: Expansion, normals: Normals) -> Expansion:
        basis = Basis.of(mean.kernel, mean.centres, self.coupled)
        noise = normals(*mean.coefficients.shape).reshape(*self.precision.shape[:2], -1)
        change = basis.expansion(solve_lower(self._factor(), noise, transpose=True))
        drawn = replace(mean, coefficients=mean.coefficients + change.coefficients)
        return with_unresolved_draw(drawn, basis.transform, normals)


class LowRankSystem(AbstractSystem):
    problem: LinearProblem
    basis: Basis
    rows: WhitenedRows | None  # Kept only if they fit in one segment.
    penalty: WhitenedRows | None  # Included in `normal` and `projected`.
    normal: Stack
    projected: Weights
    noise_log_determinant: Float[Array, ""]

    def __init__(self, problem: LinearProblem, basis: Basis):
        self.problem, self.basis = problem, basis
        self.rows = basis.whitened(problem) if len(problem.labels) <= SEGMENT_ROWS else None
        sums = _over_segments(problem, basis, self.rows, _normal_equations, add=True)
        penalty = problem.placed_penalty()
        self.penalty = None if penalty is None else basis.penalised(penalty)
        if self.penalty is not None:
            sums = jax.tree.map(jnp.add, sums, _normal_equations(self.penalty))
        self.normal, self.projected, self.noise_log_determinant = sums

    def eigensystem(self) -> Eigensystem:
        return Eigensystem.of(self.normal / self.problem.count)

    def squared_residual(self, weights: Weights) -> Float[Array, ""]:
        """By a second pass: taken from the normal equations, it cancels on precise data."""

        def squares(rows: WhitenedRows) -> Array:
            return jnp.sum(rows.residuals(weights) ** 2)

        return _over_segments(self.problem, self.basis, self.rows, squares, add=True)

    def duals(self, weights: Weights) -> Float[Array, "rows n"]:
        def solved(rows: WhitenedRows) -> Array:
            return rows.whitener.transposed(rows.residuals(weights))

        duals = _over_segments(self.problem, self.basis, self.rows, solved, add=False)
        return duals.reshape(-1, self.problem.labels.shape[1])[: len(self.problem.labels)]

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        count = self.problem.count
        matrix, rhs = self.normal / count, self.projected / count
        weights, freedom = apply_filter(filter, matrix, rhs, eigensystem, with_gcv)
        gcv = posterior = None
        if with_gcv and freedom is not None:
            if self.penalty is not None:  # Only the data's rows count.
                columns = self.penalty.design.mT
                freedom -= (
                    jnp.vdot(columns, apply_filter(filter, matrix, columns, eigensystem)[0]) / count
                )
            gcv = gcv_score(self.problem, self.squared_residual(weights), freedom * rhs.shape[2])
        if isinstance(filter, Tikhonov):
            precision = ridged(matrix, filter.lam)[0].matrix / filter.lam
            posterior = LowRankPosterior(precision, self.basis.coupled)
        duals = self.duals(weights) if with_duals else None
        return Solution(self.basis.expansion(weights), posterior, gcv, duals)

    def neg_log_evidence(self) -> Float[Array, ""]:
        system, _ = ridged(self.normal, 1.0)
        weights = system.solve(self.projected)
        squares = self.squared_residual(weights) + jnp.sum(weights**2)
        log_determinant = system.log_determinant() + self.noise_log_determinant
        if self.penalty is not None:  # The evidence of the labels, given the penalty's rows.
            normal, projected, _ = _normal_equations(self.penalty)
            alone, _ = ridged(normal, 1.0)
            nearest = alone.solve(projected)
            squares += jnp.sum(self.penalty.residuals(weights) ** 2)
            squares -= jnp.sum(self.penalty.residuals(nearest) ** 2) + jnp.sum(nearest**2)
            log_determinant -= alone.log_determinant()
        return gaussian_score(self.problem, squares, weights.shape[2] * log_determinant)


def _normal_equations(rows: WhitenedRows) -> tuple[Stack, Weights, Array]:
    design, labels, whitener = rows
    log_determinant = jnp.asarray(whitener.log_determinant(len(design)), design.dtype)
    return _self_product(design), design.mT @ labels, log_determinant


@jax.custom_jvp
def _self_product(design: Array) -> Stack:
    return design.mT @ design


@_self_product.defjvp
@precise
def _self_product_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Stack, Stack]:
    """One product where the product rule would take two."""
    half = primals[0].mT @ tangents[0]
    return _self_product(*primals), half + half.mT


def _over_segments(
    problem: LinearProblem,
    basis: Basis,
    kept: WhitenedRows | None,
    fn: Callable[[WhitenedRows], Any],
    add: bool,
) -> Any:
    """Add up or stack `fn` of each segment. Gradients recompute the rows and store none."""
    if kept is not None:
        return fn(kept)
    segments = problem.split(SEGMENT_ROWS)
    on_segment = jax.checkpoint(lambda segment: fn(basis.whitened(segment)), prevent_cse=False)
    if not add:
        return lax.map(on_segment, segments)
    shapes = jax.eval_shape(on_segment, jax.tree.map(lambda x: x[0], segments))
    return lax.scan(
        lambda total, segment: (jax.tree.map(jnp.add, total, on_segment(segment)), None),
        jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        segments,
    )[0]


class LowRank(AbstractSolver):
    """Solve in a finite basis, in time linear in the number of windows.

    Args:
        rank: How many Nyström centres to pick from the data. Each part of a sum, and each input
            of a `ControlAffine` kernel, gets that many functions per output. Finite kernels such
            as `Polynomial` are exact at any rank.
        centres: Your own centres, in place of picked ones.
    """

    rank: int = eqx.field(static=True)
    centres: Points | None = fixed(default=None)

    def __check_init__(self):
        require_count(self.rank, "rank")

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> LowRankSystem:
        centres = self.centres
        if centres is None:
            centres = farthest_points(problem.nodes, problem.used, self.rank)
        features = eqx.filter_eval_shape(type(kernel).features, kernel, centres, centres)
        groups, _, coupled, size = features.values.shape
        if coupled == 1 and (problem.is_coupled or features.is_coupled):
            groups, size = (
                1,
                size * (problem.labels if features.mixing is None else features.mixing).shape[1],
            )
        require_memory(problem, groups, size, "Use `solver=sfl.LowRank(rank)` with a lower rank.")
        return LowRankSystem(problem, Basis.of(kernel, centres, problem.is_coupled))
