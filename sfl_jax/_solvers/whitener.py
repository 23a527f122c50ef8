"""Whitening by a block-tridiagonal covariance, with closed-form derivatives."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._numerics import device
from .._numerics.band import pad_axis
from .._numerics.linalg import Stack, self_product
from .._numerics.trees import precise
from .._numerics.tridiagonal import Blocks, Cyclic, Sequential, Stacked, previous_blocks

Columns = Float[Array, "#groups rows columns"]


class Whitener(eqx.Module):
    """`L⁻¹` for a covariance `C = L Lᵀ`. Its last block may end in rows of the identity.

    Attributes:
        diagonal: The blocks on the diagonal of `C`.
        left: Those just left of them.
    """

    diagonal: Blocks
    left: Blocks
    factor: Sequential | Cyclic

    @classmethod
    def of(cls, diagonal: Blocks, left: Blocks) -> "Whitener":
        """A CPU pays for arithmetic, and an accelerator for each step that waits for another."""
        kind = Sequential if device.platform() == "cpu" else Cyclic
        return cls(diagonal, left, kind.of(diagonal, left))

    @property
    def groups(self) -> int:
        return self.diagonal.shape[1]

    def __call__(self, columns: Columns) -> Columns:
        return _joined(self.factor.times(self._stacked(columns)), columns)

    def transposed(self, columns: Columns) -> Columns:
        return _joined(self.factor.transposed_times(self._stacked(columns)), columns)

    def _stacked(self, columns: Columns) -> Stacked:
        (count, _, size, _), (groups, rows, width) = self.diagonal.shape, columns.shape
        columns = pad_axis(columns, count * size - rows, axis=1)
        stacked = columns.reshape(groups, count, size, width).swapaxes(0, 1)
        return jnp.broadcast_to(stacked, (count, max(groups, self.groups), size, width))

    def group(self, index: Array) -> "Whitener":
        return jax.tree.map(lambda blocks: blocks[:, index % self.groups, None], self)

    def solve(self, columns: Columns) -> Columns:
        """`C⁻¹ columns`."""
        return self.transposed(self(columns))

    def products(self, columns: Columns) -> Stack:
        """`columnsᵀ C⁻¹ columns`."""
        return _products(self, columns)

    def log_determinant(self, groups: int) -> Float[Array, ""]:
        """Of the covariance, when it is repeated as needed to cover `groups` groups."""
        return _log_determinant(self) * (groups // self.groups)

    def inverse_blocks(self) -> tuple[Blocks, Blocks]:
        """The `diagonal` and `left` blocks of `C⁻¹`."""
        return self.factor.inverse_blocks()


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


def _joined(stacked: Stacked, like: Columns) -> Columns:
    joined = stacked.swapaxes(0, 1).reshape(stacked.shape[1], -1, stacked.shape[3])
    return joined[:, : like.shape[1]]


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
        change -= _joined((d_noise.diagonal / 2) @ stacked, solved)
    if not isinstance(d_noise.left, SymbolicZero):
        change -= _joined(d_noise.left @ previous_blocks(stacked), solved)
    half = solved.mT @ change
    return self_product(whitened), half + half.mT


_products.defjvp(precise(_products_jvp), symbolic_zeros=True)


@jax.custom_jvp
def _log_determinant(whiten: Whitener) -> Float[Array, ""]:
    return whiten.factor.log_determinant()


@_log_determinant.defjvp
@precise
def _log_determinant_jvp(primals: tuple[Whitener], tangents: tuple[Whitener]) -> Any:
    (on, left), change = primals[0].inverse_blocks(), tangents[0]
    return _log_determinant(*primals), jnp.sum(on * change.diagonal + 2 * left * change.left)
