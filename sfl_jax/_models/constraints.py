"""Fixed parts of a field that `fit` adds."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.trees import Stored

Rates = Float[Array, "points n"]


class Baseline(eqx.Module):
    """The affine field about which the rest is learned.

    It ties positions to velocities, and may pull the state back towards the data.
    """

    matrix: Float[Stored, "n n"]
    offset: Float[Stored, " n"]

    def __call__(self, xs: Float[Array, "points n"]) -> Rates:
        return xs @ self.matrix.T + self.offset[None]


class Positivity(eqx.Module):
    """No state decays faster than `fastest_decay`, so none reaches zero.

    The limit lies above every rate in the data, so it changes the field only near zero.
    """

    fastest_decay: Float[Stored, ""]
    applies: Stored  # Velocities and hidden states may be negative.
    invariants: Float[Stored, "invariants n"]

    def __call__(self, xs: Float[Array, "points n"], rates: Rates) -> Rates:
        withheld = jnp.where(
            self.applies[None], jnp.maximum(-self.fastest_decay * xs - rates, 0), 0
        )
        # The other states give back what was withheld, each in proportion to its size. Making the
        # invariants orthogonal in that weighting lets each be restored without undoing another.
        sizes, tiny = jnp.abs(xs), jnp.finfo(xs.dtype).tiny ** 0.5
        rows = [jnp.broadcast_to(row, xs.shape) for row in self.invariants]
        while rows:
            row = rows.pop()
            shares = sizes * row / (jnp.sum(sizes * row**2, axis=1, keepdims=True) + tiny)
            withheld -= shares * jnp.sum(row * withheld, axis=1, keepdims=True)
            rows = [other - row * jnp.sum(shares * other, axis=1, keepdims=True) for other in rows]
        return rates + withheld
