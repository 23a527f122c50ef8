"""The solver that streams the rows through a finite basis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Features, Normals, Points
from .._numerics.linalg import (
    PositiveDefinite,
    Stack,
    add_diagonal,
    cholesky,
    rounding_ridge,
    solve_lower,
)
from .._numerics.streaming import first, fold, length, pieces_at_once
from .._numerics.trees import fixed, replace, require_count
from .base import (
    AbstractPosterior,
    AbstractSolver,
    AbstractSystem,
    Expansion,
    Solution,
    gaussian_score,
    gcv_score,
)
from .basis import MOST_ENTRIES, Basis, NormalEquations, Rows, Weights
from .centres import farthest_points
from .linear_problem import LinearProblem, Segments
from .memory import noise_groups, require_memory, working_bytes
from .penalty import Penalty
from .spectral import Eigensystem, apply_filter, ridged
from .unresolved import column_squares, prior_variance, with_unresolved_draw


class LowRankPosterior(AbstractPosterior):
    """The precision of the weights of the `Basis` that the field's kernel and centres give."""

    precision: Stack
    coupled: bool = eqx.field(static=True)

    def _factor(self) -> Stack:
        # Storing the precision may have rounded it.
        return cholesky(add_diagonal(self.precision, rounding_ridge(self.precision)))

    def times_covariance(self, weights: Weights) -> Weights:
        return PositiveDefinite.factorise(self.precision).solve(weights)

    def variance(self, mean: Expansion, points: Points) -> Float[Array, "points n"]:
        basis = Basis.of(mean.kernel, mean.centres, self.coupled)
        design, mixing = basis.design(points).mT, basis.functions(points[:1]).mixing

        def squares(columns: Array) -> Array:
            own = column_squares(columns, points)
            if self.coupled or mixing is None:
                return own
            return jnp.broadcast_to(own, (len(points), mixing.shape[1])) @ mixing.T**2

        columns = jnp.broadcast_to(design, (len(self.precision), *design.shape[1:]))
        variance = squares(solve_lower(self._factor(), columns))
        if mean.kernel.is_finite(points.x.shape[1], points.u.shape[1]):
            return jnp.broadcast_to(variance, points.x.shape)
        return variance + jnp.maximum(prior_variance(mean.kernel, points) - squares(design), 0)

    def sample(self, mean: Expansion, normals: Normals) -> Expansion:
        basis = Basis.of(mean.kernel, mean.centres, self.coupled)
        noise = normals(*mean.coefficients.shape).reshape(*self.precision.shape[:2], -1)
        change = basis.expansion(solve_lower(self._factor(), noise, transpose=True))
        drawn = replace(mean, coefficients=mean.coefficients + change.coefficients)
        return with_unresolved_draw(drawn, basis.transform, normals)


class _OnSegment(NamedTuple):
    """A method of `Rows`, as work whose results are added up or stacked."""

    method: Callable[..., Any]
    add: bool

    def __call__(self, shared: Any, piece: Any) -> tuple[Any, Any]:
        build, basis, arguments = shared
        result = self.method(basis.rows(build(piece)), *arguments)
        return (result, None) if self.add else (None, result)


def _over_rows(rows: Rows | Segments, basis: Basis, work: _OnSegment, *arguments: Any) -> Any:
    if isinstance(rows, Rows):
        return work.method(rows, *arguments)
    at_once = segments_at_once(rows.outline(), basis)
    return fold(work, (rows.build, basis, arguments), rows.pieces, at_once)[0 if work.add else 1]


class LowRankSystem(AbstractSystem):
    """Attributes:
    rows: `Rows` if they fit in one segment; otherwise `Segments`, built anew in each pass.
    sums: Over the rows and those of any `penalty`.
    """

    basis: Basis
    rows: Any
    penalty: Rows | None
    sums: NormalEquations
    count: Float[Array, ""]

    @classmethod
    def of(cls, basis: Basis, segments: Segments) -> "LowRankSystem":
        rows = segments
        if length(segments.pieces) == 1:
            rows = basis.rows(segments.build(first(segments.pieces)))
        sums = _over_rows(rows, basis, _OnSegment(Rows.normal_equations, add=True))
        return replace(cls.of_sums(basis, sums, segments.count, segments.penalty), rows=rows)

    @classmethod
    def of_sums(
        cls, basis: Basis, sums: NormalEquations, count: Array, penalty: Penalty | None
    ) -> "LowRankSystem":
        """Without the rows it gives fields, but no residuals."""
        extra = None if penalty is None else basis.penalised(penalty)
        if extra is not None:
            sums = jax.tree.map(jnp.add, sums, extra.normal_equations())
        return cls(basis, None, extra, sums, count)

    @property
    def states(self) -> int:
        return self.basis.centres.x.shape[1]

    def eigensystem(self) -> Eigensystem:
        return Eigensystem.of(self.sums.normal / self.count)

    def squared_residual(self, weights: Weights) -> Float[Array, ""]:
        return _over_rows(self.rows, self.basis, _OnSegment(Rows.squares, add=True), weights)

    def duals(self, weights: Weights) -> Float[Array, "rows n"]:
        duals = _over_rows(self.rows, self.basis, _OnSegment(Rows.duals, add=False), weights)
        return duals.reshape(-1, self.states)

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        count = self.count
        matrix, rhs = self.sums.normal / count, self.sums.projected / count
        weights, freedom = apply_filter(filter, matrix, rhs, eigensystem, with_gcv)
        gcv = posterior = None
        if with_gcv and freedom is not None:
            if self.penalty is not None:  # Only the data's rows count.
                columns = self.penalty.design.mT
                freedom -= (
                    jnp.vdot(columns, apply_filter(filter, matrix, columns, eigensystem)[0]) / count
                )
            freedom *= rhs.shape[2]
            gcv = gcv_score(count * self.states, self.squared_residual(weights), freedom)
        if isinstance(filter, Tikhonov):
            precision = ridged(matrix, filter.lam)[0].matrix / filter.lam
            posterior = LowRankPosterior(precision, self.basis.coupled)
        duals = self.duals(weights) if with_duals else None
        return Solution(self.basis.expansion(weights), posterior, gcv, duals, freedom)

    def neg_log_evidence(self) -> Float[Array, ""]:
        weights, _, normaliser = self.posterior()
        terms = self.squared_residual(weights) + self.prior_squares(weights)
        terms += weights.shape[2] * self.sums.noise_log_determinant
        return gaussian_score(self.count * self.states, terms) + normaliser

    def prior_squares(self, weights: Weights) -> Float[Array, ""]:
        """Twice the negative log prior, up to a constant. A penalty is part of it."""
        squares = jnp.sum(weights**2)
        return squares if self.penalty is None else squares + self.penalty.squares(weights)

    def posterior(self) -> tuple[Weights, LowRankPosterior, Float[Array, ""]]:
        """The mean of the weights, their precision, and the cost of integrating them out."""
        system, _ = ridged(self.sums.normal, 1.0)
        weights = system.solve(self.sums.projected)
        cost = weights.shape[2] * system.log_determinant()
        if self.penalty is not None:  # The evidence of the labels, given the penalty's rows.
            normal, projected, _ = self.penalty.normal_equations()
            alone, _ = ridged(normal, 1.0)
            cost -= self.prior_squares(alone.solve(projected)) + alone.log_determinant()
        return weights, LowRankPosterior(system.matrix, self.basis.coupled), cost / 2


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

    def with_centres(self, nodes: Points, used: Array) -> "LowRank":
        if self.centres is not None:
            return self
        return replace(self, centres=farthest_points(nodes, used, self.rank))

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> LowRankSystem:
        placed = self.with_centres(problem.nodes, problem.used)
        return placed.assemble_segments(Segments.of(problem), kernel)

    def assemble_segments(self, segments: Segments, kernel: AbstractKernel) -> LowRankSystem:
        assert self.centres is not None
        outline = segments.outline()
        coupled = outline.is_coupled or segments.placed is not None
        coupled |= kernel.feature_shapes(self.centres).is_coupled
        return LowRankSystem.of(checked_basis(outline, kernel, self.centres, coupled), segments)


def checked_basis(
    problem: LinearProblem, kernel: AbstractKernel, centres: Points, coupled: bool
) -> Basis:
    """A basis for rows like these, unless they could not fit in memory."""
    entries, size = _entries(problem, kernel.feature_shapes(centres), coupled)
    require_memory(entries, problem.labels.dtype, size, "Use a lower rank, or fewer states.")
    return Basis.of(kernel, centres, coupled)


def segments_at_once(outline: LinearProblem, basis: Basis | None) -> int:
    """By the same count of memory that refuses a single segment."""
    if basis is None:
        entries, _ = _entries(outline, None, outline.is_coupled)
    else:
        entries, _ = _entries(outline, basis.kernel.feature_shapes(basis.centres), basis.coupled)
    return pieces_at_once(working_bytes(entries, outline.labels.dtype))


def _entries(problem: LinearProblem, features: Features | None, coupled: bool) -> tuple[int, int]:
    """In the arrays that the work on `problem` holds, and the number of weights in each group."""
    rows, states = problem.labels.shape
    groups, _, outputs, size = (1, 1, 1, 0) if features is None else features.values.shape
    if features is not None and coupled and outputs == 1:
        groups, size = 1, size * (states if features.mixing is None else features.mixing.shape[1])
    width = states if coupled else 1
    whitened = groups if coupled else noise_groups(problem, groups)
    # The normal matrices, the design, and the blocks of the covariance with their factors.
    design = max(groups * rows * width * size, min(whitened * rows * size, MOST_ENTRIES))
    blocks = 2 * whitened * rows * width * problem.forcing.block * width
    return whitened * size**2 + design + blocks, size
