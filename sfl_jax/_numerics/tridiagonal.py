"""Two Cholesky factorisations `C = L Lᵀ` of a block-tridiagonal matrix, each stored as `L⁻¹`.

A matrix is given by the blocks on its diagonal and those just left of them, the first of which is
zero. Its rows are eliminated in a different order by each, but keep their places.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .band import pad_axis
from .linalg import diagonal, inverse_cholesky

Blocks = Float[Array, "blocks #groups size size"]
Stacked = Float[Array, "blocks #groups size columns"]


class Sequential(NamedTuple):
    """From first to last, which takes the least arithmetic.

    Block `b` of `L⁻¹ x` is `own x_b - carried (L⁻¹ x)_b-1`.
    """

    own: Blocks
    carried: Blocks

    @classmethod
    def of(cls, on: Blocks, left: Blocks) -> "Sequential":
        def factor(previous: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
            link = blocks[1] @ previous.mT
            inverse = inverse_cholesky(blocks[0] - link @ link.mT)
            return inverse, (inverse, link)

        own, links = lax.scan(factor, jnp.zeros_like(on[0]), (on, left))[1]
        return cls(own, own @ links)

    def times(self, x: Stacked) -> Stacked:
        def advance(previous: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            current = block[0] @ block[2] - block[1] @ previous
            return current, current

        return lax.scan(advance, jnp.zeros_like(x[0]), (*self, x))[1]

    def transposed_times(self, x: Stacked) -> Stacked:
        def retreat(later: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            current = block[2] - later
            return _transposed_times(block[1], current), _transposed_times(block[0], current)

        return lax.scan(retreat, jnp.zeros_like(x[0]), (*self, x), reverse=True)[1]

    def log_determinant(self) -> Float[Array, ""]:
        return -2 * jnp.log(diagonal(self.own)).sum()

    def inverse_blocks(self) -> tuple[Blocks, Blocks]:
        """Of `C⁻¹`, by Takahashi's recurrence."""
        identity = jnp.eye(self.own.shape[-1], dtype=self.own.dtype)[None]

        def retreat(later: Array, link: Array) -> tuple[Array, Array]:
            current = identity + later
            return link.mT @ current @ link, current

        inner = lax.scan(retreat, jnp.zeros_like(self.own[0]), self.carried, reverse=True)[1]
        half = self.own.mT @ inner
        return half @ self.own, -half @ (self.carried @ previous_blocks(self.own))


class Cyclic(NamedTuple):
    """Cyclic reduction: all the even blocks at once, which leaves the odd ones tridiagonal.

    It takes about twice the arithmetic, in as many dependent steps as the count has binary digits.

    Attributes:
        own: The inverse factors of the even blocks.
        links: `own` times each even block's ties to the block before it and to the one after it.
        rest: The factor of what is left, if anything is.
    """

    own: Blocks
    links: Float[Array, "blocks groups size two_sizes"]
    rest: "Cyclic | None"

    @classmethod
    def of(cls, on: Blocks, left: Blocks) -> "Cyclic":
        (on, odd), (before, after), size = _halves(on), _halves(left), on.shape[-1]
        own = inverse_cholesky(on.reshape(-1, size, size)).reshape(on.shape)
        links = own @ jnp.concatenate([before, _as_many(after, own).mT], axis=-1)
        if not len(odd):
            return cls(own, links, None)
        fill, count = links.mT @ links, len(odd)
        odd -= (fill[..., size:, size:] + _next_blocks(fill[..., :size, :size]))[:count]
        return cls(own, links, cls.of(odd, -fill[:count, :, size:, :size]))

    def times(self, x: Stacked) -> Stacked:
        even, odd = _halves(x)
        even = self.own @ even
        if self.rest is None:
            return even
        before, after = jnp.split(self.links.mT @ even, 2, axis=2)
        return _merged(even, self.rest.times(odd - (after + _next_blocks(before))[: len(odd)]))

    def transposed_times(self, x: Stacked) -> Stacked:
        return jax.linear_transpose(self.times, x)(x)[0]

    def log_determinant(self) -> Float[Array, ""]:
        own = -2 * jnp.log(diagonal(self.own)).sum()
        return own if self.rest is None else own + self.rest.log_determinant()

    def inverse_blocks(self) -> tuple[Blocks, Blocks]:
        """Of `C⁻¹`, from those of the rest."""
        even = self.own.mT @ self.own
        if self.rest is None:
            return even, jnp.zeros_like(even)
        odd, between = self.rest.inverse_blocks()
        after, between = _as_many(odd, even), _as_many(between, even)
        neighbours = jnp.block([[previous_blocks(after), between.mT], [between, after]])
        response = self.own.mT @ self.links
        ties = -response @ neighbours
        to_before, to_after = jnp.split(ties, 2, axis=-1)
        return _merged(even - ties @ response.mT, odd), _merged(to_before, to_after[: len(odd)].mT)


def previous_blocks(blocks: Array) -> Array:
    return pad_axis(blocks[:-1], 0, 1)


def _next_blocks(blocks: Array) -> Array:
    return pad_axis(blocks[1:], 1)


def _transposed_times(matrices: Array, columns: Array) -> Array:
    """A single column is transposed for nothing, where the matrices would be copied."""
    return (columns.mT @ matrices).mT if columns.shape[-1] == 1 else matrices.mT @ columns


def _halves(blocks: Array) -> tuple[Array, Array]:
    return lax.slice_in_dim(blocks, 0, None, 2), lax.slice_in_dim(blocks, 1, None, 2)


def _as_many(odd: Array, even: Array) -> Array:
    return pad_axis(odd, len(even) - len(odd))


def _merged(even: Array, odd: Array) -> Array:
    both = jnp.stack([even, _as_many(odd, even)], axis=1)
    return both.reshape(-1, *even.shape[1:])[: len(even) + len(odd)]
