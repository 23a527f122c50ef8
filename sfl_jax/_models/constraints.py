"""Fixed parts of a field that `fit` adds."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

Rates = Float[Array, "points n"]


class Baseline(eqx.Module):
    """The affine field about which the rest is learned.

    It ties positions to velocities, and may pull the state back towards the data.
    """

    matrix: Float[Array, "n n"]
    offset: Float[Array, " n"]

    def __call__(self, xs: Float[Array, "points n"]) -> Rates:
        return xs @ self.matrix.T + self.offset


class Positivity(eqx.Module):
    """No state decays faster than `fastest_decay`, so none reaches zero.

    The limit lies above every rate in the data, so it changes the field only near zero.
    """

    fastest_decay: Float[Array, ""]
    applies: Array  # Velocities and hidden states may be negative.
    invariants: Float[Array, "invariants n"]

    def __call__(self, xs: Float[Array, "points n"], rates: Rates) -> Rates:
        withheld = jnp.where(self.applies, jnp.maximum(-self.fastest_decay * xs - rates, 0), 0)
        if not len(self.invariants):
            return rates + withheld
        # The other states give back what was withheld, each in proportion to its size.
        shares = jnp.abs(xs)[:, None, :] * self.invariants
        balance = shares @ self.invariants.T
        ridge = jnp.finfo(xs.dtype).eps * jnp.trace(balance, axis1=1, axis2=2) + 1e-30
        balance = balance + ridge[:, None, None] * jnp.eye(len(self.invariants), dtype=xs.dtype)
        amounts = jnp.linalg.solve(balance, (withheld @ self.invariants.T)[..., None])
        return rates + withheld - jnp.sum(amounts * shares, axis=1)
