"""Whitening by a block-tridiagonal covariance, with closed-form derivatives."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._numerics.band import pad_axis
from .._numerics.linalg import Stack, diagonal, inverse_cholesky, self_product
from .._numerics.trees import precise

Blocks = Float[Array, "blocks #groups size size"]
Columns = Float[Array, "#groups rows columns"]


class Whitener(eqx.Module):
    """`L⁻¹` for a covariance `C = L Lᵀ`. Block `b` of `L⁻¹ x` is `own x_b - carried (L⁻¹ x)_b-1`.

    Attributes:
        diagonal: The blocks on the diagonal of `C`.
        left: Those just left of them.
    """

    diagonal: Blocks
    left: Blocks
    own: Blocks
    carried: Blocks

    @classmethod
    def of(cls, diagonal: Blocks, left: Blocks) -> "Whitener":
        def factor(previous: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
            link = blocks[1] @ previous.mT
            inverse = inverse_cholesky(blocks[0] - link @ link.mT)
            return inverse, (inverse, link)

        own, links = lax.scan(factor, jnp.zeros_like(diagonal[0]), (diagonal, left))[1]
        return cls(diagonal, left, own, own @ links)

    def __call__(self, columns: Columns) -> Columns:
        def advance(previous: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            current = block[0] @ block[2] - block[1] @ previous
            return current, current

        return self._sweep(advance, self.carried, columns, reverse=False)

    def transposed(self, columns: Columns) -> Columns:
        def retreat(later: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            current = block[2] - block[1] @ later
            return current, block[0].mT @ current

        return self._sweep(retreat, _next(self.carried).mT, columns, reverse=True)

    def _sweep(self, step: Any, links: Blocks, columns: Columns, reverse: bool) -> Columns:
        groups = max(len(columns), self.own.shape[1])
        stacked = self._stacked(columns)
        start = jnp.zeros((groups, *stacked.shape[2:]), stacked.dtype)
        return _joined(lax.scan(step, start, (self.own, links, stacked), reverse=reverse)[1])

    def _stacked(self, columns: Columns) -> Float[Array, "blocks groups size columns"]:
        return columns.reshape(len(columns), len(self.own), -1, columns.shape[2]).swapaxes(0, 1)

    def group(self, index: Array) -> "Whitener":
        return jax.tree.map(lambda blocks: blocks[:, index % blocks.shape[1], None], self)

    def solve(self, columns: Columns) -> Columns:
        """`C⁻¹ columns`."""
        return self.transposed(self(columns))

    def products(self, columns: Columns) -> Stack:
        """`columnsᵀ C⁻¹ columns`."""
        return _products(self, columns)

    def log_determinant(self, groups: int) -> Float[Array, ""]:
        """Of the covariance, when it is repeated as needed to cover `groups` groups."""
        return _log_determinant(self) * (groups // self.own.shape[1])

    def inverse_blocks(self) -> tuple[Blocks, Blocks]:
        """The `diagonal` and `left` blocks of `C⁻¹`, by Takahashi's recurrence."""
        identity = jnp.eye(self.own.shape[-1], dtype=self.own.dtype)[None]

        def retreat(later: Array, link: Array) -> tuple[Array, Array]:
            current = identity + link.mT @ later @ link
            return current, current

        inner = lax.scan(retreat, jnp.zeros_like(self.own[0]), _next(self.carried), reverse=True)[1]
        half = self.own.mT @ inner
        return half @ self.own, -half @ (self.carried @ _previous(self.own))


class Unweighted(eqx.Module):
    """The whitener of unit covariance."""

    def __call__(self, columns: Columns) -> Columns:
        return columns

    transposed = solve = __call__

    def group(self, index: Array) -> "Unweighted":
        return self

    def products(self, columns: Columns) -> Stack:
        return self_product(columns)

    def log_determinant(self, groups: int) -> float:
        return 0.0


AnyWhitener = Whitener | Unweighted


def _next(blocks: Array) -> Array:
    return pad_axis(blocks[1:], 1)


def _previous(blocks: Array) -> Array:
    return pad_axis(blocks[:-1], 0, 1)


def _joined(stacked: Float[Array, "blocks groups size columns"]) -> Columns:
    return stacked.swapaxes(0, 1).reshape(stacked.shape[1], -1, stacked.shape[3])


@jax.custom_jvp
def _products(whiten: Whitener, columns: Columns) -> Stack:
    return self_product(whiten(columns))


def _products_jvp(primals: tuple[Whitener, Columns], tangents: Any) -> tuple[Stack, Stack]:
    """With `H = C⁻¹ X`, the change is `Hᵀ dX + dXᵀ H - Hᵀ dC H`: one product and its transpose."""
    (whiten, columns), (d_noise, d_columns) = primals, tangents
    whitened = whiten(columns)
    solved = whiten.transposed(whitened)
    change = jnp.zeros_like(solved) if isinstance(d_columns, SymbolicZero) else d_columns
    stacked = whiten._stacked(solved)
    if not isinstance(d_noise.diagonal, SymbolicZero):
        change -= _joined((d_noise.diagonal / 2) @ stacked)
    if not isinstance(d_noise.left, SymbolicZero):
        change -= _joined(d_noise.left @ _previous(stacked))
    half = solved.mT @ change
    return self_product(whitened), half + half.mT


_products.defjvp(precise(_products_jvp), symbolic_zeros=True)


@jax.custom_jvp
def _log_determinant(whiten: Whitener) -> Float[Array, ""]:
    return -2 * jnp.log(diagonal(whiten.own)).sum()


@_log_determinant.defjvp
@precise
def _log_determinant_jvp(primals: tuple[Whitener], tangents: tuple[Whitener]) -> Any:
    (on, left), change = primals[0].inverse_blocks(), tangents[0]
    return _log_determinant(*primals), jnp.sum(on * change.diagonal + 2 * left * change.left)
