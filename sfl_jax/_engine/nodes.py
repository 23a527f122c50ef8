"""Nodes for the engine, and a first guess of the states there, under any transformation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._data import Trajectories
from .._kernels import Points
from .._numerics.one_step import runge_kutta_step
from .._numerics.trees import replace, require_count
from .._solvers import SEGMENT_ROWS
from .._stencils import AbstractStencil
from .._windows import Chain, flatten
from .dynamics import Rates
from .grid import Grid, States, fill_gaps, make_grid
from .problem import Segment
from .resolution import Resolution


class Nodes(NamedTuple):
    """Attributes:
    grid: All the nodes in one piece.
    order: The flat position in the data of each of the grid's samples.
    """

    grid: Grid
    segments: Segment
    order: Int[Array, " samples"]

    @property
    def guess(self) -> Float[Array, "segments nodes n"]:
        return self.segments.grid.chain.xs

    def at_samples(self, values: Array, data: Trajectories) -> Float[Array, "runs time n"]:
        """Values at the nodes of each segment, laid out as the data is."""
        values = values.reshape(-1, values.shape[-1])[self.grid.position]
        values = jnp.zeros_like(values).at[self.order].set(values)
        return jnp.where(data.present[..., None], values.reshape(*data.present.shape, -1), jnp.nan)


def place_nodes(
    data: Trajectories,
    stencil: AbstractStencil,
    budget: int,
    field: Rates,
    start: Float[Array, "*runs n"],
    is_direct: bool = True,
    resolve: Callable[[Chain], Resolution] | None = None,
    may_thin: bool = False,
) -> Nodes:
    """`budget` nodes for each sample, shared out by the lengths of the intervals.

    Args:
        field: It carries the guess across what was not measured.
        start: The guess where nothing better is known.
        is_direct: Whether the data's columns are the leading states.
        resolve: What the field asks for along a chain of guesses. With it, the stencil damps if
            the steps are too long for the field.
        may_thin: Whether nodes that it does not ask for become padding at the end.
    """
    require_count(budget, "nodes_per_sample")
    present = data.present.ravel()
    order = jnp.argsort(~present, stable=True).astype(int)
    samples, states = flatten(data, order, present.sum()), start.shape[-1]
    measured = samples.xs if is_direct else samples.xs[:, :0]
    direct = jnp.pad(measured, ((0, 0), (0, states - measured.shape[1])), constant_values=jnp.nan)
    starts = jnp.broadcast_to(start, (len(data), states))[order // data.present.shape[1]]
    guess = _despiked(fill_gaps(replace(samples, xs=direct), starts), samples.linked)

    least = min(stencil.nodes - 1, budget) if data.input_mode == "held" else 1
    steps = lax.stop_gradient(jnp.where(samples.linked, samples.steps, 0))
    spare = ((budget - least) * present.sum()).astype(steps.dtype)
    is_complete = jnp.all(jnp.isfinite(direct) | ~present[order, None])
    resolution = resolve and resolve(lax.stop_gradient(replace(samples, xs=guess)))
    if resolution and may_thin:
        enough = resolution.density * steps.sum()
        spare = jnp.where(is_complete & (enough < spare), enough, spare)
    parts = least + (steps / steps.sum() * spare * (1 - 1e-6)).astype(int)
    parts = jnp.where(samples.linked, jnp.where(steps > 0, parts, 0), present[order].astype(int))
    if resolution:
        stencil = resolution.stencil(steps / jnp.maximum(parts, 1).astype(steps.dtype))
    samples = replace(samples, xs=direct) if is_direct else samples
    grid = make_grid(samples, guess, parts, budget * len(order), data.input_mode)

    known = (grid.counts > 0) if is_direct else jnp.zeros(grid.chain.xs.shape, bool)
    stretches = len(data) + len(known) // SEGMENT_ROWS
    path = _followed(grid.chain, known, field, stretches, ~is_complete)
    grid = replace(grid, chain=replace(grid.chain, xs=lax.stop_gradient(path)))
    grids = grid.segments(min(len(grid.measured), SEGMENT_ROWS))
    return Nodes(grid, lax.map(jax.checkpoint(lambda one: Segment.of(one, stencil)), grids), order)


def _despiked(xs: States, linked: Array) -> States:
    """The median of three neighbours. A spike in the guess would spoil the first Jacobians."""
    before, after = jnp.roll(linked, 1)[:, None], linked[:, None]
    earlier, later = jnp.roll(xs, 1, axis=0), jnp.roll(xs, -1, axis=0)
    # At the ends of a run, Tukey's rule extrapolates from the next two.
    has_two = (before & jnp.roll(before, 1, axis=0), after & jnp.roll(after, -1, axis=0))
    beyond = 3 * earlier - 2 * jnp.roll(xs, 2, axis=0), 3 * later - 2 * jnp.roll(xs, -2, axis=0)
    left = jnp.where(before, earlier, jnp.where(has_two[1], beyond[1], xs))
    right = jnp.where(after, later, jnp.where(has_two[0], beyond[0], xs))
    return jnp.clip(xs, jnp.minimum(left, right), jnp.maximum(left, right))


def _followed(chain: Chain, known: Array, field: Rates, stretches: int, is_needed: Array) -> States:
    """Follow the field from each measurement to the next: a better start than straight lines.

    The stretches of linked nodes, of which there are at most `stretches`, advance side by side.
    """
    chain, last = lax.stop_gradient(chain), len(chain.xs) - 1
    # A path that leaves this far behind has blown up.
    limit = 1e3 * jnp.abs(chain.xs).max() + 1e3

    def predict(x: Array, u: Array, step: Array) -> Array:
        def rate(_: Array, x: Array) -> Array:
            return lax.stop_gradient(field(Points(x[None], u[None]))[0])

        return runge_kutta_step(rate, jnp.zeros_like(step), x, step)

    def advance(now: tuple[Array, Array, States]) -> tuple[Array, Array, States]:
        k, x, path = now
        predicted = jax.vmap(predict)(x, chain.us[k], chain.steps[k])
        is_sound = chain.linked[k] & jnp.all(jnp.abs(predicted) < limit, axis=1)
        k = jnp.where(chain.linked[k], k + 1, last)
        x = jnp.where(is_sound[:, None] & ~known[k], predicted, chain.xs[k])
        return k, x, path.at[jnp.where(is_sound, k, last + 1)].set(x, mode="drop")

    is_head = chain.linked & ~jnp.roll(chain.linked, 1)
    (heads,) = jnp.nonzero(is_head & is_needed, size=stretches, fill_value=last)
    start = heads, chain.xs[heads], chain.xs
    return lax.while_loop(lambda now: chain.linked[now[0]].any(), advance, start)[2]
