"""What averaging over the states adds to the objective of the field.

The likeliest states favour an unstable field, which can be steered through any data, and under
process noise they hide the damping altogether. Integrating them out adds

    log det C / 2 - log det (I - M),

where `M` is how each equation's forcing depends on the state that it predicts. Both terms depend on
the field through its Jacobians alone.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.linalg import log_determinants
from .._solvers.whitener import Whitener
from .._windows import Windows
from .dynamics import Jacobians
from .linearised import Coupled


def log_volume(windows: Windows, jacobians: Jacobians, coupled: bool = True) -> Float[Array, ""]:
    """`log det (I - M)`, which turns the density of the equations into that of the path."""
    ahead = jnp.where(windows.samples > jnp.arange(len(windows.b))[:, None], windows.b, 0)
    weights = (windows.steps[:, None] * ahead)[..., None, None]
    if not coupled:  # Each state's equations count on their own.
        own = jnp.diagonal(jacobians, axis1=1, axis2=2)[windows.index]
        return jnp.log(jnp.abs(1 - jnp.sum(weights[..., 0] * own, axis=1))).sum()
    implicit = jnp.sum(weights * jacobians[windows.index], axis=1)
    return log_determinants(jnp.eye(implicit.shape[-1], dtype=implicit.dtype)[None] - implicit)


def averaging_gradient(local: Coupled, whiten: Whitener, jacobians: Jacobians) -> Jacobians:
    """Of that cost, at the Jacobians that `whiten` was made with."""
    on, left = whiten.inverse_blocks()

    def first_order(jacobians: Jacobians) -> Array:
        covariance = local.noise_with(jacobians).covariance
        assert covariance is not None
        own, beside = covariance.blocks()
        return jnp.sum(on * own + 2 * left * beside) / 2 - log_volume(local.windows, jacobians)

    return jax.grad(first_order)(jacobians)
