"""Many filters from one eigendecomposition, and the choice among them."""

from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._models import Field
from .._numerics.status import raise_on_failure
from .._numerics.streaming import fold
from .._numerics.trees import as_dtype, constant, replace
from .._solvers import AbstractSolver, Expansion, Noise, Penalty, Solution
from .._windows import Windows
from .linear import Known, Regression, compiled_unless_streamed

# The white part of the labels' noise, as a share of a sample's noise over the usual step.
_WHITE_SHARES = 4.0 ** np.arange(-3, 3)


class FilterPath(eqx.Module):
    """The fields of several filters. `path[k]` is the k-th.

    Attributes:
        gcv: The score of each, as `sfl.gcv` gives it.
        aic: Akaike's criterion of each, up to a constant, for the mix of measurement noise and
            white noise that suits its residuals best. It has no gradient.
        spectrum: The eigenvalues that the filters act on, largest first; one row per output
            if the outputs have different Gram matrices.
    """

    first: Field
    coefficients: Float[Array, "filters groups size shared"]
    added: tuple[Array, ...]  # The coefficients of each expansion's added parts.
    status: Array
    gcv: Float[Array, " filters"]
    aic: Float[Array, " filters"]
    spectrum: Float[Array, "matrices values"]

    def __len__(self) -> int:
        return len(self.gcv)

    def __iter__(self) -> Iterator[Field]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> Field:
        own = jax.tree.map(lambda stack: stack[index], (self.coefficients, self.added))
        expansion = _with_coefficients(self.first.expansion, *own)
        return replace(self.first, expansion=expansion, status=self.status[index])

    def best(self) -> Field:
        """The field with the lowest `aic`."""
        return self[jnp.argmin(self.aic)]


def solve_path(
    windows: Windows,
    kernel: AbstractKernel,
    filters: AbstractFilter | Sequence[AbstractFilter],
    *,
    known: Known = None,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
) -> FilterPath:
    """`solve` and `gcv` for many filters, from one eigendecomposition.

    `filters` is one filter with an array of `lam`, or a list of any filters. The fields carry no
    posterior: for that, call `solve` with the filter you choose.
    """
    filters = [filters] if isinstance(filters, AbstractFilter) else list(filters)
    if not filters:
        raise ValueError("`filters` is empty.")
    path = _solve_path(Regression.checked(windows, kernel, known, noise, solver, penalty), filters)
    raise_on_failure(path.status)
    return path


@compiled_unless_streamed
def _solve_path(regression: Regression, filters: list[AbstractFilter]) -> FilterPath:
    regression = regression.prepared()
    system = regression.system()
    eigensystem = system.eigensystem()

    def run(filter: AbstractFilter) -> Solution:
        return system.solve(regression.resolved(filter), eigensystem, with_gcv=True)

    def scored(filter: AbstractFilter) -> tuple[Any, ...]:
        solution = run(filter)
        assert solution.gcv is not None
        coefficients = solution.expansion.coefficients
        added = tuple(part.coefficients for part in solution.expansion.added)
        score, _ = regression.score(solution.gcv)
        return coefficients, added, regression.status(coefficients), score, solution.freedom

    stacks = [jax.tree.map(jnp.atleast_1d, filter) for filter in filters]
    parts = [jax.vmap(scored, axis_size=_length(stack))(stack) for stack in stacks]
    first = run(jax.tree.map(lambda leaf: leaf[0], stacks[0]))._replace(posterior=None)
    *weights, status, gcv, freedom = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    aic = lax.stop_gradient(_aic(regression, constant(first.expansion), constant(weights), freedom))
    aic = jnp.where(jnp.isnan(aic), jnp.inf, aic)
    field = regression.field(first, None)
    return FilterPath(field, weights[0], weights[1], status, gcv, aic, eigensystem.values[:, ::-1])


def _length(stack: AbstractFilter) -> int:
    return max((len(leaf) for leaf in jax.tree.leaves(stack)), default=1)


def _with_coefficients(expansion: Expansion, own: Array, added: tuple[Array, ...]) -> Expansion:
    pairs = zip(expansion.added, added, strict=True)
    parts = tuple(replace(part, coefficients=coefficients) for part, coefficients in pairs)
    return replace(expansion, coefficients=own, added=parts)


def _aic(regression: Regression, like: Expansion, weights: Any, freedom: Array) -> Array:
    """Neighbouring labels share samples, so their noise cancels in any smooth fit.

    `gcv` trusts the stated covariance, which is white if none was stated, and then smooths far too
    much. Here each state's residuals choose their own covariance, `A Aᵀ + white`.
    """
    windows, count = regression.windows, regression.count
    step = windows.steps.sum(where=windows.valid) / count
    whites = (_WHITE_SHARES.astype(count.dtype) / step) ** 2
    segments = regression._replace(noise=as_dtype(Noise(1.0), count.dtype)).segments()
    shared = segments.build, like, weights, whites
    (squares, log_determinants), _ = fold(_whitened_squares, shared, segments.pieces)
    tiny = jnp.finfo(squares.dtype).tiny
    deviance = count * jnp.log(squares + tiny) + log_determinants[:, None, None]
    equations = count * squares.shape[2]
    # The small-sample form, which rules out fields that interpolate the labels.
    left = jnp.maximum(1 - freedom / equations, tiny)
    return deviance.min(axis=0).sum(axis=1) + 2 * freedom / left


def _whitened_squares(shared: Any, piece: Any) -> tuple[tuple[Array, Array], None]:
    """For each amount of white noise, filter and state; and each covariance's log determinant."""
    build, like, weights, whites = shared
    problem = build(piece)
    rates = jax.vmap(lambda *own: _with_coefficients(like, *own)(problem.nodes), out_axes=1)
    residuals = problem.labels[:, None] - problem.forcing @ rates(*weights)

    def under(white: Array) -> tuple[Array, Array]:
        variance = jnp.where(problem.valid[:, None, None], white, 1)
        whiten = replace(problem.covariance, variance=variance).whitener()
        squares = jnp.sum(whiten(residuals.reshape(1, len(residuals), -1)) ** 2, axis=1)
        return squares.reshape(residuals.shape[1:]), whiten.log_determinant(1)

    return lax.map(under, whites), None
