"""A filter applied to a symmetric matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter
from .._numerics.linalg import (
    PositiveDefinite,
    Stack,
    add_diagonal,
    diagonal,
    eigh,
    rounding_ridge,
)
from .._numerics.trees import precise

Columns = Float[Array, "groups size shared"]


class Eigensystem(NamedTuple):
    values: Float[Array, "groups size"]
    vectors: Stack

    @classmethod
    def of(cls, matrix: Stack) -> "Eigensystem":
        values, vectors = eigh(lax.stop_gradient(matrix))
        return cls(jnp.maximum(values, 0), vectors)


def ridged(matrix: Stack, lam: Any) -> tuple[PositiveDefinite, Float[Array, "groups size"]]:
    """`matrix + lam I` and the ridge, which is raised where rounding would swamp it."""
    ridge = jnp.maximum(lam, rounding_ridge(matrix))
    return PositiveDefinite.factorise(add_diagonal(matrix, ridge)), ridge


def repeated_ridge(
    inverse: Callable[[Columns], Columns], ridge: Array, rhs: Columns, count: int
) -> Columns:
    """Ridge regression on its own residual. `inverse` is that of the matrix plus the ridge."""
    if count == 1:
        return inverse(rhs)
    return lax.fori_loop(0, count, lambda _, c: inverse(rhs + ridge * c), jnp.zeros_like(rhs))


def apply_filter(
    filter: AbstractFilter,
    matrix: Stack,
    rhs: Columns,
    eigensystem: Eigensystem | None = None,
    with_freedom: bool = False,
) -> tuple[Columns, Float[Array, ""] | None]:
    """`g(matrix) rhs` and, if asked, the degrees of freedom `trace(matrix g(matrix))`.

    Rational filters use a Cholesky factor, unless an eigensystem is at hand.
    """
    if eigensystem is not None or not filter.ridge_solves:
        return _by_eigensystem(filter, matrix, rhs, eigensystem or Eigensystem.of(matrix))
    system, ridge = ridged(matrix, filter.strength())
    solution = repeated_ridge(system.solve, ridge[..., None], rhs, filter.ridge_solves)
    if not with_freedom:
        return solution, None
    left_over = jnp.linalg.matrix_power(system.inverse() * ridge[:, None], filter.ridge_solves)
    return solution, jnp.sum(1 - diagonal(left_over))


@jax.custom_jvp
@precise
def _by_eigensystem(
    filter: AbstractFilter, matrix: Stack, rhs: Columns, eigensystem: Eigensystem
) -> tuple[Columns, Array]:
    values, vectors = eigensystem
    gains = filter(values, values.max())
    return vectors @ (gains[..., None] * (vectors.mT @ rhs)), jnp.sum(values * gains)


def _by_eigensystem_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """The Daleckii-Krein formula: differentiating `eigh` itself is wrong at repeated values."""
    filter, matrix, rhs, (values, vectors) = primals
    is_zero = lambda t: isinstance(t, jax.custom_derivatives.SymbolicZero)  # noqa: E731
    d_filter, d_rhs = jax.tree.map(
        lambda t: jnp.zeros(t.shape, t.dtype) if is_zero(t) else t, (tangents[0], tangents[2])
    )
    values = first_order_only(values, matrix)
    bound = values.max()
    coordinates = vectors.mT @ rhs
    mixed, d_values, d_bound = 0.0, jnp.zeros_like(values), jnp.zeros_like(bound)
    if not is_zero(tangents[1]):
        rotated = vectors.mT @ tangents[1] @ vectors
        mixed = (_divided_differences(filter, values, bound) * rotated) @ coordinates
        d_values = diagonal(rotated)
        top = (values >= bound * (1 - 100 * jnp.finfo(bound.dtype).eps)).astype(bound.dtype)
        d_bound = jnp.sum(top * d_values) / top.sum()
    gains, d_gains = jax.jvp(lambda f, b: f(values, b), (filter, bound), (d_filter, d_bound))
    _, d_freedom = jax.jvp(lambda s: jnp.sum(s * filter(s, bound)), (values,), (d_values,))
    d_coordinates = gains[..., None] * (vectors.mT @ d_rhs) + d_gains[..., None] * coordinates
    return (
        (vectors @ (gains[..., None] * coordinates), jnp.sum(values * gains)),
        (vectors @ (d_coordinates + mixed), d_freedom + jnp.sum(values * d_gains)),
    )


_by_eigensystem.defjvp(precise(_by_eigensystem_jvp), symbolic_zeros=True)


def _divided_differences(filter: AbstractFilter, values: Array, bound: Array) -> Stack:
    gains, slopes = jax.jvp(lambda s: filter(s, bound), (values,), (jnp.ones_like(values),))
    gaps = values[:, :, None] - values[:, None, :]
    scale = values[:, :, None] + values[:, None, :] + filter.strength(bound)
    tied = jnp.abs(gaps) <= jnp.finfo(values.dtype).eps ** (1 / 3) * scale / 4
    secants = (gains[:, :, None] - gains[:, None, :]) / jnp.where(tied, 1, gaps)
    return jnp.where(tied, (slopes[:, :, None] + slopes[:, None, :]) / 2, secants)


@jax.custom_jvp
def first_order_only(values: Array, matrix: Array) -> Array:
    return values


@first_order_only.defjvp
def _refuse_second_order(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "Second derivatives through an eigendecomposition are wrong at repeated eigenvalues, so "
        "this filter has first derivatives only. `Tikhonov` and `IteratedTikhonov` have all orders."
    )
