"""How uncertain the states are under a given field."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.device import has_float64
from .._numerics.streaming import fold
from .._numerics.trees import replace
from .._numerics.widen import widened
from .grid import States
from .linearised import process_variance, state_variances
from .local import Shared
from .measurements import Measurements
from .problem import Problem, Segment, State
from .step import side_by_side

# The ties of unmeasured entries, over the variances that a first pass finds. Tighter ones would
# pass for measurements. With looser ones, a variance would be lost in the rounding of its tie.
_LOOSENESS = 1e5


def deviations_at(
    problem: Problem, segments: Segment, state: State
) -> Float[Array, "segments nodes n"]:
    """The standard deviation of each entry, in the linearisation about `state`."""
    shared, pieces = Shared.of(problem, None), (segments, state.states)
    return fold(_deviations, shared, pieces, side_by_side(shared, pieces))[1]


def _deviations(shared: Shared, piece: tuple[Segment, States]) -> tuple[None, States]:
    (segment, _), problem, point = piece, shared.bare, shared.point(*piece)
    variances_of = state_variances
    if point.states.dtype == jnp.float32 and has_float64():
        variances_of = _in_float64

    def with_ties(loose: Array, _: None) -> tuple[Array, States]:
        root = Measurements.about(problem, segment.grid, point, loose).root
        process = process_variance(problem, segment)
        variances = variances_of(segment.windows, point.jacobians, root, process)
        usual = jnp.mean(jnp.abs(variances), axis=0, where=segment.grid.active[:, None])
        return lax.stop_gradient(jnp.fmin(_LOOSENESS * usual, loosest)[None]), variances

    loosest = problem.loosest_tie * problem.scale**2
    # The first pass takes the tight ties of states that are not coupled.
    ties = Measurements.about(replace(problem, units=problem.scale), segment.grid, point).ties
    first = lax.stop_gradient(jnp.minimum(1 / ties.max(axis=0), loosest)[None])
    return None, jnp.sqrt(lax.scan(with_ties, first, length=2)[1][-1])


def _in_float64(*parts: Any) -> States:
    return widened(lambda parts, _: state_variances(*parts))(parts, parts[-1][:1])
