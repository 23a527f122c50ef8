"""How uncertain the states are under a given field."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.streaming import fold
from .grid import States
from .linearised import Coupled
from .local import Shared
from .problem import Problem, Segment, State
from .step import side_by_side


def deviations_at(
    problem: Problem, segments: Segment, state: State
) -> Float[Array, "segments nodes n"]:
    """The standard deviation of each entry, in the linearisation about `state`."""
    shared, pieces = Shared.of(problem, None), (segments, state.states)
    return fold(_deviations, shared, pieces, side_by_side(shared, pieces))[1]


def _deviations(shared: Shared, piece: tuple[Segment, States]) -> tuple[None, States]:
    linear = Coupled.about(shared.bare, piece[0], shared.point(*piece))
    variances = linear.variances()
    return None, jnp.sqrt(jnp.maximum(variances, jnp.finfo(variances.dtype).tiny))
