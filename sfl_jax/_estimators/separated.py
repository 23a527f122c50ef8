"""The Gauss-Newton step for many states, where a covariance that couples them all is too large.

Each state's equations keep their own block of `D Σ Dᵀ + Q`, and the field is solved for with those
alone. The states still move under the whole covariance, by conjugate gradients that those blocks
precondition.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.conjugate import descend
from .._numerics.trees import replace
from .._solvers import LinearProblem, Noise
from .._solvers.whitener import AnyWhitener
from .._windows import Windows
from .grid import Grid, States
from .linearised import Jacobians, Rates, linearised_labels, nodes_at

# Coupling costs the cube of the number of states in time, and its square in memory.
MOST_COUPLED_STATES = 24
# An unmeasured entry has this many times a measurement's variance. Any looser, and the blocks would
# precondition poorly.
LOOSENESS = 100.0
# Every sweep brings the states closer, so they need not converge within one step.
SWEEPS = 30


class Separated(NamedTuple):
    """Attributes:
    problem: With each state's equations divided by its entry in `units`.
    own: How each equation depends on the measurements of its own state.
    """

    problem: LinearProblem
    windows: Windows
    own: Float[Array, "rows width n"]
    slopes: Jacobians
    anchors: States
    variance: States
    added: States
    units: Float[Array, " n"]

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
        slack: Array | float,
        units: Float[Array, " n"],
    ) -> "Separated":
        windows = replace(windows, nodes=nodes_at(windows, states))
        anchors, labels = linearised_labels(grid, windows, states, slopes, given)
        a, b = windows.a[..., None], windows.b[..., None]
        own = a - b * jnp.diagonal(slopes, axis1=1, axis2=2)[windows.index]
        # An estimate is about as good as a measurement, however loosely it is tied.
        firm = jnp.where(grid.counts > 0, variance, variance / LOOSENESS)
        others = 1 - jnp.eye(len(units), dtype=slopes.dtype)
        through = jnp.einsum("pde,pe->pd", others * slopes**2, nodes_at(windows, firm).x)
        # A state that is never measured has only its estimate to learn from.
        direct = jnp.where(jnp.any(grid.counts > 0, axis=0), variance, firm)
        floor = jnp.finfo(through.dtype).tiny ** 0.5
        sources = (
            own * jnp.sqrt(direct)[windows.samples],
            b * jnp.sqrt(through + floor)[windows.index],
        )
        added = jnp.broadcast_to(noise.rate_variance(windows.steps) + slack, states.shape)
        problem = LinearProblem.from_windows(
            windows,
            labels / units,
            (jnp.stack(sources, axis=-1) / units[:, None])[:, :, :, None],
            (added / units**2)[..., None],
        )
        return cls(problem, windows, own, slopes, anchors, variance, added, units)

    def pulls(self, duals: Float[Array, "rows n"]) -> States:
        """How hard each state's own equations pull its entries from their anchors."""
        per_sample = self.own * (duals[: len(self.anchors)] / self.units)[:, None]
        return jnp.zeros_like(self.anchors).at[self.windows.samples].add(per_sample)

    def _sensitivity(self, errors: States) -> Float[Array, "rows n"]:
        windows = self.windows
        moved = jnp.sum(self.slopes * nodes_at(windows, errors).x[:, None], axis=-1)
        return (windows.label_map(errors) - windows.forcing(moved)) / self.units

    def smoothed(
        self, learned: Float[Array, "nodes n"], whiten: AnyWhitener, sweeps: Array | int = SWEEPS
    ) -> States:
        """The most probable states, if the learned field has these values at the nodes."""
        rows, windows = len(self.anchors), self.windows
        transposed = jax.linear_transpose(self._sensitivity, self.anchors)
        added = jnp.where(windows.valid[:, None], self.added / self.units**2, 1)

        def times(columns: Array) -> Array:
            duals = columns.reshape(rows, -1)
            image = self._sensitivity(self.variance * transposed(duals)[0]) + added * duals
            return image.reshape(columns.shape)

        def precondition(columns: Array) -> Array:
            padding = (0, len(self.problem.labels) - rows)
            by_state = jnp.pad(columns.reshape(rows, -1).T, ((0, 0), padding))
            return whiten.solve(by_state[..., None])[:, :rows, 0].T.reshape(columns.shape)

        residuals = self.problem.labels[:rows] - windows.forcing(learned) / self.units
        rhs = lax.stop_gradient(residuals.reshape(1, -1, 1))
        duals, _ = descend(times, precondition, rhs, 1e-4, sweeps)
        return self.anchors - self.variance * transposed(duals.reshape(rows, -1))[0]
