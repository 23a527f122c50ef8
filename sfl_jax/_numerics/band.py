"""Banded matrices, applied as small dense products on blocks of rows."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int


def block_rows(reach: int) -> int:
    """Rows per block: a power of two, and enough that a block overlaps only its neighbours."""
    return max(16, 1 << (reach - 1).bit_length())


def pad_axis(array: Array, after: int, before: int = 0, axis: int = 0, mode: str = "constant"):
    widths = [(0, 0)] * array.ndim
    widths[axis] = (before, after)
    return jnp.pad(array, widths, mode=mode)


class Band(eqx.Module):
    """A matrix whose row `i` has `values[i, j]` in column `stride * i + offsets[i, j]`.

    Offsets lie in `[0, stride * (reach + 1))`. The row count is a multiple of `block`, and the
    columns run one block further. An entry may itself be an array: those axes come last.
    """

    values: Float[Array, "rows width ..."]
    offsets: Int[Array, "rows width"]
    stride: int = eqx.field(static=True)
    reach: int = eqx.field(static=True)

    @property
    def block(self) -> int:
        return block_rows(self.reach)

    @property
    def rows(self) -> int:
        return len(self.offsets)

    @property
    def columns(self) -> int:
        return self.stride * (self.rows + self.block)

    @property
    def _shifts(self) -> np.ndarray:
        return np.arange(self.stride * (self.reach + 1), dtype=self.offsets.dtype)

    def diagonals(self) -> Float[Array, "rows shifts ..."]:
        """Each row's entry at every offset."""
        hits = self.offsets[..., None] == self._shifts[None, None]
        hits = hits.reshape(hits.shape + (1,) * (self.values.ndim - 2))
        parts = (jnp.where(hits[:, j], self.values[:, j, None], 0) for j in range(hits.shape[1]))
        return functools.reduce(jnp.add, parts)

    def blocks(self) -> Float[Array, "blocks height span ..."]:
        """The dense part of each block of rows, from the first column that the block can reach."""
        height, entry = self.block, self.values.shape[2:]
        span = self.stride * (height + self.reach)
        # Read back in rows that are one stride shorter, each row starts one stride further right.
        padded = pad_axis(self.diagonals(), self.stride * height, axis=1)
        flat = padded.reshape(self.rows // height, -1, *entry)[:, : height * span]
        return flat.reshape(-1, height, span, *entry)

    def __matmul__(self, x: Float[Array, "columns ..."]) -> Float[Array, "rows ..."]:
        if self.reach == 0 and self.stride == 1:
            return jnp.einsum("i,i...->i...", self.values.sum(axis=1), x[: self.rows])
        stacked = x.reshape(self.rows // self.block + 1, self.stride * self.block, -1)
        spans = jnp.concatenate([stacked[:-1], stacked[1:, : self.stride * self.reach]], axis=1)
        return (self.blocks() @ spans).reshape(self.rows, *x.shape[1:])

    def along(self, x: Array, axis: int) -> Array:
        """The product with one axis of `x`, as a sum of shifted slices.

        It needs no transposition, so it beats `@` on both sides of a square matrix.
        """
        # XLA keeps the result of a reduction, where it would repeat `diagonals` for each entry.
        hits = self.offsets[None] == self._shifts[:, None, None]
        diagonals = jnp.sum(jnp.where(hits, self.values[None], 0), axis=2)
        return _shifted_sum(diagonals, x, axis % x.ndim, self.stride)

    def transposed_times(self, y: Float[Array, "rows ..."]) -> Float[Array, "columns ..."]:
        like = jax.ShapeDtypeStruct((self.columns, *y.shape[1:]), y.dtype)
        return jax.linear_transpose(self.__matmul__, like)(y)[0]


def _across(weights: Array, x: Array, axis: int) -> Array:
    return weights.reshape(*[1] * axis, -1, *[1] * (x.ndim - 1 - axis)) * x


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _shifted_sum(diagonals: Float[Array, "shifts rows"], x: Array, axis: int, stride: int) -> Array:
    end = stride * diagonals.shape[1]
    slices = (lax.slice_in_dim(x, k, k + end, stride, axis) for k in range(len(diagonals)))
    return functools.reduce(
        jnp.add, (_across(d, s, axis) for d, s in zip(diagonals, slices, strict=True))
    )


def _shifted_sum_jvp(axis: int, stride: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Written with padding, so that its transpose is again one pass over shifted slices."""
    (diagonals, x), (d_diagonals, d_x) = primals, tangents
    (shifts, rows), parts = diagonals.shape, []
    if not isinstance(d_diagonals, SymbolicZero):
        parts.append(_shifted_sum(d_diagonals, x, axis, stride))
    if not isinstance(d_x, SymbolicZero):
        spare, zero = x.shape[axis] - stride * (rows - 1) - 1, jnp.zeros((), x.dtype)
        by_column = (
            lax.pad(d, zero, [(k, spare - k, stride - 1)]) for k, d in enumerate(diagonals)
        )
        moved = (
            pad_axis(_across(d, d_x, axis), k, shifts - k, axis) for k, d in enumerate(by_column)
        )
        total = functools.reduce(jnp.add, moved)
        parts.append(lax.slice_in_dim(total, shifts, shifts + stride * rows, stride, axis))
    return _shifted_sum(diagonals, x, axis, stride), functools.reduce(jnp.add, parts)


_shifted_sum.defjvp(_shifted_sum_jvp, symbolic_zeros=True)
