"""What is estimated, from what, and where the estimate stands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import Points, Weights
from .._numerics.trees import Stored
from .._solvers import Noise, Penalty
from .._stencils import AbstractStencil
from .._windows import Windows, windows_on
from .dynamics import Dynamics, Jacobians
from .grid import Grid, States

# The covariance knows how much a window amplifies noise, so only wild ones need lowering.
_LARGEST_GAIN = 300.0


class Problem(eqx.Module):
    """Everything in the objective but the data.

    Attributes:
        scale: The typical size of each state.
        observe: `y = observe(x, u)`. By default, the leading states are measured.
        penalty: With its points.
        units: Of the kernel's outputs, if the states are too many to couple.
        loosest_tie: The most variance, in squared scales, that ties an unmeasured state to its
            estimate. A tight tie keeps it from running away, but biases the evidence a little.
    """

    dynamics: Dynamics
    noise: Noise
    scale: Float[Stored, " n"]
    observe: Callable[..., Any] | None = None
    penalty: Penalty | None = None
    units: Float[Stored, " n"] | None = None
    loosest_tie: float = eqx.field(static=True, default=1.0)

    @property
    def coupled(self) -> bool:
        return self.units is None


class Segment(eqx.Module):
    """Nodes that no equation ties to any others, with their measurements and equations."""

    grid: Grid
    windows: Windows

    @classmethod
    def of(cls, grid: Grid, stencil: AbstractStencil) -> "Segment":
        return cls(grid, windows_on(grid.chain, stencil, grid.input_mode, True, _LARGEST_GAIN))

    def built(self) -> "Segment":
        """Data that is streamed from the host has another form, which builds its segment here."""
        return self

    def nodes(self, states: States) -> Points:
        windows = self.windows
        return Points(jnp.repeat(states, windows.nodes_per_sample, axis=0), windows.nodes.u)


class State(NamedTuple):
    states: Float[Stored, "segments nodes n"]
    weights: Weights | None


class Point(NamedTuple):
    """What a linearisation of one segment holds fixed.

    Attributes:
        outlier_weights: One for an ordinary measurement, and less for an outlier.
    """

    states: States
    jacobians: Jacobians
    outlier_weights: Float[Array, "nodes measured"]
