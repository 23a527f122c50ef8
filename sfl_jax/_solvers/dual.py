"""What the solvers share that give every row a weight of its own."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import AbstractKernel, Normals, Points, as_matrix
from .._numerics.trees import replace
from .base import AbstractPosterior, AbstractSystem, Expansion
from .basis import Basis
from .centres import farthest_points
from .linear_problem import LinearProblem
from .penalty import Penalty, PenaltyExpansion
from .unresolved import column_squares, prior_variance, with_unresolved_draw
from .whitener import AnyWhitener, Columns

# A draw from the prior is exact at this many nodes, and has the right covariance elsewhere.
_PRIOR_CENTRES = 256


class PenaltyRows(NamedTuple):
    """A penalty, and the prior covariance of its rows with the labels and with themselves."""

    penalty: Penalty
    with_labels: Float[Array, "1 size rows"]
    own: Float[Array, "1 rows rows"]

    @classmethod
    def of(cls, problem: LinearProblem, kernel: AbstractKernel) -> "PenaltyRows | None":
        if (penalty := problem.placed_penalty()) is None:
            return None
        forced = problem.forcing @ jnp.moveaxis(penalty.sections(kernel, problem.nodes), 0, 2)
        rows = forced.shape[-1]
        own = penalty.design(lambda weights: PenaltyExpansion(kernel, weights, penalty), rows)
        return cls(penalty, forced.reshape(1, -1, rows), own[None])

    @property
    def labels(self) -> Float[Array, "1 rows 1"]:
        return self.penalty.labels()[None, :, None]


class AbstractDualSystem(AbstractSystem):
    """Whitened arrays have the rows of the data, and then those of any penalty."""

    problem: LinearProblem
    kernel: AbstractKernel
    extra: PenaltyRows | None
    groups: int = eqx.field(static=True)
    coupled: bool = eqx.field(static=True)

    @abc.abstractmethod
    def ridge_inverse(self, whiten: AnyWhitener, lam: Array) -> Callable[[Columns], Columns]:
        """`(G / count + lam)⁻¹`, for the whitened Gram matrix `G`."""

    @property
    def size(self) -> int:
        """The rows of the data in each group."""
        return self.problem.labels.size if self.coupled else len(self.problem.labels)

    @property
    def labels(self) -> Columns:
        return self.problem.stacked_labels(self.groups, self.coupled)

    def whitened_labels(self, whiten: AnyWhitener, of: Expansion | None = None) -> Columns:
        """Those of the data or, if a field is given, those that it would give without noise."""
        problem = self.problem
        if of is not None:
            problem = replace(problem, labels=problem.forcing @ of(problem.nodes))
        labels = whiten(problem.stacked_labels(self.groups, self.coupled))
        if self.extra is None:
            return labels
        more = self.extra.labels
        if of is not None:
            more = more + self.extra.penalty.residuals(of).reshape(more.shape)
        return jnp.concatenate([labels, more], axis=1)

    def sections(self, whiten: AnyWhitener, points: Points) -> Columns:
        """The prior covariance of the whitened rows with the field at `points`."""
        problem = self.problem
        gram = self.kernel.gram(problem.nodes, points)
        if self.coupled:
            forced = problem.forcing @ as_matrix(gram, problem.labels.shape[1])
            columns = whiten(forced.reshape(1, self.size, -1))
        else:
            by_node = gram.swapaxes(0, 1) if gram.ndim == 3 else gram[:, None]
            columns = whiten((problem.forcing @ by_node).swapaxes(0, 1))
        if self.extra is None:
            return columns
        more = self.extra.penalty.sections(self.kernel, points)
        return jnp.concatenate([columns, more.reshape(1, len(more), -1)], axis=1)

    def at_nodes(self, row_weights: Columns) -> Float[Array, "nodes outputs columns"]:
        """`Bᵀ` times them. The outputs are the groups, or the states if they are coupled."""
        rows, columns = len(self.problem.labels), row_weights.shape[2]
        by_row = row_weights.swapaxes(0, 1).reshape(rows, -1, columns)
        return self.problem.forcing.transposed_times(by_row)

    def expansion(self, row_weights: Columns, filtered: Array) -> Expansion:
        """From the data's unwhitened weights, and whitened ones whose last rows are a penalty's."""
        problem = self.problem
        coefficients = self.at_nodes(row_weights) / problem.count
        if self.kernel.kind(problem.nodes) == "matrix":
            coefficients = coefficients.reshape(1, -1, 1)
        else:
            coefficients = coefficients.swapaxes(0, 1)
        added = ()
        if self.extra is not None:
            weights = filtered[0, self.size :, 0] / problem.count
            added = (PenaltyExpansion(self.kernel, weights, self.extra.penalty),)
        return Expansion(self.kernel, problem.nodes, coefficients, False, added)

    def unwhitened(self, whiten: AnyWhitener, filtered: Columns) -> Expansion:
        return self.expansion(whiten.transposed(filtered[:, : self.size]), filtered)


def grouping(problem: LinearProblem, kernel: AbstractKernel) -> tuple[int, bool]:
    """How many Gram matrices the kernel has, and whether the outputs are coupled in one."""
    kind = kernel.kind(problem.nodes)
    coupled = problem.is_coupled or kind == "matrix"
    return problem.labels.shape[1] if kind == "diagonal" and not coupled else 1, coupled


class AbstractDualPosterior(AbstractPosterior):
    """The problem, from which variances are computed on demand: its factor would be large.

    The labels' covariance counts `noise_scale` times.
    """

    problem: LinearProblem
    noise_scale: Float[Array, ""]

    @abc.abstractmethod
    def system(self, kernel: AbstractKernel) -> AbstractDualSystem: ...

    def _prepared(self, kernel: AbstractKernel) -> tuple[AbstractDualSystem, AnyWhitener, Callable]:
        system = self.system(kernel)
        whiten = system.problem.whitener(system.coupled)
        return system, whiten, system.ridge_inverse(whiten, self.noise_scale / self.problem.count)

    def variance(self, mean: Expansion, points: Points) -> Float[Array, "points n"]:
        system, whiten, inverse = self._prepared(mean.kernel)
        columns = system.sections(whiten, points)
        explained = column_squares(columns, points, inverse(columns)) / self.problem.count
        return jnp.maximum(prior_variance(mean.kernel, points) - explained, 0)

    def sample(self, mean: Expansion, normals: Normals) -> Expansion:
        """Matheron's rule: the mean, plus what the solver would miss of a draw from the prior."""
        system, whiten, inverse = self._prepared(mean.kernel)
        centres = farthest_points(self.problem.nodes, self.problem.used, _PRIOR_CENTRES)
        basis = Basis.of(mean.kernel, centres, coupled=True)
        resolved = basis.expansion(normals(basis.weight_count()))
        prior = with_unresolved_draw(resolved, basis.transform, normals)
        labels = system.whitened_labels(whiten, of=prior)
        noise = jnp.sqrt(self.noise_scale) * normals(*labels.shape)
        update = system.unwhitened(whiten, inverse(noise - labels))

        def added_to(own: Any, change: Any) -> Any:
            return replace(own, coefficients=own.coefficients + change.coefficients)

        added = map(added_to, mean.added, update.added)
        return replace(added_to(mean, update), added=(*added, prior))
