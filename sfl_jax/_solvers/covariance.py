"""The banded covariance of the labels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.band import Band, pad_axis
from .._numerics.linalg import add_diagonal, rounding_ridge
from .._numerics.trees import replace
from .._numerics.tridiagonal import Blocks, previous_blocks
from .whitener import Whitener

# In units of rounding, relative to each row's variance.
_JITTER = 16
# Smaller blocks cost more to call than to compute, and larger ones are mostly zeros.
_BLOCK_SIZE = 32


class Covariance(eqx.Module):
    """`root rootᵀ + diag(variance)`.

    Each entry of `root` has shape `(groups, coupled, sources)`. The outputs are either `groups`
    that are independent (one group serves all), or all `coupled` in one group. The entries of a row
    that are not zero lie at consecutive offsets.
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

    def jitter(self) -> Float[Array, "rows groups coupled"]:
        """What `blocks` adds to the variance, so that rounding cannot make it indefinite."""
        values = lax.stop_gradient(self.root.values)
        return _JITTER * jnp.finfo(values.dtype).eps * jnp.sum(values**2, axis=(1, 4))

    def blocks(self, height: int | None = None) -> tuple[Blocks, Blocks]:
        """The blocks on the diagonal, and those just left of them.

        By default they have the least work for their number, and the last may be padded.
        """
        rows, width, groups, coupled, sources = self.root.values.shape
        reach = self.root.reach
        # A power of two needs no padding.
        wanted = max(_BLOCK_SIZE >> (coupled - 1).bit_length(), reach, 1)
        height = height or min(wanted, self.root.block)
        count, extra = -(-rows // height), -rows % height

        def placed(values: Array, start: Array) -> Array:
            row = jnp.zeros((coupled, (height + reach + width) * sources), values.dtype)
            # Clipping the index would fail in a float64 island of a float32 program.
            axes = lax.ScatterDimensionNumbers((0, 1), (), (1,))
            return lax.scatter_add(
                row, start[None] * sources, values, axes, mode="promise_in_bounds"
            )

        # Copying each row's entries as one slice is ten times faster than selecting each.
        values = pad_axis(self.root.values, extra).reshape(
            count, height, width, groups, coupled, -1
        )
        values = values.transpose(0, 3, 1, 4, 2, 5).reshape(-1, coupled, width * sources)
        starts = pad_axis(self.root.offsets[:, 0], extra).reshape(count, 1, height)
        starts += jnp.arange(height, dtype=starts.dtype)[None, None]
        root = jax.vmap(placed)(values, jnp.tile(starts, (1, groups, 1)).ravel())
        root = root.reshape(count, groups, height * coupled, -1)
        added = jnp.pad(
            self.variance + self.jitter(), ((0, extra), (0, 0), (0, 0)), constant_values=1
        )
        added = added.reshape(count, height, groups, coupled).swapaxes(1, 2)
        shared = root[..., height * sources : (height + reach) * sources]
        left = root[..., : reach * sources] @ previous_blocks(shared).mT
        return add_diagonal(root @ root.mT, added.reshape(count, groups, -1)), left

    def whitener(self) -> Whitener:
        return Whitener.of(*self.blocks())

    def added_to(
        self, matrix: Float[Array, "groups size size"], scale: Array | float = 1.0
    ) -> Array:
        """`matrix + scale * C`, with the least ridge that rounding in `matrix` calls for."""
        own, left = self.blocks(self.root.block)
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
