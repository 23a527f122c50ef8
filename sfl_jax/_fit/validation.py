"""Rollouts along the data, by which candidates are compared."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._engine.dynamics import Given
from .._engine.grid import Grid
from .._kernels import Points
from .._models import Field, Positivity
from .._numerics.compiling import cold_program, compiled
from .._numerics.lagrange import interpolate
from .._numerics.one_step import runge_kutta_step
from .._numerics.trees import replace
from .._windows import run_bounds
from .candidate import Candidate
from .layout import Layout
from .padding import padded_expansion
from .recording import run_numbers

_MOST_PIECES = 32
_HORIZON_TIMESCALES = 10
_LEAST_HORIZON_STEPS = 16
# A miss counts as at most this many spreads, so that one divergence does not hide the rest.
_WORST_MISS = 5.0


class Pieces(NamedTuple):
    """The first and last node of each rollout."""

    first: np.ndarray
    last: np.ndarray
    horizon: float


def make_pieces(layout: Layout, overlapping: bool = False) -> Pieces:
    """Stretches of about ten time scales. Overlapping ones make more of scarce data."""
    recording, chain = layout.recording, jax.device_get(layout.grid.chain)
    linked = chain.linked
    horizon = max(
        _HORIZON_TIMESCALES * recording.timescale, _LEAST_HORIZON_STEPS * recording.usual_step
    )
    ts = np.cumsum(chain.steps * linked) - chain.steps * linked
    runs = run_numbers(linked)
    starts, ends = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right") - 1
    span = np.maximum(ts[ends] - ts[starts], np.finfo(ts.dtype).tiny)
    part = np.floor((ts - ts[starts]) / span * np.maximum(np.round(span / horizon), 1) * (1 - 1e-9))
    breaks = np.flatnonzero((np.diff(runs, prepend=-1) != 0) | (np.diff(part, prepend=-1) != 0))
    first, last = breaks, np.append(breaks[1:], len(ts)) - 1
    first, last = first[last > first], last[last > first]
    if overlapping:  # Each starts at a sample, because the nodes between them are only guesses.
        wanted = np.concatenate([first + share * (last - first) // 6 for share in range(4)])
        first = layout.position[
            np.searchsorted(layout.position, wanted).clip(max=len(layout.position) - 1)
        ]
        last = np.tile(last, 4)
    kept = np.unique(np.linspace(0, len(first) - 1, _MOST_PIECES).round().astype(int))
    first, last = first[kept], last[kept]
    return Pieces(first, last, float(np.median(ts[last] - ts[first])))


def rollout_error(
    candidate: Candidate, pieces: Pieces, held_out: Layout | None = None, model: Field | None = None
) -> float:
    """The RMS gap from the trusted measurements, over the spread, of rollouts along `pieces`.

    They start from the candidate's own states, or on `held_out` data from the first guess. A
    finished `model` takes the place of the candidate's field.
    """
    grid, spread = (held_out or candidate.layout).grid, candidate.layout.recording.spread
    padding = (0, _MOST_PIECES - len(pieces.first))
    in_sample = held_out is None
    ends = np.pad(pieces.first, padding), np.pad(pieces.last, padding)
    if model is None:
        expansion = padded_expansion(candidate.expansion, candidate.prior)
        field = replace(candidate.problem.dynamics.given, expansion=expansion), None
    else:
        field = Given(model.known, model.baseline, model.expansion), model.positivity
    starts, trusted = grid.chain.xs, grid.counts > 0
    if in_sample:
        starts, trusted = candidate.states, trusted & ~candidate.outliers
    program = _for_candidates if model is None else _for_one_use
    misses, counts = program(*field, grid, trusted, spread, starts, *ends, _substeps(candidate))
    # Akaike's allowance for what the model has fitted of the noise.
    measured = float(np.sum(np.asarray(grid.counts) > 0))
    fitted = min(candidate.freedom / measured, 0.9) if in_sample else 0
    return float(np.sqrt(misses / max(float(counts), 1) * (1 + fitted) / (1 - fitted)))


def _substeps(candidate: Candidate) -> np.ndarray:
    """Per interval: enough to be stable, and for the integrator's error to stay below the noise."""
    slopes, chain = np.asarray(candidate.point.jacobians), candidate.layout.grid.chain
    longest = np.max(np.asarray(chain.steps) * np.asarray(chain.linked))
    fastest = np.sqrt(np.abs(np.einsum("pab,pba->p", slopes, slopes)).max())
    return np.asarray(1 + (candidate.noise_share < 1e-3 or not fastest * longest < 1))


def _misses(
    field: Given,
    positivity: Positivity | None,
    grid: Grid,
    trusted: Array,
    spread: Array,
    starts: Array,
    first: Array,
    last: Array,
    substeps: Array,
) -> Any:
    chain = grid.chain
    middle = following = chain.us
    if grid.input_mode == "smooth":

        def halfway(k: Array, first: Array, last: Array) -> Array:
            step = chain.steps.__getitem__
            return interpolate(step, chain.us, k, jnp.asarray(0.5), first, last, most_nodes=4)

        middle = jax.vmap(halfway)(jnp.arange(len(chain.us)), *run_bounds(chain.linked))
        following = jnp.roll(chain.us, -1, axis=0)

    def advance(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        xs, total, count = state
        node = jnp.minimum(first + k, last)

        def rate(s: Array, xs: Array) -> Array:
            """Per interval, at a share `s` of the way through it."""
            us = (1 - s) * ((1 - 2 * s) * chain.us[node] + 4 * s * middle[node])
            us += s * (2 * s - 1) * following[node]
            rates = field(Points(xs, us))
            return chain.steps[node, None] * (
                rates if positivity is None else positivity(xs, rates)
            )

        h = 1 / substeps.astype(xs.dtype)
        xs = lax.fori_loop(0, substeps, lambda j, xs: runge_kutta_step(rate, j * h, xs, h), xs)
        counted = trusted[node + 1] & (node < last)[:, None]
        miss = jnp.abs(xs - grid.measured[node + 1]) / spread[None]
        miss = jnp.where(miss < _WORST_MISS, miss, _WORST_MISS)
        return xs, total + jnp.sum(miss**2, where=counted), count + counted.sum()

    state = (starts[first], jnp.zeros((), starts.dtype), jnp.zeros((), int))
    return lax.fori_loop(0, jnp.max(last - first), advance, state)[1:]


_for_candidates, _for_one_use = compiled(_misses), cold_program(_misses)
