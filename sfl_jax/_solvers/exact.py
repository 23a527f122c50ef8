"""The solver that forms the whole Gram matrix."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, as_matrix
from .._numerics.linalg import (
    PositiveDefinite,
    Stack,
    add_diagonal,
    cholesky,
    rounding_ridge,
    solve_lower,
)
from .._numerics.streaming import fold, pieces_at_once
from .base import AbstractSolver, Solution, gaussian_score, gcv_score
from .dual import AbstractDualPosterior, AbstractDualSystem, PenaltyRows, grouping
from .linear_problem import LinearProblem
from .memory import noise_groups, require_memory
from .spectral import Eigensystem, apply_filter, ridged
from .whitener import AnyWhitener, Columns

_TILE_ROWS = 32


def _tile_height(problem: LinearProblem) -> int:
    return min(len(problem.labels), max(_TILE_ROWS, problem.forcing.block))


def gram_matrix(problem: LinearProblem, kernel: AbstractKernel, coupled: bool) -> Stack:
    """`B K Bᵀ`, a tile of rows at a time so that `K` is never stored, gradients included."""
    height, states = _tile_height(problem), problem.labels.shape[1]

    def tile_rows(shared: Any, tile: LinearProblem) -> tuple[None, Array]:
        kernel, nodes, forcing = shared
        gram = kernel.gram(tile.nodes, nodes)
        if coupled:
            return None, forcing.along(tile.forcing.along(as_matrix(gram, states), 0), 2)[None]
        return None, forcing.along(tile.forcing.along(gram if gram.ndim == 3 else gram[None], 1), 2)

    at_once = pieces_at_once(height * problem.labels.size * states * problem.labels.dtype.itemsize)
    shared = kernel, problem.nodes, problem.forcing
    _, tiles = fold(tile_rows, shared, problem.split(height), at_once)
    size = problem.labels.size if coupled else len(problem.labels)
    return tiles.swapaxes(0, 1).reshape(-1, size, size)


class ExactPosterior(AbstractDualPosterior):
    def system(self, kernel: AbstractKernel) -> "ExactSystem":
        return Exact().assemble(self.problem, kernel)


class ExactSystem(AbstractDualSystem):
    gram: Stack

    def whitened(self, whiten: AnyWhitener) -> Stack:
        matrix = whiten(whiten(self.gram).mT)
        if self.extra is not None:
            border = whiten(self.extra.with_labels)
            matrix = jnp.block([[matrix, border], [border.mT, self.extra.own]])
        return matrix / self.problem.count

    def ridge_inverse(self, whiten: AnyWhitener, lam: Array) -> Callable[[Columns], Columns]:
        return ridged(self.whitened(whiten), lam)[0].solve

    def eigensystem(self) -> Eigensystem:
        return Eigensystem.of(self.whitened(self.problem.whitener(self.coupled)))

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        problem, size = self.problem, self.size
        plain = eigensystem is None and not with_gcv and self.extra is None
        if plain and isinstance(filter, Tikhonov) and problem.covariance is not None:
            return self._posterior_mean(filter.lam * problem.count, with_duals)
        whiten = problem.whitener(self.coupled)
        matrix, labels = self.whitened(whiten), self.whitened_labels(whiten)
        filtered, freedom = apply_filter(filter, matrix, labels, eigensystem, with_gcv)
        gcv = posterior = duals = None
        residuals = (labels - matrix @ filtered)[:, :size]
        if with_duals:
            duals = whiten.transposed(residuals).reshape(problem.labels.shape)
        if with_gcv and freedom is not None:
            if self.extra is not None:  # Only the data's rows count.
                smoothed, _ = apply_filter(filter, matrix, matrix[..., size:], eigensystem)
                freedom -= jnp.trace(smoothed[0, size:])
            freedom *= labels.shape[2]
            gcv = gcv_score(problem.equations, jnp.sum(residuals**2), freedom)
        if isinstance(filter, Tikhonov):
            posterior = ExactPosterior(problem, filter.lam * problem.count)
        return Solution(self.unwhitened(whiten, filtered), posterior, gcv, duals, freedom)

    def _posterior_mean(self, noise_scale: Array, with_duals: bool) -> Solution:
        """Adding the covariance to the Gram matrix is much cheaper than whitening both sides."""
        problem, noise = self.problem, self.problem.noise(self.coupled)
        assert noise is not None
        weights = PositiveDefinite.factorise(noise.added_to(self.gram, noise_scale)).solve(
            self.labels
        )
        expansion = self.expansion(weights * problem.count, weights)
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
        return gaussian_score(self.problem.equations, system.gaussian_terms(labels))


class Exact(AbstractSolver):
    """Factorise the full Gram matrix: cubic time and quadratic memory in the number of windows."""

    def require_room(self, unknowns: int, matrices: int, dtype: Any) -> None:
        remedy = "Use `solver=sfl.LowRank(512)`, which streams the data, or `sfl.Iterative()`."
        require_memory(matrices * unknowns**2, dtype, unknowns, remedy)

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> ExactSystem:
        problem = problem.padded(_tile_height(problem))
        groups, coupled = grouping(problem, kernel)
        size = problem.labels.size if coupled else len(problem.labels)
        self.require_room(size, noise_groups(problem, groups), problem.labels.dtype)
        gram = gram_matrix(problem, kernel, coupled)
        extra = PenaltyRows.of(problem, kernel)
        return ExactSystem(problem, kernel, extra, len(gram), coupled, gram)
