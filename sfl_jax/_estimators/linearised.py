"""One Gauss-Newton step on the states and the field together.

With `z` the estimated states, `x` the measurements (or `z` where there are none), `J = ∂F/∂x`
at `z` and `D = A - B J`, the windows read `A z + D (x - z) = B F(z) + noise`, and that noise has
covariance `D Σ Dᵀ + Q`. This is the linear problem of `solve` with better labels and weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import Points
from .._numerics.trees import replace
from .._solvers import LinearProblem, Noise
from .._solvers.whitener import AnyWhitener
from .._stencils import AbstractStencil
from .._windows import Windows, windows_on
from .grid import Grid, States

Rates = Callable[[Points], Float[Array, "points n"]]
Jacobians = Float[Array, "points n n"]

# The covariance knows how much a window amplifies noise, so only wild ones need lowering.
_LARGEST_GAIN = 300.0


def grid_windows(grid: Grid, stencil: AbstractStencil) -> Windows:
    return windows_on(grid.chain, stencil, grid.input_mode, largest_gain=_LARGEST_GAIN)


def nodes_at(windows: Windows, states: States) -> Points:
    return Points(jnp.repeat(states, windows.nodes_per_sample, axis=0), windows.nodes.u)


def slopes_and_rates(rates: Rates, points: Points) -> tuple[Jacobians, Float[Array, "points n"]]:
    def shifted(shift: Array) -> tuple[Array, Array]:
        values = rates(Points(points.x + shift, points.u))
        return values, values

    return jax.jacfwd(shifted, has_aux=True)(jnp.zeros_like(points.x[0]))


def entry_variance(
    grid: Grid,
    states: States,
    noise: Noise,
    scale: Float[Array, " n"],
    looseness: float | None = None,
) -> tuple[States, Float[Array, ""]]:
    """`Σ`, and the log normaliser of its unmeasured entries.

    An unmeasured entry is tied loosely to its current estimate. That only damps the step, and
    by default the tie is as loose as the precision allows beside the measurements.
    """
    seen = grid.counts > 0
    measured = noise.sample_variance(states) / jnp.maximum(grid.counts, 1)
    drift = noise.process**2 * _mean(grid.chain.steps, grid.chain.linked)
    level = _mean(measured / scale**2, seen) + jnp.mean(drift / scale**2)
    if looseness is None:
        loose = scale**2 * level / (level + jnp.finfo(states.dtype).eps ** 0.5)
    else:
        loose = scale**2 * level * looseness
    free = ~seen & grid.active[:, None]
    normaliser = jnp.sum(free * jnp.log(2 * jnp.pi * loose / scale**2)) / 2
    return jnp.where(seen, measured, loose), normaliser


def _mean(values: Array, where: Array) -> Float[Array, ""]:
    """One if there are none, as in a segment of padding."""
    return jnp.sum(values, where=where) / jnp.maximum(where.sum(), 1) + ~where.any()


def slopes_and_slack(
    windows: Windows, states: States, rates: Rates, noise: Noise
) -> tuple[Jacobians, States]:
    """`J`, and variance that loosens each equation by how far the estimate is from obeying it.

    That keeps a step from a poor estimate short, and vanishes as the estimate converges.
    """
    slopes, values = slopes_and_rates(rates, nodes_at(windows, states))
    defects = windows.label_map(states) - windows.forcing(values)
    expected = 3 * jnp.sqrt(noise.rate_variance(windows.steps))
    return slopes, (jnp.maximum(jnp.abs(defects) - expected, 0) / 2) ** 2


def linearised_labels(
    grid: Grid, windows: Windows, states: States, slopes: Jacobians, given: Rates
) -> tuple[States, Float[Array, "rows n"]]:
    """The anchors `x`, and the labels for the part of the field that is not `given`."""
    anchors = jnp.where(grid.counts > 0, grid.measured, states)
    moves = nodes_at(windows, anchors - states).x
    expected = given(windows.nodes) + jnp.sum(slopes * moves[:, None], axis=-1)
    return anchors, windows.label_map(anchors) - windows.forcing(expected)


class Linearised(NamedTuple):
    problem: LinearProblem
    windows: Windows
    sensitivity: Float[Array, "rows width n n"]
    anchors: States
    variance: States

    @classmethod
    def about(
        cls,
        grid: Grid,
        windows: Windows,
        states: States,
        slopes: Jacobians,
        given: Rates,
        variance: States,
        noise: Noise,
        slack: Array | float = 0.0,
    ) -> "Linearised":
        """The problem for the part of the field that is not `given`.

        `slack` is variance added to the equations.
        """
        windows = replace(windows, nodes=nodes_at(windows, states))
        anchors, labels = linearised_labels(grid, windows, states, slopes, given)
        identity = jnp.eye(states.shape[1], dtype=states.dtype)
        a, b = windows.a[..., None, None], windows.b[..., None, None]
        sensitivity = a * identity - b * slopes[windows.index]
        problem = LinearProblem.from_windows(
            windows,
            labels,
            (sensitivity * jnp.sqrt(variance)[windows.samples][:, :, None])[:, :, None],
            jnp.broadcast_to(noise.rate_variance(windows.steps) + slack, states.shape)[:, None],
        )
        return cls(problem, windows, sensitivity, anchors, variance)

    def pulls(self, duals: Float[Array, "rows n"]) -> States:
        """`Dᵀ C⁻¹ (labels - B F)`: how hard the dynamics pull each entry from its anchor."""
        per_sample = jnp.sum(self.sensitivity * duals[: len(self.anchors), None, :, None], axis=2)
        return jnp.zeros_like(self.anchors).at[self.windows.samples].add(per_sample)

    def states(self, duals: Float[Array, "rows n"]) -> States:
        return self.anchors - self.variance * self.pulls(duals)

    def smoothed(self, learned: Float[Array, "nodes n"], whiten: AnyWhitener) -> States:
        """The most probable states, if the learned field has these values at the nodes."""
        labels = self.problem.labels
        residuals = labels.at[: len(self.anchors)].add(-self.windows.forcing(learned))
        return self.states(whiten.solve(residuals.reshape(1, -1, 1)).reshape(labels.shape))
