"""Variable-step multistep stencils: `alpha @ xs ≈ h * beta @ F(xs)` on one window.

Nodes run oldest first, and `h` is the length of the anchor interval. Each function handles one
window; callers `vmap` it.
"""

import abc
import math
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._numerics.lagrange import lagrange_basis
from ._numerics.trees import ArrayLike, floating, precise, require_count

Nodes = Float[Array, " nodes"]


class Coefficients(NamedTuple):
    alpha: Nodes
    beta: Nodes


class AbstractStencil(eqx.Module):
    """A rule that relates the states in a window to the field at the same nodes."""

    if TYPE_CHECKING:  # A type checker would take the abstract variable for an argument.

        @property
        def nodes(self) -> int: ...

    else:
        nodes: eqx.AbstractVar[int]

    @property
    @abc.abstractmethod
    def order(self) -> int:
        """On any grid."""

    @property
    def anchor(self) -> int:
        """The anchor interval runs from this node to the next."""
        return self.nodes - 2

    @property
    def shifts(self) -> bool:
        """Whether the anchor may move, to cover the intervals near a trajectory's ends."""
        return False

    @abc.abstractmethod
    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        """Coefficients for nodes placed so that the anchor interval is [0, 1]."""

    def positions(self, ts: ArrayLike) -> Nodes:
        """Times in units of the anchor interval, from its start."""
        ts = floating(ts)
        if ts.shape != (self.nodes,):
            raise ValueError(f"This stencil spans {self.nodes} times; `ts` has shape {ts.shape}.")
        return (ts - ts[self.anchor]) / (ts[self.anchor + 1] - ts[self.anchor])

    @precise
    def __call__(self, ts: ArrayLike) -> Coefficients:
        return self.on_positions(self.positions(ts), self.anchor)

    @precise
    def error_constant(self, ts: ArrayLike, order: int | None = None) -> Float[Array, ""]:
        """`C` in `defect = C h^(p+1) x^(p+1)`, with `p` the stencil's order unless given."""
        p = self.order if order is None else order
        positions = self.positions(ts)
        alpha, beta = self(ts)
        return (alpha @ positions ** (p + 1) / (p + 1) - beta @ positions**p) / math.factorial(p)


def _adams(positions: Nodes, anchor: Array | int, used: int) -> Coefficients:
    """Integrate over the anchor interval the polynomial through the first `used` nodes."""
    points, weights = (
        jnp.asarray(x, positions.dtype) for x in np.polynomial.legendre.leggauss(used // 2 + 1)
    )
    beta = weights @ lagrange_basis(positions[:used], (points + 1) / 2) / 2
    offset = jnp.arange(len(positions)) - anchor
    alpha = (offset == 1).astype(beta.dtype) - (offset == 0).astype(beta.dtype)
    return Coefficients(alpha, jnp.pad(beta, (0, len(positions) - used)))


class _AbstractMultistep(AbstractStencil):
    steps: int = eqx.field(static=True)

    def __check_init__(self):
        require_count(self.steps, "steps")

    @property
    def nodes(self) -> int:
        return self.steps + 1


class AdamsBashforth(_AbstractMultistep):
    """The explicit Adams rule, of order `steps`."""

    @property
    def order(self) -> int:
        return self.steps

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        return _adams(positions, anchor, self.steps)


class AdamsMoulton(_AbstractMultistep):
    """The implicit Adams rule, of order `steps + 1`. One step is the trapezoid."""

    @property
    def order(self) -> int:
        return self.steps + 1

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        return _adams(positions, anchor, self.nodes)


class BDF(_AbstractMultistep):
    """The backward differentiation formula, of order `steps`."""

    @property
    def order(self) -> int:
        return self.steps

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        earlier = positions[:-1]
        beta = 1 / jnp.sum(1 / (1 - earlier))
        slopes = lagrange_basis(earlier, positions[-1:])[0] / (earlier - 1)
        one = jnp.ones(1, positions.dtype)
        return Coefficients(jnp.append(beta * slopes, one), jnp.pad(beta * one, (self.steps, 0)))


class CentredAdams(AbstractStencil):
    """Adams' rule on the middle interval of an even number of nodes, of order `nodes`.

    It has the smallest error constant and the least bias from noise, so it is the first choice.
    """

    nodes: int = eqx.field(static=True)

    def __check_init__(self):
        require_count(self.nodes, "nodes", 2)
        if self.nodes % 2:
            raise ValueError(f"`nodes` must be even to have a middle interval, got {self.nodes}.")

    @property
    def order(self) -> int:
        return self.nodes

    @property
    def anchor(self) -> int:
        return self.nodes // 2 - 1

    @property
    def shifts(self) -> bool:
        return True

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        return _adams(positions, anchor, self.nodes)


class SavitzkyGolay(AbstractStencil):
    """The slope, at node `at`, of the least-squares polynomial through the window.

    `at` defaults to the middle node. The order is `degree`, and one more for an odd degree on a
    symmetric window.
    """

    nodes: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    at: int = eqx.field(static=True)

    def __init__(self, nodes: int, degree: int, at: int | None = None):
        require_count(degree, "degree")
        require_count(nodes, "nodes", degree + 1)
        at = nodes // 2 if at is None else at
        if not -nodes <= at < nodes:
            raise ValueError(f"`at` must index one of the {nodes} nodes, got {at}.")
        self.nodes, self.degree, self.at = nodes, degree, at % nodes

    @property
    def order(self) -> int:
        return self.degree

    @property
    def anchor(self) -> int:
        return min(self.at, self.nodes - 2)

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        # Polynomials orthonormal on the nodes, with their slopes: stable, and free of LAPACK.
        offsets = positions - positions[self.at]
        values = [jnp.full_like(offsets, self.nodes**-0.5)]
        slopes = [jnp.zeros((), offsets.dtype)]
        for _ in range(self.degree):
            value, slope = offsets * values[-1], values[-1][self.at]
            for earlier, earlier_slope in zip(values, slopes, strict=True):
                overlap = earlier @ value
                value, slope = value - overlap * earlier, slope - overlap * earlier_slope
            norm = jnp.linalg.norm(value)
            values.append(value / norm)
            slopes.append(slope / norm)
        beta = jax.nn.one_hot(self.at, self.nodes, dtype=offsets.dtype)
        return Coefficients(jnp.stack(slopes) @ jnp.stack(values), beta)
