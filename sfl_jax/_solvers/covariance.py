"""The banded covariance of the labels."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.band import Band, pad_axis
from .._numerics.linalg import add_diagonal, rounding_ridge
from .._numerics.trees import replace
from .whitener import Blocks, Whitener

# In units of rounding, relative to each row's variance.
_JITTER = 16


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
        spread = (
            self.root.values * jnp.eye(outputs, dtype=self.variance.dtype)[None, None, :, :, None]
        )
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
        return Whitener.of(*self.blocks())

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
