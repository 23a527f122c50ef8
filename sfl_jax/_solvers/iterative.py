"""The solver that only ever multiplies by the Gram matrix."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Points
from .._numerics.status import Status
from .._numerics.streaming import fold, pieces_at_once
from .._numerics.trees import require_count
from .base import AbstractSolver, Solution, gaussian_score, gcv_score
from .centres import farthest_points
from .dual import AbstractDualPosterior, AbstractDualSystem, PenaltyRows, grouping
from .linear_problem import LinearProblem
from .low_rank import checked_basis
from .matrix_free import ImplicitGram
from .spectral import Eigensystem, ridged
from .whitener import AnyWhitener, Columns

# A tile of the kernel matrix has about this many entries, so that it stays in the cache.
_TILE_ENTRIES = 2**20
_LEAST_TILE_ROWS = 16
_CONTRACTIONS = {2: "ab,bgc->agc", 3: "gab,bgc->agc", 4: "aibj,bjc->aic"}


def _kernel_times(kernel: AbstractKernel, nodes: Points, weights: Array) -> Array:
    """`K @ weights`, for weights of shape `(nodes, outputs, columns)`."""
    row = eqx.filter_eval_shape(lambda k, points: k.gram(points[:1], points), kernel, nodes)
    height = min(max(_TILE_ENTRIES // row.size, _LEAST_TILE_ROWS), len(nodes))
    index = np.minimum(np.arange(len(nodes) + -len(nodes) % height), len(nodes) - 1)

    def on_tile(shared: tuple[AbstractKernel, Points, Array], tile: Points) -> tuple[None, Array]:
        gram = shared[0].gram(tile, shared[1])
        return None, jnp.einsum(_CONTRACTIONS[gram.ndim], gram, shared[2])

    at_once = pieces_at_once(height * row.size * row.dtype.itemsize)
    _, tiles = fold(on_tile, (kernel, nodes, weights), nodes[index.reshape(-1, height)], at_once)
    return tiles.reshape(-1, *tiles.shape[2:])[: len(nodes)]


class IterativePosterior(AbstractDualPosterior):
    solver: "Iterative"

    def system(self, kernel: AbstractKernel) -> "IterativeSystem":
        return self.solver.assemble(self.problem, kernel)


class IterativeSystem(AbstractDualSystem):
    solver: "Iterative"

    def _times(self, whiten: AnyWhitener, columns: Columns) -> Columns:
        problem, extra = self.problem, self.extra
        weights = whiten.transposed(columns[:, : self.size])
        forced = problem.forcing @ _kernel_times(self.kernel, problem.nodes, self.at_nodes(weights))
        image = forced.reshape(self.size, -1, columns.shape[2]).swapaxes(0, 1)
        if extra is None:
            return whiten(image) / problem.count
        more = columns[:, self.size :]
        parts = whiten(image + extra.with_labels @ more), extra.with_labels.mT @ weights
        return jnp.concatenate([parts[0], parts[1] + extra.own @ more], axis=1) / problem.count

    def whitened(self, whiten: AnyWhitener) -> ImplicitGram:
        problem, solver = self.problem, self.solver
        penalty = None if self.extra is None else self.extra.penalty
        centres = farthest_points(problem.nodes, problem.used, solver.rank)
        basis = checked_basis(problem, self.kernel, centres, self.coupled)
        root = whiten(basis.rows(problem).design)
        if penalty is not None:
            root = jnp.concatenate([root, basis.penalised(penalty).design], axis=1)
        return ImplicitGram(
            jax.checkpoint(lambda columns: self._times(whiten, columns)),
            root / jnp.sqrt(problem.count),
            solver.tolerance or float(jnp.finfo(root.dtype).eps) ** 0.7,
            solver.max_steps,
        )

    def ridge_inverse(self, whiten: AnyWhitener, lam: Array) -> Callable[[Columns], Columns]:
        return self.whitened(whiten).inverse(lam)

    def eigensystem(self) -> Eigensystem:
        raise ValueError(
            "This needs an eigendecomposition, which `Iterative` never forms. Use `Exact` or "
            "`LowRank`, or call `solve` for each filter."
        )

    def solve(
        self,
        filter: AbstractFilter,
        eigensystem: Eigensystem | None = None,
        with_gcv: bool = False,
        with_duals: bool = False,
    ) -> Solution:
        problem, whiten = self.problem, self.problem.whitener(self.coupled)
        matrix, labels = self.whitened(whiten), self.whitened_labels(whiten)
        filtered = matrix.filtered(filter, labels)
        gcv = posterior = duals = None
        if isinstance(filter, Tikhonov):
            posterior = IterativePosterior(problem, filter.lam * problem.count, self.solver)
            residuals = matrix.ridge(filter.lam) * filtered[:, : self.size]
        else:
            residuals = (labels - matrix.times(filtered))[:, : self.size]
        if with_duals:
            duals = whiten.transposed(residuals).reshape(problem.labels.shape)
        if with_gcv:
            freedom = matrix.freedom(filter, self.size) * self._sharing(matrix)
            gcv = gcv_score(problem.equations, jnp.sum(residuals**2), freedom)
        return Solution(self.unwhitened(whiten, filtered), posterior, gcv, duals)

    def _sharing(self, matrix: ImplicitGram) -> int:
        """How many outputs each group stands for."""
        return self.problem.labels.size // (self.size * len(matrix.root))

    def neg_log_evidence(self) -> Float[Array, ""]:
        problem, whiten = self.problem, self.problem.whitener(self.coupled)
        matrix, labels = self.whitened(whiten), self.whitened_labels(whiten)
        lam = 1 / problem.count
        squares = lam * jnp.vdot(labels, matrix.inverse(lam)(labels))
        log_determinant = matrix.log_determinant(lam) + whiten.log_determinant(len(matrix.root))
        log_determinant *= self._sharing(matrix)
        log_determinant += problem.equations * jnp.log(matrix.ridge(lam) / lam)
        if self.extra is not None:  # The evidence of the labels, given the penalty's rows.
            alone, _ = ridged(self.extra.own, 1.0)
            squares -= jnp.vdot(self.extra.labels, alone.solve(self.extra.labels))
            log_determinant -= alone.log_determinant()
        return gaussian_score(problem.equations, squares + log_determinant)


class Iterative(AbstractSolver):
    """The answer of `Exact`, from products with the Gram matrix, which is never stored.

    Each product takes quadratic time, and memory is linear in the number of windows. Ridge
    systems are solved by conjugate gradients. If those do not converge, the call fails with that
    status, and derivatives are NaN. `gcv` and `neg_log_evidence` estimate the part of their
    traces that the preconditioner misses, from fixed random probes.

    Args:
        rank: Of the Nyström preconditioner. A higher one takes more memory and fewer steps.
        tolerance: Of the relative residual: by default 1e-11 in float64, and 1e-5 in float32.
        max_steps: Of each conjugate-gradient solve.
    """

    rank: int = eqx.field(static=True, default=256)
    tolerance: float | None = eqx.field(static=True, default=None)
    max_steps: int = eqx.field(static=True, default=1000)
    failure: ClassVar[Status] = Status.NOT_CONVERGED

    def __check_init__(self):
        require_count(self.rank, "rank")
        require_count(self.max_steps, "max_steps")
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"`tolerance` must lie between 0 and 1, got {self.tolerance}.")

    def assemble(self, problem: LinearProblem, kernel: AbstractKernel) -> IterativeSystem:
        extra = PenaltyRows.of(problem, kernel)
        return IterativeSystem(problem, kernel, extra, *grouping(problem, kernel), self)
