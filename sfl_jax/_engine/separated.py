"""The linearisation for many states, where a covariance that couples them all is too large.

Each state's equations keep their own block of `D Σ Dᵀ + Q`, and the field is solved for with those
alone. The states still move under the whole covariance, by conjugate gradients that those blocks
precondition.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.trees import replace
from .._solvers import LinearProblem
from .._solvers.whitener import Columns, Whitener
from .grid import States
from .linearised import AbstractLinearised, Coupled, labels_about, process_variance
from .measurements import SEPARATED_LOOSENESS, Measurements
from .problem import Point, Problem, Segment

# Coupling costs the cube of the number of states in time, and its square in memory.
MOST_COUPLED_STATES = 24


def linearised(problem: Problem, segment: Segment, point: Point) -> "Coupled | Separated":
    return (Coupled if problem.coupled else Separated).about(problem, segment, point)


class Separated(AbstractLinearised):
    """The regression has each state's equations divided by its entry in `units`.

    Attributes:
        own: How each equation depends on the measurements of its own state.
    """

    own: Float[Array, "nodes width n"]
    units: Float[Array, "1 n"]

    @classmethod
    def about(cls, problem: Problem, segment: Segment, point: Point) -> "Separated":
        assert problem.units is not None
        grid, jacobians, units = segment.grid, point.jacobians, problem.units[None]
        measurements = Measurements.about(problem, grid, point)
        windows = replace(segment.windows, nodes=segment.nodes(point.states))
        a, b = windows.a[..., None], windows.b[..., None]
        own = a - b * jnp.diagonal(jacobians, axis1=1, axis2=2)[windows.index]
        # An estimate is about as good as a measurement, however loosely it is tied.
        variance = measurements.root**2
        firm = jnp.where(grid.counts > 0, variance, variance / SEPARATED_LOOSENESS)
        others = 1 - jnp.eye(units.size, dtype=jacobians.dtype)[None]
        through = jnp.einsum("pde,pe->pd", others * jacobians**2, segment.nodes(firm).x)
        # A state that is never measured has only its estimate to learn from.
        direct = jnp.where(jnp.any(grid.counts > 0, axis=0, keepdims=True), variance, firm)
        floor = jnp.finfo(through.dtype).tiny ** 0.5
        sources = (
            own * jnp.sqrt(direct)[windows.samples],
            b * jnp.sqrt(through + floor)[windows.index],
        )
        process = process_variance(problem, segment)
        labels = labels_about(problem, segment, point, measurements.anchors)
        regression = LinearProblem.from_windows(
            windows,
            labels / units,
            (jnp.stack(sources, axis=-1) / units[None, :, :, None])[:, :, :, None],
            (process / units**2)[..., None],
        )
        return cls(regression, windows, measurements, process, labels, jacobians, own, units)

    def label_units(self) -> Float[Array, "1 n"]:
        return self.units

    def stacked(self, residuals: States) -> Columns:
        return self._padded(residuals / self.units).T[:, :, None]

    def solve(self, residuals: States, whiten: Whitener) -> States:
        return whiten.solve(self.stacked(residuals))[:, : len(residuals), 0].T / self.units

    def is_exact(self) -> bool:
        return False

    def own_pulls(self, duals: States) -> States:
        """Like `pulls`, but by each state's own equations alone."""
        return jnp.zeros_like(duals).at[self.windows.samples].add(self.own * duals[:, None])
