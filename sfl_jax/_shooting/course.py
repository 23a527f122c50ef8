"""Runs side by side, each cut into the steps of an integrator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._data import Trajectories
from .._numerics.compiling import cold_program
from .._numerics.lagrange import interpolate
from .._numerics.trees import Stored, is_traced
from .law import AbstractLaw

SHARES = (0.0, 0.5, 1.0)


class Course(eqx.Module):
    """At each node the outputs are measured, then any jump is made, then the step is taken.

    Attributes:
        steps: To the next node; zero between repeated times, and in padding.
        us: The inputs at the start, the middle and the end of the step.
        ys: NaN where nothing was measured.
        jumps: The number of the jump, or 0.
        position: The node of each sample of the data.
    """

    ts: Float[Stored, "*runs nodes"]
    steps: Float[Stored, "*runs nodes"]
    us: Float[Stored, "*runs nodes 3 m"]
    ys: Float[Stored, "*runs nodes k"]
    jumps: Int[Stored, "*runs nodes"]
    position: Int[Stored, "*runs time"] | None
    held: bool = eqx.field(static=True)

    def at_samples(self, values: Stored) -> Stored:
        """From `(runs, nodes, ...)` to `(runs, time, ...)`."""
        assert self.position is not None
        values = jnp.asarray(values) if is_traced((self, values)) else np.asarray(values)
        return values[np.arange(len(self.position))[:, None], self.position]


def make_course(data: Trajectories, law: AbstractLaw, least_nodes: int = 0) -> Course:
    """With a node for each sample and each jump, and any that are left over between them."""
    jumps = np.asarray(law.jump_times, float)
    nodes = max(least_nodes, data.present.shape[1] + len(jumps) + 1)
    # On the host these differences are taken in float64.
    jumps = jumps[None].astype(data.origin.dtype) - data.origin[:, None]
    begin = None if law.start_time is None else law.start_time - data.origin
    us = data.xs[..., :0] if data.us is None else data.us
    runs = (data.origin, data.elapsed, data.xs, us, data.present, jumps, begin)
    return _courses(runs, nodes, data.input_mode != "smooth")


@cold_program
def _courses(runs: tuple[Stored | None, ...], nodes: int, held: bool) -> Course:
    return jax.vmap(lambda run: _course(*run, nodes=nodes, held=held))(runs)


def _course(
    origin: Array,
    ts: Array,
    ys: Array,
    us: Array,
    present: Array,
    jumps: Array,
    begin: Array | None,
    *,
    nodes: int,
    held: bool,
) -> Course:
    order, count = jnp.argsort(~present, stable=True), jnp.maximum(present.sum(), 1)
    index = order[jnp.minimum(jnp.arange(len(ts)), count - 1)]
    ts, ys, us = ts[index].astype(ys.dtype), ys[order], us[index]
    begin = ts[0] if begin is None else begin.astype(ts.dtype)
    jumps = jumps.astype(ts.dtype)
    numbers = jnp.where((jumps >= begin) & (jumps < ts[-1]), 1 + jnp.arange(len(jumps)), 0)

    # The sort is stable, so a sample at the time of a jump comes before the jump.
    breaks = jnp.concatenate([begin[None], ts, jnp.clip(jumps, begin, ts[-1])])
    by_time = jnp.argsort(breaks, stable=True)
    breaks = breaks[by_time]
    gaps = jnp.diff(breaks, append=breaks[-1:])
    # Half of the spare nodes go by length. Sampling is often dense where the system is fast.
    weights = lax.stop_gradient(gaps)
    weights = jnp.where(gaps > 0, weights + jnp.mean(weights, where=gaps > 0), 0)
    shares = weights / jnp.where(weights.sum() > 0, weights.sum(), 1)
    parts = 1 + (shares * (nodes - len(breaks))).astype(int)
    firsts = jnp.cumsum(parts) - parts
    owner = jnp.searchsorted(firsts, jnp.arange(nodes), "right") - 1
    steps = (gaps / parts.astype(gaps.dtype))[owner]
    times = breaks[owner] + (jnp.arange(nodes) - firsts[owner]).astype(ts.dtype) * steps

    first_nodes = jnp.zeros_like(firsts).at[by_time].set(firsts)
    position, jump_nodes = first_nodes[1 : len(ts) + 1], first_nodes[len(ts) + 1 :]
    sample = jnp.maximum(jnp.searchsorted(position, jnp.arange(nodes), "right") - 1, 0)
    inputs = jnp.repeat(us[sample][:, None], len(SHARES), axis=1)
    if not held:
        spans = jnp.diff(ts, append=ts[-1:])

        def smooth_input(k: Array, t: Array) -> Array:
            fraction = jnp.clip((t - ts[k]) / jnp.where(spans[k] > 0, spans[k], 1), 0, 1)
            return interpolate(spans.__getitem__, us, k, fraction, 0, count - 1)

        places = times[:, None] + steps[:, None] * jnp.asarray(SHARES, ts.dtype)[None]
        inputs = jax.vmap(jax.vmap(smooth_input, (None, 0)))(sample, places)
    return Course(
        ts=origin.astype(ts.dtype) + times,
        steps=steps,
        us=inputs,
        ys=jnp.full((nodes, ys.shape[1]), jnp.nan, ys.dtype).at[position].set(ys),
        jumps=jnp.zeros(nodes, int).at[jump_nodes].set(numbers),
        position=jnp.zeros_like(position).at[order].set(position),
        held=held,
    )


def delayed_inputs(
    run: Course, taps: tuple[int, ...], delays: Array, before: Array
) -> Float[Array, "nodes 3 taps"]:
    ts = jnp.cumsum(run.steps) - run.steps

    def tapped(signal: Array, delay: Array, before: Array) -> Array:
        if not run.held:
            places = ts[:, None] + run.steps[:, None] * jnp.asarray(SHARES, ts.dtype)[None]
            return jnp.interp(places - delay, ts, signal, left=before)
        # The mean over each step moves smoothly with the delay, where a sample would jump.
        areas = jnp.cumsum(signal * run.steps) - signal * run.steps
        widths = jnp.where(run.steps > 0, run.steps, 1e-3 * run.steps.max())
        ends = jnp.stack([ts, ts + widths]) - delay
        first, last = jnp.interp(ends, ts, areas) + before * jnp.minimum(ends, 0)
        last += signal[-1] * (jnp.maximum(ends[1], ts[-1]) - jnp.maximum(ends[0], ts[-1]))
        return jnp.repeat(((last - first) / widths)[:, None], len(SHARES), axis=1)

    return jax.vmap(tapped, out_axes=-1)(run.us[:, 0, np.asarray(taps)].T, delays, before)


def rounded_nodes(nodes: int) -> int:
    """Up to one of four sizes in each octave, so that data of similar size shares compiled code."""
    grain = 1 << max(nodes.bit_length() - 3, 3)
    return -(-nodes // grain) * grain
