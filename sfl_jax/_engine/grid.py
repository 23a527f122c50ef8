"""The times at which refinement estimates the state: the samples, and nodes between them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._data import InputMode
from .._numerics.band import pad_axis
from .._numerics.lagrange import interpolate
from .._numerics.trees import Stored, replace
from .._solvers import SEGMENT_ROWS
from .._windows import Chain, run_bounds

States = Float[Stored, "nodes n"]


class Grid(eqx.Module):
    """Attributes:
    chain: The nodes, with a first guess of the state at each.
    measured: The mean of the measurements at each node.
    counts: How many there are; zero for an unmeasured entry.
    scatter: The sum of their squared deviations from the mean.
    position: The node of each sample.
    """

    chain: Chain
    measured: Float[Array, "nodes measured"]
    counts: Float[Array, "nodes measured"]
    scatter: Float[Array, "nodes measured"]
    position: Any
    input_mode: InputMode | None = eqx.field(static=True)

    @property
    def active(self) -> Bool[Array, " nodes"]:
        return self.chain.linked | jnp.roll(self.chain.linked, 1)

    def segments(self, height: int) -> "Grid":
        """A stack of grids, which no equation ties together if `height` is `SEGMENT_ROWS`."""
        extra = -len(self.measured) % height
        # The last node is never linked, so copies of it hold no equations.
        padded = jax.tree.map(
            lambda x: pad_axis(x, extra, mode="edge"), replace(self, position=None)
        )
        return jax.tree.map(lambda x: x.reshape(len(x) // height, height, *x.shape[1:]), padded)


def fill_gaps(samples: Chain, default: Float[Array, "#samples n"]) -> Float[Array, "samples n"]:
    """Interpolate missing entries linearly. A state never seen in its run gets `default`."""
    seen, index = ~jnp.isnan(samples.xs), jnp.arange(len(samples.xs))[:, None]
    first, last = (bound[:, None] for bound in run_bounds(samples.linked))
    before = lax.cummax(jnp.where(seen, index, -1))
    after = lax.cummin(jnp.where(seen, index, len(index)), reverse=True)
    has_before, has_after = before >= first, after <= last
    before, after = jnp.where(has_before, before, after), jnp.where(has_after, after, before)
    ts = jnp.cumsum(jnp.roll(jnp.where(samples.linked, samples.steps, 0), 1))
    span = ts[after] - ts[before]
    share = (ts[index] - ts[before]) / jnp.where(span > 0, span, 1)
    known = jnp.where(seen, samples.xs, 0)
    left, right = (jnp.take_along_axis(known, k, axis=0, mode="clip") for k in (before, after))
    return jnp.where(has_before | has_after, left + share * (right - left), default)


def make_grid(
    samples: Chain,
    guess: Float[Array, "samples n"],
    parts: Int[Array, " samples"],
    size: int,
    input_mode: InputMode | None,
) -> Grid:
    """Split each sample's interval into `parts` equal ones, on `size` nodes in all.

    A sample with no parts, such as one that repeats a time, is merged into the next.
    """
    ends = jnp.cumsum(parts)
    node = jnp.minimum(jnp.arange(size), ends[-1] - 1)
    owner = jnp.searchsorted(ends, node, "right")
    pieces = jnp.maximum(parts, 1)[owner].astype(guess.dtype)
    fraction = (node - (ends - parts)[owner]).astype(guess.dtype) / pieces
    first, last = (bound[owner] for bound in run_bounds(samples.linked))

    def between(values: Array, **options: int) -> Array:
        at = lambda *place: interpolate(lambda k: samples.steps[k], values, *place, **options)  # noqa: E731
        return jax.vmap(at)(owner, fraction, first, last)

    us = between(samples.us) if input_mode == "smooth" else samples.us[owner]
    # A cut between segments costs one equation, and lets each be whitened exactly on its own.
    crosses = (jnp.arange(size) + 1) % SEGMENT_ROWS == 0
    linked = samples.linked[owner] & (jnp.arange(size) < ends[-1] - 1) & ~crosses
    steps = jnp.where(linked, samples.steps[owner] / pieces, 1)
    position, seen = ends - parts, ~jnp.isnan(samples.xs)

    def summed(values: Array) -> Array:
        nothing = jnp.zeros((size, seen.shape[1]), guess.dtype)
        return nothing.at[position].add(jnp.where(seen, values, 0), mode="drop")

    values = jnp.where(seen, samples.xs, 0)
    counts = summed(jnp.ones_like(values))
    means = summed(values) / jnp.maximum(counts, 1)
    scatter = summed((values - means.at[position].get(mode="clip")) ** 2)
    chain = Chain(between(guess, most_nodes=4), us, steps, linked)
    return Grid(chain, means, counts, scatter, position, input_mode)
