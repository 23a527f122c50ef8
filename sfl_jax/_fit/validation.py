"""Rollouts along the data, by which candidates are compared."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._engine.dynamics import Given
from .._engine.grid import Grid
from .._judging.replay import Replay
from .._kernels import Points
from .._models import Field, Positivity
from .._numerics.compiling import compiled
from .._numerics.lagrange import interpolate
from .._numerics.one_step import rosenbrock_step, runge_kutta_step
from .._numerics.trees import Stored, replace
from .._windows import run_bounds
from .candidate import Candidate
from .contest import pieces_of
from .layout import Layout
from .padding import padded_expansion
from .recording import run_numbers

_MOST_PIECES = 32
_HORIZON_TIMESCALES = 10
_LEAST_HORIZON_STEPS = 16
# A rollout is predictable while errors grow e-fold at most this often.
_PREDICTABLE_FOLDS, _MOST_HORIZON_STEPS = 4.0, 1024


class Pieces(NamedTuple):
    """The first and last node of each rollout."""

    first: np.ndarray
    last: np.ndarray
    horizon: float


def make_pieces(layout: Layout, horizon: float = 0.0) -> Pieces:
    """Stretches of at least ten time scales."""
    recording, chain = layout.recording, jax.device_get(layout.grid.chain)
    linked, least = chain.linked, _LEAST_HORIZON_STEPS * np.max(recording.paces)
    horizon = max(_HORIZON_TIMESCALES * recording.timescale, least, horizon)
    ts = np.cumsum(chain.steps * linked) - chain.steps * linked
    runs = run_numbers(linked)
    starts, ends = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right") - 1
    span = np.maximum(ts[ends] - ts[starts], np.finfo(ts.dtype).tiny)
    part = np.floor((ts - ts[starts]) / span * np.maximum(np.round(span / horizon), 1) * (1 - 1e-9))
    breaks = np.flatnonzero((np.diff(runs, prepend=-1) != 0) | (np.diff(part, prepend=-1) != 0))
    first, last = breaks, np.append(breaks[1:], len(ts)) - 1
    first, last = first[last > first], last[last > first]
    kept = np.unique(np.linspace(0, len(first) - 1, _MOST_PIECES).round().astype(int))
    first, last = first[kept], last[kept]
    return Pieces(first, last, float(np.median(ts[last] - ts[first])))


def stretches(layout: Layout, is_wanted: np.ndarray) -> Pieces:
    """The usual pieces, each cut down to the wanted samples in it."""
    first, last, horizon = make_pieces(layout)
    nodes = layout.position[is_wanted]
    first = np.append(nodes, layout.size)[np.searchsorted(nodes, first)]
    is_inside = first < last
    return (
        Pieces(first[is_inside], last[is_inside], horizon)
        if is_inside.any()
        else make_pieces(layout)
    )


def predictable_pieces(candidate: Candidate) -> Pieces:
    """Whole runs, unless errors would grow too much along them."""
    layout = candidate.layout
    slopes = np.asarray(candidate.point.jacobians)[layout.nodes(candidate.states)[1]]
    rates = np.linalg.eigvals(np.nan_to_num(slopes[:: len(slopes) // 128 + 1])).real.max(axis=1)
    longest = _MOST_HORIZON_STEPS * np.max(layout.recording.paces)
    growth = max(float(rates.mean()), _PREDICTABLE_FOLDS / longest)
    return make_pieces(layout, _PREDICTABLE_FOLDS / growth)


def replayed(candidate: Candidate, pieces: Pieces, model: Field | None = None) -> Replay:
    """Rollouts along `pieces` from the candidate's own states, beside the trusted measurements.

    A finished `model` takes the place of the candidate's field.
    """
    layout, padding = candidate.layout, (0, _MOST_PIECES - len(pieces.first))
    ends = np.pad(pieces.first, padding), np.pad(pieces.last, padding)
    if model is None:
        expansion = padded_expansion(candidate.expansion, candidate.prior)
        field = replace(candidate.problem.dynamics.given, expansion=expansion), None
    else:
        field = Given(model.known, model.baseline, model.expansion), model.positivity
    method = _substeps(candidate), bool(layout.recording.decays.any())
    paths = np.asarray(_paths(*field, layout.grid, candidate.states, *ends, *method))

    recording, position = layout.recording, layout.position
    first, end = (
        np.searchsorted(position, pieces.first),
        np.searchsorted(position, pieces.last, "right"),
    )
    first, end = first[end > first], end[end > first]
    trusted = np.where(candidate.outliers[position], np.nan, recording.samples.xs)
    data = pieces_of(recording._replace(samples=replace(recording.samples, xs=trusted)), first, end)
    samples = np.minimum(first[:, None] + np.arange(data.present.shape[1]), len(position) - 1)
    return Replay(data, paths[position[samples], : recording.measured], np.ones_like(first))


def rollout_error(candidate: Candidate, pieces: Pieces, model: Field | None = None) -> float:
    """The RMS miss over the spread, with Akaike's allowance for what was fitted of the noise."""
    replay, recording = replayed(candidate, pieces, model), candidate.layout.recording
    misses = replay.misses(recording.spread[: recording.measured])
    fitted = min(candidate.freedom / np.count_nonzero(candidate.layout.grid.counts), 0.9)
    return float(
        np.sqrt(np.sum(misses**2) / max(replay.is_scored.sum(), 1) * (1 + fitted) / (1 - fitted))
    )


def _substeps(candidate: Candidate) -> np.ndarray:
    """Per interval: enough to be stable, and for the integrator's error to stay below the noise."""
    slopes, chain = np.asarray(candidate.point.jacobians), candidate.layout.grid.chain
    longest = np.max(np.asarray(chain.steps) * np.asarray(chain.linked))
    fastest = np.sqrt(np.abs(np.einsum("pab,pba->p", slopes, slopes)).max())
    return np.asarray(1 + (candidate.noise_share < 1e-3 or not fastest * longest < 1))


@compiled
def _paths(
    field: Given,
    positivity: Positivity | None,
    grid: Grid,
    starts: Stored,
    first: Stored,
    last: Stored,
    substeps: Stored,
    is_stiff: bool,
) -> Any:
    chain = grid.chain
    middle = following = chain.us
    if grid.input_mode == "smooth":

        def halfway(k: Array, first: Array, last: Array) -> Array:
            step = chain.steps.__getitem__
            return interpolate(step, chain.us, k, jnp.asarray(0.5), first, last, most_nodes=4)

        middle = jax.vmap(halfway)(jnp.arange(len(chain.us)), *run_bounds(chain.linked))
        following = jnp.roll(chain.us, -1, axis=0)

    def across(node: Array, x: Array) -> Array:
        def rate(s: Array, x: Array) -> Array:
            """Per interval, at a share `s` of the way through it."""
            u = (1 - s) * ((1 - 2 * s) * chain.us[node] + 4 * s * middle[node])
            u += s * (2 * s - 1) * following[node]
            rates = field(Points(x[None], u[None]))
            return (
                chain.steps[node] * (rates if positivity is None else positivity(x[None], rates))[0]
            )

        h, step = 1 / substeps.astype(x.dtype), rosenbrock_step if is_stiff else runge_kutta_step
        return lax.fori_loop(0, substeps, lambda j, x: step(rate, j * h, x, h), x)

    def advance(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        node = jnp.minimum(first + k, last)
        xs = jax.vmap(across)(node, state[0])
        return xs, state[1].at[jnp.where(node < last, node + 1, len(starts))].set(xs, mode="drop")

    return lax.fori_loop(0, jnp.max(last - first), advance, (starts[first], starts))[1]
