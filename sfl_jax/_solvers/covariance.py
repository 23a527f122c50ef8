"""The banded covariance of the labels, and whitening by it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.band import Band, pad_axis
from .._numerics.linalg import add_diagonal, diagonal, inverse_cholesky, rounding_ridge
from .._numerics.trees import replace

Blocks = Float[Array, "blocks groups size size"]
Columns = Float[Array, "groups rows columns"]

# In units of rounding, relative to each row's variance.
_JITTER = 16


class Whitener(eqx.Module):
    """`L⁻¹` for a block-tridiagonal covariance `L Lᵀ`, or the identity if there are no blocks."""

    own: Blocks | None
    carried: Blocks | None

    def __call__(self, columns: Columns) -> Columns:
        if self.own is None or self.carried is None:
            return columns
        blocks, _, size, _ = self.own.shape
        stacked = jnp.moveaxis(columns.reshape(len(columns), blocks, size, -1), 1, 0)
        local = self.own @ stacked

        def advance(previous: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
            current = block[0] - block[1] @ previous
            return current, current

        _, whitened = lax.scan(advance, jnp.zeros_like(local[0]), (local, self.carried))
        return jnp.moveaxis(whitened, 0, 1).reshape(local.shape[1], blocks * size, -1)

    def transposed(self, columns: Columns) -> Columns:
        return jax.vjp(self, columns)[1](columns)[0]

    def log_determinant(self, groups: int) -> Float[Array, ""] | float:
        """Of the covariance, when it is repeated as needed to cover `groups` groups."""
        if self.own is None:
            return 0.0
        return -2 * jnp.log(diagonal(self.own)).sum() * (groups // self.own.shape[1])


class Covariance(eqx.Module):
    """`root rootᵀ + diag(variance)`.

    Each entry of `root` has shape `(groups, coupled, sources)`. The outputs are either `groups`
    that are independent (one group serves all), or all `coupled` in one group.
    """

    root: Band
    variance: Float[Array, "rows groups coupled"]

    def coupled(self, outputs: int) -> "Covariance":
        rows, width, _, coupled, _ = self.root.values.shape
        if coupled == outputs:
            return self
        spread = self.root.values * jnp.eye(outputs, dtype=self.variance.dtype)[:, :, None]
        return Covariance(
            replace(self.root, values=spread.reshape(rows, width, 1, outputs, -1)),
            jnp.broadcast_to(self.variance.mT, (rows, 1, outputs)),
        )

    def blocks(self) -> tuple[Blocks, Blocks]:
        """The blocks on the diagonal, and those just left of them."""
        count, height, _, groups, coupled, sources = (dense := self.root.blocks()).shape
        root = dense.transpose(0, 3, 1, 4, 2, 5).reshape(count, groups, height * coupled, -1)
        variance = self.variance.reshape(count, height, groups, coupled).swapaxes(1, 2)
        added = variance.reshape(count, groups, -1)
        jitter = _JITTER * jnp.finfo(root.dtype).eps * lax.stop_gradient(jnp.sum(root**2, axis=-1))
        shared = self.root.reach * sources
        left = root[1:, :, :, :shared] @ root[:-1, :, :, height * sources :].mT
        return add_diagonal(root @ root.mT, added + jitter), pad_axis(left, 0, 1)

    def whitener(self) -> Whitener:
        def factor(previous: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
            link = blocks[1] @ previous.mT
            inverse = inverse_cholesky(blocks[0] - link @ link.mT)
            return inverse, (inverse, inverse @ link)

        own, left = self.blocks()
        return Whitener(*lax.scan(factor, jnp.zeros_like(own[0]), (own, left))[1])

    def added_to(
        self, matrix: Float[Array, "groups size size"], scale: Array | float = 1.0
    ) -> Array:
        """`matrix + scale * C`, with the least ridge that rounding in `matrix` calls for."""
        own, left = self.blocks()
        count, groups, size, _ = own.shape
        least = rounding_ridge(matrix).reshape(-1, count, size).swapaxes(0, 1)
        own = add_diagonal(scale * own, least)
        left = jnp.broadcast_to(scale * left, own.shape)
        groups = max(groups, len(matrix))
        tiled = jnp.broadcast_to(matrix, (groups, *matrix.shape[1:]))
        k = np.arange(count)
        rows, columns = np.concatenate([k, k[1:], k[:-1]]), np.concatenate([k, k[:-1], k[1:]])
        tiled = tiled.reshape(groups, count, size, count, size).at[:, rows, :, columns, :]
        summed = tiled.add(jnp.concatenate([own, left[1:], left[1:].mT]), unique_indices=True)
        return summed.reshape(groups, *matrix.shape[1:])
