"""What a given field asks of the nodes: how many, and whether the stencil must damp."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels import Points
from .._numerics.lagrange import lagrange_basis
from .._solvers import SEGMENT_ROWS
from .._stencils import AbstractStencil, CentredAdams, Coefficients, Nodes
from .._windows import Chain
from .dynamics import Rates

# Over the field's fastest time scale. Process noise is spread too coarsely by longer steps.
_LONGEST_STEP = 0.3
# The share of the noise that truncation may reach over one time scale.
_TRUNCATION = 1e-4
# Past this many time scales in a step, the trapezoid turns a decay into an oscillation.
_RINGING = 2.0


class Damping(AbstractStencil):
    """`CentredAdams`, or if `is_on` the generalised backward differences on the same windows.

    Those set the slope of the polynomial through the window to the field at the end of the anchor
    interval. They lose one order, but a mode that is too fast for the step dies out.
    """

    centred: CentredAdams
    is_on: Bool[Array, "*segments"]

    @property
    def nodes(self) -> int:
        return self.centred.nodes

    @property
    def order(self) -> int:
        return self.nodes - 1

    @property
    def anchor(self) -> int:
        return self.centred.anchor

    @property
    def shifts(self) -> bool:
        return True

    def on_positions(self, positions: Nodes, anchor: Array | int) -> Coefficients:
        one = jnp.ones(1, positions.dtype)
        values, slopes = jax.jvp(lambda at: lagrange_basis(positions, at)[0], (one,), (one,))
        plain = self.centred.on_positions(positions, anchor)
        return Coefficients(*jnp.where(self.is_on, jnp.stack([slopes, values]), jnp.stack(plain)))


class Resolution(NamedTuple):
    """Attributes:
    density: The nodes per unit of time that resolve the field far below the noise.
    decays: The fastest rate at which any one state settles, at each sample.
    """

    density: Float[Array, ""]
    decays: Float[Array, " samples"]
    centred: CentredAdams

    @classmethod
    def of(
        cls, field: Rates, level: Array | float, stencil: CentredAdams, guess: Chain
    ) -> "Resolution":
        """A stencil of order `p` errs by about `C (ω h)^p`, where `ω` is the fastest rate.

        Args:
            level: The absolute noise of the states' measurements.
        """
        scale = jnp.std(guess.xs, axis=0, where=guess.linked[:, None])

        def at(point: Points) -> tuple[Array, Array, Array]:
            def twice(x: Array) -> tuple[Array, Array]:
                return (rates := field(Points(x[None], point.u[None]))[0]), rates

            slopes, rates = jax.jacfwd(twice, has_aux=True)(point.x)
            return rates / scale, jnp.max(jnp.abs(slopes) @ scale / scale), -jnp.diag(slopes).min()

        points = Points(guess.xs, guess.us)
        speeds, slopes, decays = lax.stop_gradient(lax.map(at, points, batch_size=SEGMENT_ROWS))
        bends = jnp.abs(jnp.roll(speeds, -1, axis=0) - speeds).max(axis=1) / guess.steps
        rate = jnp.max(slopes + jnp.sqrt(bends), where=guess.linked & (guess.steps > 0), initial=0)
        least_noise = jnp.min(level / scale)
        constant = jnp.abs(stencil.error_constant(jnp.arange(stencil.nodes, dtype=scale.dtype)))
        longest = (_TRUNCATION * least_noise / constant) ** (1 / stencil.order)
        return cls(lax.stop_gradient(rate / jnp.minimum(longest, _LONGEST_STEP)), decays, stencil)

    def stencil(self, steps: Float[Array, " samples"]) -> Damping:
        """For nodes that are these steps apart after each sample."""
        return Damping(self.centred, jnp.any(self.decays * steps > _RINGING))
