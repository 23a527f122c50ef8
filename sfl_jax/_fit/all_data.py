"""Refinement on data that was too large to tune on: a segment at a time, on every device."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Array

from .._estimators.grid import make_grid
from .._estimators.linearised import grid_windows
from .._filters import AbstractFilter, Tikhonov
from .._kernels import Points
from .._numerics.compiling import cold_program
from .._numerics.streaming import HostStack, fold, pieces_at_once
from .._numerics.trees import replace
from .._solvers import SEGMENT_ROWS, Expansion, LowRank
from .._solvers.basis import Basis, NormalEquations
from .._solvers.low_rank import LowRankSystem
from .._stencils import AbstractStencil
from .candidate import LEAST_OUTLIER, OUTLIER_DEVIATIONS, Candidate, pick_centres
from .layout import lay_out, segment_bounds, segment_samples, usual_parts
from .marginal import tilt_at, weight_slope
from .parts import Part
from .prior import Prior
from .recording import Recording
from .shapes import with_final_shapes, with_moved_shapes
from .step import Estimate

_MOST_PASSES = 6


class Tally(NamedTuple):
    """Sums over the segments."""

    nodes: Any
    lowered: Any
    outliers: Any
    equations: Any = None
    squared_move: Any = None


class _Pass(NamedTuple):
    """Attributes:
    limit: The largest miss that is not an outlier.
    is_first: Then the states are still rough guesses, so they only move.
    averages: Whether to average over the states; see `marginal`.
    """

    estimate: Estimate
    basis: Basis
    stencil: AbstractStencil
    input_mode: Any
    limit: np.ndarray
    is_first: np.ndarray
    averages: bool


def _on_segment(shared: _Pass, piece: Any) -> tuple[Any, Any]:
    """Move the states under the field, and sum the equations for a better one."""
    samples, guess, spikes, parts, states, distrust = piece
    grid = make_grid(samples, guess, parts, SEGMENT_ROWS, shared.input_mode)
    windows = grid_windows(grid, shared.stencil)
    suspected = jnp.zeros_like(distrust).at[grid.position].max(spikes**2, mode="drop")
    states = jnp.where(shared.is_first, grid.chain.xs, states)
    distrust = jnp.where(shared.is_first, suspected, distrust)
    estimate = replace(shared.estimate, states=states, distrust=distrust)
    slopes, slack = estimate.slopes_and_slack(windows)
    estimate = replace(estimate, slopes=slopes, slack=slack)
    local, _ = estimate.linearised(grid, windows)
    whiten = local.problem.whitener(shared.basis.coupled)

    def equations() -> NormalEquations:
        sums = replace(shared.basis.rows(local.problem), whiten=whiten).normal_equations()
        if not shared.averages:
            return sums
        tilt = tilt_at(estimate, grid, windows, whiten)
        slope = weight_slope(shared.basis, local.windows.nodes, tilt)
        return sums._replace(projected=sums.projected - slope)

    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(equations))
    sums = lax.cond(shared.is_first, lambda: nothing, equations)
    moved = local.smoothed(estimate.expansion(local.windows.nodes), whiten)
    misses = jnp.where(grid.counts > 0, grid.measured - moved, 0)
    distrust = jnp.where(jnp.abs(misses) > shared.limit, misses**2, 0)
    squares = jnp.sum(((moved - states) / estimate.spread) ** 2, where=grid.active[:, None])
    counts = parts.sum(), windows.lowered.sum(), jnp.count_nonzero(distrust), windows.count
    return (sums, Tally(*counts, squares)), (moved, distrust)


class AllData:
    """It keeps the states on the host between passes.

    Attributes:
        tally: Of the last pass.
    """

    def __init__(self, tuned: Candidate, recording: Recording, mesh: Any):
        self.recording, self.stencil, self.mesh = recording, tuned.layout.windows.stencil, mesh
        self.bounds = segment_bounds(recording, self.stencil)
        shape = (len(self.bounds) - 1, SEGMENT_ROWS, len(recording.spread))
        self.states = self.distrust = np.broadcast_to(0.0, shape)
        share, averages = agreed(np.array([tuned.noise_share, tuned.tilt is not None]), mesh)
        self.noise_share, self.averages = float(share), bool(averages)
        self.tally: Any = None
        some = np.random.default_rng(0).integers(len(recording.guess), size=SEGMENT_ROWS)
        self.typical = Points(recording.guess[some], recording.samples.us[some]), some >= 0

    def refined(self, tuned: Candidate, prior: Prior, solver: LowRank) -> Candidate:
        """With the tuned hyperparameters. The result keeps the few nodes it was tuned on."""
        estimate, centres = tuned.estimate, solver.centres
        if centres is None:
            centres = pick_centres(*self.typical, solver.rank, tuned.hyper.kernel)
        names = ("hyper", "baseline", "expansion")
        model = {name: getattr(estimate, name) for name in names} | {"centres": centres}
        model, part = agreed((model, np.asarray(tuned.part)), self.mesh)
        current = replace(tuned, part=Part(int(part))).changed(**model)
        self._sweep(current)
        for count in range(_MOST_PASSES):
            current = self.solved(with_moved_shapes(current, prior) if count else current, None)
            move = self.tally.squared_move / self.tally.equations / len(estimate.spread)
            if not np.sqrt(move) > self.noise_share / 5:
                break
        return with_final_shapes(current, prior)

    def solved(self, current: Candidate, filter: AbstractFilter | None) -> Candidate:
        basis, sums = self._sweep(current)
        penalty = current.estimate.penalty and current.estimate.penalty.placed(*self.typical)
        count = np.asarray(self.tally.equations, float)
        kernel, part = current.hyper.kernel, current.part
        expansion, posterior = _solved(basis, sums, count, penalty, kernel, part, filter)
        scored = current.scored._replace(posterior=posterior)
        return replace(current, scored=scored).changed(expansion=expansion)

    def laid_out(self, current: Candidate) -> Candidate:
        """On all the nodes at once, for a solver that cannot stream."""
        recording, states, distrust = self.recording, [], []
        for k, size in enumerate(np.diff(self.bounds)):
            parts = self._segment(k)[3][:size]
            states.append(self.states[k, np.cumsum(parts) - parts])
            distrust.append(self.distrust[k, np.cumsum(parts) - parts])
        parts = usual_parts(recording, self.stencil)
        layout = lay_out(recording, self.stencil, parts, np.concatenate(states))
        return current.on(layout, np.concatenate(distrust))

    def _segment(self, k: int) -> tuple[Any, ...]:
        samples = segment_samples(self.recording, self.stencil, *self.bounds[k : k + 2])
        return *samples, self.states[k], self.distrust[k]

    def _take(self, indices: np.ndarray) -> Any:
        return jax.tree.map(lambda *each: np.stack(each), *map(self._segment, indices))

    def _sweep(self, current: Candidate) -> tuple[Basis, NormalEquations]:
        current.tick()
        local = dict.fromkeys(("penalty", "slopes", "slack", "states", "distrust"))
        estimate = jax.device_get(replace(current.estimate, **local))
        basis = jax.device_get(_basis(replace(estimate, expansion=None), current.part))
        limit = max(OUTLIER_DEVIATIONS * self.noise_share, LEAST_OUTLIER) * estimate.spread
        is_first = np.asarray(self.tally is None)
        mode = self.recording.input_mode
        shared = _Pass(estimate, basis, self.stencil, mode, limit, is_first, self.averages)
        pieces = HostStack(len(self.states), self._take)
        at_once = pieces_at_once(SEGMENT_ROWS * basis.point_bytes())
        with jax.set_mesh(self.mesh):
            totals, (self.states, self.distrust) = fold(_on_segment, shared, pieces, at_once)
            sums, self.tally = jax.device_get(totals)
        return basis, sums


@cold_program
def _basis(estimate: Estimate, part: Part) -> Basis:
    return Basis.of(part.of(estimate.hyper.kernel), estimate.centres, estimate.units is None)


@cold_program
def _solved(
    basis: Basis,
    sums: NormalEquations,
    count: Array,
    penalty: Any,
    kernel: Any,
    part: Part,
    filter: AbstractFilter | None,
) -> tuple[Expansion, Any]:
    system = LowRankSystem.of_sums(basis, sums, count, penalty and penalty.summed_over(count))
    expansion, posterior, *_ = system.solve(filter or Tikhonov(1 / count))
    return part.in_whole(expansion, kernel), posterior


def agreed(tree: Any, mesh: Any) -> Any:
    """The first process's arrays. Each tunes on its own, and accelerators round unpredictably."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    arrays, rest = eqx.partition(jax.device_get(tree), eqx.is_array)
    shared = multihost_utils.broadcast_one_to_all(arrays)
    return eqx.combine(jax.tree.map(lambda new, old: new.astype(old.dtype), shared, arrays), rest)
