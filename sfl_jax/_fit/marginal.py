"""The correction from averaging over the states, where a plain step takes only the likeliest.

The likeliest path flatters an unstable field, which can be steered through any data. Under process
noise it also hides the damping altogether. Averaging adds `log det C / 2` to the field's objective,
less the log volume of the equations. Both depend on the field through its Jacobian alone, so each
step adds their slope there, the tilt, as a linear term.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._estimators.grid import Grid, States
from .._estimators.linearised import Jacobians, nodes_at, slopes_and_rates
from .._kernels import Points, Weights
from .._numerics.compiling import compiled
from .._numerics.linalg import PositiveDefinite
from .._numerics.trees import replace
from .._solvers import Expansion
from .._solvers.basis import Basis
from .._solvers.whitener import Whitener
from .._windows import Windows
from .step import Estimate


def implicit_part(windows: Windows, slopes: Any) -> Any:
    """How each equation's forcing depends on the state that it predicts, in NumPy or JAX."""
    ahead = windows.b * (windows.samples > np.arange(len(windows.b))[:, None])
    weights = windows.steps[:, None] * ahead
    gathered = slopes[windows.index]
    return (weights.reshape(weights.shape + (1,) * (gathered.ndim - 2)) * gathered).sum(axis=1)


def tilt_at(estimate: Estimate, grid: Grid, windows: Windows, whiten: Whitener) -> Jacobians:
    """`whiten` is that of the estimate's own linearisation."""
    on, left = whiten.inverse_blocks()

    def objective(slopes: Jacobians) -> Array:
        noise = replace(estimate, slopes=slopes).linearised(grid, windows)[0].problem.covariance
        assert noise is not None
        own, beside = noise.blocks()
        implicit = implicit_part(windows, slopes)
        volume = -jnp.einsum("iaa->", implicit) - jnp.sum(implicit * implicit.mT) / 2
        return jnp.sum(on * own + 2 * left * beside) / 2 - volume

    return jax.grad(objective)(estimate.slopes)


def weight_slope(basis: Basis, nodes: Points, tilt: Jacobians) -> Weights:
    """The tilt as a slope in the weights of the basis."""

    def tilted(weights: Weights) -> Array:
        return jnp.vdot(tilt, slopes_and_rates(basis.expansion(weights), nodes)[0])

    return jax.grad(tilted)(jnp.zeros((1, basis.weight_count(), 1), tilt.dtype))


@compiled
def tilted_step(
    estimate: Estimate,
    grid: Grid,
    windows: Windows,
    whiten: Whitener,
    precision: Array,
    earlier: Jacobians,
    share: Array,
) -> tuple[Expansion, States, Array, Jacobians]:
    """The corrected field and states, what that adds to the score, and the tilt that was used.

    `estimate.expansion` is the result of the plain step, and `precision` that of its weights. The
    tilt moves by `share` from the `earlier` one.
    """
    tilt = earlier + share * (tilt_at(estimate, grid, windows, whiten) - earlier)
    plain, nodes = estimate.expansion, nodes_at(windows, estimate.states)
    basis = Basis.of(plain.kernel, plain.centres, coupled=True)
    slope = weight_slope(basis, nodes, tilt)
    change = PositiveDefinite.factorise(precision).solve(slope)
    field = replace(plain, coefficients=plain.coefficients - basis.expansion(change).coefficients)
    states = estimate.linearised(grid, windows)[0].smoothed(field(nodes), whiten)
    return field, states, jnp.vdot(slope, change) / 2, tilt


@compiled
def noise_log_determinant(
    estimate: Estimate, grid: Grid, windows: Windows
) -> tuple[Array, Jacobians]:
    """`log det C` with the Jacobians of the estimate's own field, and those Jacobians."""
    slopes, _ = estimate.slopes_and_slack(windows)
    problem = replace(estimate, slopes=slopes).linearised(grid, windows)[0].problem
    return jnp.asarray(problem.whitener(coupled=True).log_determinant(1)), slopes


def log_volume(windows: Windows, slopes: Any) -> float:
    """The log determinant that turns the density of the equations into that of the path."""
    change = implicit_part(*jax.device_get((windows, slopes)))
    return float(np.linalg.slogdet(np.eye(change.shape[-1]) - change)[1].sum())
