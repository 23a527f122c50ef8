"""The solver that forms the whole Gram matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, as_matrix
from .._numerics.linalg import PositiveDefinite, Stack
from .base import AbstractSolver, AbstractSystem, Expansion, Solution, gaussian_score, gcv_score
from .covariance import Whitener
from .problem import LinearProblem
from .spectral import Eigensystem, apply_filter

_TILE_ROWS = 128


def gram_matrix(problem: LinearProblem, kernel: AbstractKernel, coupled: bool) -> Stack:
    """`B K Bᵀ`, a tile of rows at a time so that `K` is never stored, gradients included."""
    height = min(len(problem.labels), _TILE_ROWS)

    def tile_rows(tile: LinearProblem) -> Array:
        own = tile.forcing.blocks(height)[0]
        gram = kernel.gram(problem.nodes, tile.nodes[: own.shape[1]])
        if coupled:
            forced = problem.forcing @ as_matrix(gram, problem.labels.shape[1])
            return jnp.einsum("hs,lisj->hjli", own, forced)[None]
        forced = problem.forcing @ (jnp.moveaxis(gram, 0, 1) if gram.ndim == 3 else gram[:, None])
        return jnp.einsum("hs,lgs->ghl", own, forced)

    rows = jnp.moveaxis(lax.map(jax.checkpoint(tile_rows), problem.split(height)), 0, 1)
    size = problem.labels.size if coupled else len(problem.labels)
    return rows.reshape(-1, size, size)


class ExactPosterior(eqx.Module):
    """The problem, from which variances are computed on demand: its factor would be large.

    The labels' covariance counts `noise_scale` times.
    """

    problem: LinearProblem
    noise_scale: Float[Array, ""]


class ExactSystem(AbstractSystem):
    problem: LinearProblem
    kernel: AbstractKernel
    gram: Stack
    coupled: bool = eqx.field(static=True)

    @property
    def labels(self) -> Float[Array, "groups size shared"]:
        return self.problem.stacked_labels(len(self.gram), self.coupled)

    def whitened(self) -> tuple[Whitener, Stack]:
        whiten = self.problem.whitener(self.coupled)
        return whiten, whiten(whiten(self.gram).mT) / self.problem.count

    def eigensystem(self) -> Eigensystem:
        return Eigensystem.of(self.whitened()[1])

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        problem = self.problem
        whiten, matrix = self.whitened()
        labels = whiten(self.labels)
        filtered, freedom = apply_filter(filter, matrix, labels, eigensystem, with_gcv)
        row_weights = whiten.transposed(filtered) / problem.count
        groups, _, shared = row_weights.shape
        by_row = row_weights.reshape(groups, len(problem.labels), -1).swapaxes(0, 1)
        at_nodes = problem.forcing.transposed_times(by_row).swapaxes(0, 1)
        if self.kernel.kind(problem.nodes) == "matrix":
            at_nodes = at_nodes.reshape(1, -1, 1)
        elif self.coupled:  # Only the noise coupled the outputs, so each gets its group back.
            at_nodes = at_nodes.swapaxes(0, 2)
        gcv = posterior = duals = None
        residuals = labels - matrix @ filtered
        if with_duals:
            duals = whiten.transposed(residuals).reshape(problem.labels.shape)
        if with_gcv and freedom is not None:
            gcv = gcv_score(problem, jnp.sum(residuals**2), freedom * shared)
        if isinstance(filter, Tikhonov):
            posterior = ExactPosterior(problem, filter.lam * problem.count)
        return Solution(
            Expansion(self.kernel, problem.nodes, at_nodes, False), posterior, gcv, duals
        )

    def neg_log_evidence(self) -> Float[Array, ""]:
        noise, labels = self.problem.noise(self.coupled), self.labels
        assert noise is not None
        system = PositiveDefinite.factorise(noise.added_to(self.gram))
        squares = jnp.sum(labels * system.solve(labels))
        return gaussian_score(self.problem, squares, labels.shape[2] * system.log_determinant())


class Exact(AbstractSolver):
    """Factorise the full Gram matrix: cubic time and quadratic memory in the number of windows."""

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> ExactSystem:
        problem = problem.padded(min(len(problem.labels), _TILE_ROWS))
        coupled = problem.is_coupled or kernel.kind(problem.nodes) == "matrix"
        return ExactSystem(problem, kernel, gram_matrix(problem, kernel, coupled), coupled)
