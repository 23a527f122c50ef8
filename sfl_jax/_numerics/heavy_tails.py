"""The cost of a miss of `r` deviations: `r² / 2` up to `_CORE`, and like Student's t beyond.

Giving the measurement an outlier weight turns that into a parabola which touches it from above.
"""

import jax.numpy as jnp
from jaxtyping import Array

from .trees import Stored

_CORE = 4.0
# The density falls with this power of the miss, as Student's t with four degrees of freedom does.
_TAIL = 5.0


def weights(squares: Stored) -> Array:
    return 1 / (1 + jnp.maximum(squares - _CORE**2, 0) / _TAIL)


def excess(weights: Array) -> Array:
    """The cost, less that of a Gaussian with the variance that a weight implies."""
    return (1 - weights) * (_CORE**2 - _TAIL) / 2 - (_TAIL - 1) / 2 * jnp.log(weights)


def cost(squares: Array) -> Array:
    return jnp.minimum(squares, _CORE**2) / 2 - _TAIL / 2 * jnp.log(weights(squares))
