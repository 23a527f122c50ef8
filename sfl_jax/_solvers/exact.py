"""The solver that forms the whole Gram matrix."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Normals, Points, as_matrix
from .._numerics.linalg import (
    PositiveDefinite,
    Stack,
    add_diagonal,
    cholesky,
    rounding_ridge,
    solve_lower,
)
from .._numerics.trees import replace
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
from .low_rank import Basis
from .memory import require_memory
from .penalty import Penalty, PenaltyExpansion
from .prior import column_squares, prior_variance, with_unresolved_draw
from .problem import LinearProblem
from .spectral import Eigensystem, apply_filter, ridged

_TILE_ROWS = 64
# A draw from the prior is exact at this many nodes, and has the right covariance elsewhere.
_PRIOR_CENTRES = 256


def _forced(problem: LinearProblem, gram: Array, coupled: bool) -> Array:
    """`B K`, as `(rows, n, points, n)` if coupled and otherwise as `(rows, groups, points)`."""
    if coupled:
        return problem.forcing @ as_matrix(gram, problem.labels.shape[1])
    return problem.forcing @ (jnp.moveaxis(gram, 0, 1) if gram.ndim == 3 else gram[:, None])


def gram_matrix(problem: LinearProblem, kernel: AbstractKernel, coupled: bool) -> Stack:
    """`B K Bᵀ`, a tile of rows at a time so that `K` is never stored, gradients included."""
    height = min(len(problem.labels), _TILE_ROWS)

    def tile_rows(tile: LinearProblem) -> Array:
        gram = kernel.gram(tile.nodes, problem.nodes)
        if coupled:
            gram = as_matrix(gram, problem.labels.shape[1])
            return problem.forcing.along(tile.forcing.along(gram, 0), 2)[None]
        gram = gram if gram.ndim == 3 else gram[None]
        return problem.forcing.along(tile.forcing.along(gram, 1), 2)

    rows = jnp.moveaxis(lax.map(jax.checkpoint(tile_rows), problem.split(height)), 0, 1)
    size = problem.labels.size if coupled else len(problem.labels)
    return rows.reshape(-1, size, size)


class ExactPosterior(AbstractPosterior):
    """The problem, from which variances are computed on demand: its factor would be large.

    The labels' covariance counts `noise_scale` times.
    """

    problem: LinearProblem
    noise_scale: Float[Array, ""]

    def _factorised(
        self, kernel: AbstractKernel
    ) -> tuple["ExactSystem", Whitener, PositiveDefinite]:
        system = Exact().assemble(self.problem, kernel)
        whiten, matrix = system.whitened()
        return system, whiten, ridged(matrix, self.noise_scale / self.problem.count)[0]

    def variance(self, mean: Expansion, points: Points) -> Float[Array, "points n"]:
        system, whiten, matrix = self._factorised(mean.kernel)
        columns = solve_lower(cholesky(matrix.matrix), system.sections(whiten, points))
        explained = column_squares(columns, points) / self.problem.count
        return jnp.maximum(prior_variance(mean.kernel, points) - explained, 0)

    def sample(self, mean: Expansion, normals: Normals) -> Expansion:
        """Matheron's rule: a draw from the prior, plus the solution for what that leaves over."""
        problem = self.problem
        system, whiten, matrix = self._factorised(mean.kernel)
        centres = farthest_points(problem.nodes, problem.used, _PRIOR_CENTRES)
        basis = Basis.of(mean.kernel, centres, coupled=True)
        resolved = basis.expansion(normals(basis.weight_count()))
        prior = with_unresolved_draw(resolved, basis.transform, normals)
        left_over = system.whitened_labels(whiten, less=prior)
        noise = jnp.sqrt(self.noise_scale) * normals(*left_over.shape)
        update = system.expansion(whiten, matrix.solve(left_over + noise))
        return replace(update, added=(*update.added, prior))


class _PenaltyRows(NamedTuple):
    """A penalty, and the prior covariance of its rows with the labels and with themselves."""

    penalty: Penalty
    with_labels: Float[Array, "1 size rows"]
    own: Float[Array, "1 rows rows"]

    @classmethod
    def of(cls, penalty: Penalty, problem: LinearProblem, kernel: AbstractKernel) -> "_PenaltyRows":
        forced = problem.forcing @ jnp.moveaxis(penalty.sections(kernel, problem.nodes), 0, 2)
        rows = forced.shape[-1]
        own = penalty.design(lambda weights: PenaltyExpansion(kernel, weights, penalty), rows)
        return cls(penalty, forced.reshape(1, -1, rows), own[None])

    @property
    def labels(self) -> Float[Array, "1 rows 1"]:
        return self.penalty.labels()[None, :, None]


class ExactSystem(AbstractSystem):
    """Whitened arrays have the rows of the data, and then those of any penalty."""

    problem: LinearProblem
    kernel: AbstractKernel
    gram: Stack
    coupled: bool = eqx.field(static=True)
    extra: _PenaltyRows | None = None

    @property
    def labels(self) -> Float[Array, "groups size shared"]:
        return self.problem.stacked_labels(len(self.gram), self.coupled)

    def whitened(self) -> tuple[Whitener, Stack]:
        whiten = self.problem.whitener(self.coupled)
        matrix = whiten(whiten(self.gram).mT)
        if self.extra is not None:
            border = whiten(self.extra.with_labels)
            matrix = jnp.block([[matrix, border], [border.mT, self.extra.own]])
        return whiten, matrix / self.problem.count

    def whitened_labels(self, whiten: Whitener, less: Expansion | None = None) -> Array:
        """Optionally after taking away what a field explains."""
        problem = self.problem
        if less is not None:
            problem = replace(
                problem, labels=problem.labels - problem.forcing @ less(problem.nodes)
            )
        labels = whiten(problem.stacked_labels(len(self.gram), self.coupled))
        if self.extra is None:
            return labels
        more = self.extra.labels if less is None else -self.extra.penalty.residuals(less)
        return jnp.concatenate([labels, more.reshape(1, -1, 1)], axis=1)

    def sections(self, whiten: Whitener, points: Points) -> Float[Array, "groups size columns"]:
        """The prior covariance of the whitened rows with the field at `points`."""
        forced = _forced(self.problem, self.kernel.gram(self.problem.nodes, points), self.coupled)
        columns = (
            forced.reshape(1, self.gram.shape[1], -1) if self.coupled else forced.swapaxes(0, 1)
        )
        if self.extra is None:
            return whiten(columns)
        more = self.extra.penalty.sections(self.kernel, points)
        return jnp.concatenate([whiten(columns), more.reshape(1, len(more), -1)], axis=1)

    def expansion(self, whiten: Whitener, filtered: Array) -> Expansion:
        problem, size = self.problem, self.gram.shape[1]
        row_weights = whiten.transposed(filtered[:, :size]) / problem.count
        by_row = row_weights.reshape(len(row_weights), len(problem.labels), -1).swapaxes(0, 1)
        at_nodes = problem.forcing.transposed_times(by_row).swapaxes(0, 1)
        if self.kernel.kind(problem.nodes) == "matrix":
            at_nodes = at_nodes.reshape(1, -1, 1)
        elif self.coupled:  # The kernel did not couple the outputs, so each gets its group back.
            at_nodes = at_nodes.swapaxes(0, 2)
        added = ()
        if self.extra is not None:
            weights = filtered[0, size:, 0] / problem.count
            added = (PenaltyExpansion(self.kernel, weights, self.extra.penalty),)
        return Expansion(self.kernel, problem.nodes, at_nodes, False, added)

    def eigensystem(self) -> Eigensystem:
        return Eigensystem.of(self.whitened()[1])

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        problem, size = self.problem, self.gram.shape[1]
        plain = eigensystem is None and not with_gcv and self.extra is None
        if plain and isinstance(filter, Tikhonov) and problem.covariance is not None:
            return self._posterior_mean(filter.lam * problem.count, with_duals)
        whiten, matrix = self.whitened()
        labels = self.whitened_labels(whiten)
        filtered, freedom = apply_filter(filter, matrix, labels, eigensystem, with_gcv)
        gcv = posterior = duals = None
        residuals = (labels - matrix @ filtered)[:, :size]
        if with_duals:
            duals = whiten.transposed(residuals).reshape(problem.labels.shape)
        if with_gcv and freedom is not None:
            if self.extra is not None:  # Only the data's rows count.
                smoothed, _ = apply_filter(filter, matrix, matrix[..., size:], eigensystem)
                freedom -= jnp.trace(smoothed[0, size:])
            gcv = gcv_score(problem, jnp.sum(residuals**2), freedom * labels.shape[2])
        if isinstance(filter, Tikhonov):
            posterior = ExactPosterior(problem, filter.lam * problem.count)
        return Solution(self.expansion(whiten, filtered), posterior, gcv, duals)

    def _posterior_mean(self, noise_scale: Array, with_duals: bool) -> Solution:
        """Adding the covariance to the Gram matrix is much cheaper than whitening both sides."""
        problem, noise = self.problem, self.problem.noise(self.coupled)
        assert noise is not None
        weights = PositiveDefinite.factorise(noise.added_to(self.gram, noise_scale)).solve(
            self.labels
        )
        expansion = self.expansion(Whitener(None, None), weights * problem.count)
        duals = (noise_scale * weights).reshape(problem.labels.shape) if with_duals else None
        return Solution(expansion, ExactPosterior(problem, noise_scale), None, duals)

    def neg_log_evidence(self) -> Float[Array, ""]:
        noise, labels, gram = self.problem.noise(self.coupled), self.labels, self.gram
        assert noise is not None
        if self.extra is not None:  # Condition the prior on the penalty's rows.
            factor = cholesky(ridged(self.extra.own, 1.0)[0].matrix)
            link = solve_lower(factor, self.extra.with_labels.mT)
            labels = labels - link.mT @ solve_lower(factor, self.extra.labels)
            gram = add_diagonal(gram - link.mT @ link, rounding_ridge(gram))
        system = PositiveDefinite.factorise(noise.added_to(gram))
        squares = jnp.sum(labels * system.solve(labels))
        return gaussian_score(self.problem, squares, labels.shape[2] * system.log_determinant())


class Exact(AbstractSolver):
    """Factorise the full Gram matrix: cubic time and quadratic memory in the number of windows."""

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> ExactSystem:
        problem = problem.padded(min(len(problem.labels), _TILE_ROWS))
        kind, (rows, states) = kernel.kind(problem.nodes), problem.labels.shape
        coupled = problem.is_coupled or kind == "matrix"
        shape = (1, rows * states) if coupled else (states if kind == "diagonal" else 1, rows)
        require_memory(problem, *shape, "Use `solver=sfl.LowRank(512)`, which streams the data.")
        penalty = problem.placed_penalty()
        extra = None if penalty is None else _PenaltyRows.of(penalty, problem, kernel)
        return ExactSystem(problem, kernel, gram_matrix(problem, kernel, coupled), coupled, extra)
