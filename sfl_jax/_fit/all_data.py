"""Refinement on data that was too large to tune on: a segment at a time, on every device."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from .._data import InputMode
from .._engine.grid import States, make_grid
from .._engine.measurements import outliers
from .._engine.problem import Problem, Segment, State
from .._engine.step import Step, step
from .._filters import AbstractFilter
from .._kernels import Points
from .._numerics.compiling import cold_program
from .._numerics.streaming import HostStack, fold, zipped
from .._numerics.trees import Stored, replace
from .._solvers import SEGMENT_ROWS, LowRank
from .._solvers.low_rank import LowRankSystem
from .._stencils import AbstractStencil
from .._windows import Chain
from .candidate import Candidate, pick_centres
from .layout import lay_out, segment_bounds, segment_samples, usual_parts
from .recording import Recording
from .shape_fitting import moved_parameters, with_final_parameters

_MOST_PASSES = 6
_solved = cold_program(LowRankSystem.solve)


class Tally(NamedTuple):
    nodes: Any
    lowered: Any
    outliers: Any


class _Samples(eqx.Module):
    """What the host sends of a segment, which is much less than the segment itself."""

    samples: Chain
    guess: Stored
    parts: Stored
    stencil: AbstractStencil
    input_mode: InputMode | None = eqx.field(static=True)

    def built(self) -> Segment:
        grid = make_grid(self.samples, self.guess, self.parts, SEGMENT_ROWS, self.input_mode)
        return Segment.of(grid, self.stencil)


def _surveyed(problem: Problem, piece: tuple[_Samples, States]) -> tuple[Tally, States]:
    """Counts for the report, and the first guess of the states."""
    segment = piece[0].built()
    far = outliers(problem, segment.grid, piece[1])
    counts = piece[0].parts.sum(), segment.windows.lowered.sum(), jnp.count_nonzero(far)
    return Tally(*counts), segment.grid.chain.xs


class AllData:
    """It keeps the states on the host between passes."""

    def __init__(self, tuned: Candidate, recording: Recording, mesh: Any):
        self.recording, self.stencil, self.mesh = recording, tuned.layout.windows.stencil, mesh
        self.bounds = segment_bounds(recording, self.stencil)
        self.segments = HostStack(len(self.bounds) - 1, self._take)
        shape = (self.segments.length, SEGMENT_ROWS, len(recording.spread))
        self.states = np.broadcast_to(0.0, shape)
        self.states = self.survey(tuned)[1]

    def refined(self, tuned: Candidate, solver: LowRank) -> Candidate:
        """With the tuned hyperparameters. The result keeps the few nodes it was tuned on."""
        recording, centres = self.recording, solver.centres
        some = np.random.default_rng(0).integers(len(recording.guess), size=SEGMENT_ROWS)
        typical = Points(recording.guess[some], recording.samples.us[some]), some >= 0
        current = tuned
        if not tuned.hyper.kernel.is_finite(recording.guess.shape[1], typical[0].u.shape[1]):
            centres = centres or pick_centres(*typical, solver.rank, tuned.hyper.kernel)
            current = tuned.with_dynamics(centres=centres).restarted(tuned.point)
        start = current = self._agreed(current)
        guess, shares = self.states, []
        for count in range(_MOST_PASSES):
            if count and (moved := moved_parameters(current)) is not None:
                current = self._agreed(moved.restarted(tuned.point))
            current, result = self._step(current)
            if not result.move > current.noise_share / 5:
                break
            shares.append(result.share)
        if len(shares) == _MOST_PASSES and shares[0] < 1:
            # The guess is too far from any long path of a sensitive field, and has dragged it off.
            self.states, current = guess, start
            self._step(self._agreed(start.loosened()))
        return with_final_parameters(current)

    def filtered(self, current: Candidate, filter: AbstractFilter) -> Candidate:
        system = self._step(current)[1].system
        assert system is not None
        solution = _solved(system, filter)
        return replace(current, expansion=solution.expansion, posterior=solution.posterior)

    def laid_out(self, current: Candidate) -> Candidate:
        """On all the nodes at once, for a solver that cannot stream."""
        recording, states = self.recording, []
        for k, size in enumerate(np.diff(self.bounds)):
            parts = self._segment(k).parts[:size]
            states.append(self.states[k, np.cumsum(parts) - parts])
        parts = usual_parts(recording, self.stencil)
        return current.on(lay_out(recording, self.stencil, parts, np.concatenate(states)))

    def survey(self, current: Candidate) -> tuple[Tally, np.ndarray]:
        problem = jax.device_get(replace(current.problem, dynamics=None, penalty=None))
        with jax.set_mesh(self.mesh):
            return jax.device_get(fold(_surveyed, problem, zipped(self.segments, self.states)))

    def _agreed(self, current: Candidate) -> Candidate:
        problem, weights = agreed((current.problem, current.weights), self.mesh)
        return replace(current, problem=problem, weights=weights)

    def _segment(self, k: int) -> _Samples:
        samples = segment_samples(self.recording, self.stencil, *self.bounds[k : k + 2])
        return _Samples(*samples, self.stencil, self.recording.input_mode)

    def _take(self, indices: np.ndarray) -> _Samples:
        return jax.tree.map(lambda *each: np.stack(each), *map(self._segment, indices))

    def _step(self, current: Candidate) -> tuple[Candidate, Step]:
        current.tick()
        problem, weights = jax.device_get((current.problem, current.weights))
        state = State(self.states, weights)
        with jax.set_mesh(self.mesh):
            result = step(problem, self.segments, state, averages=True)
            result = jax.device_get(result)
        self.states, weights = result.state
        changes = {"expansion": result.expansion, "posterior": result.posterior}
        return replace(current, weights=weights, **changes), result


def agreed(tree: Any, mesh: Any) -> Any:
    """The first process's arrays. Each tunes on its own, and accelerators round unpredictably."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    arrays, rest = eqx.partition(jax.device_get(tree), eqx.is_array)
    shared = multihost_utils.broadcast_one_to_all(arrays)
    return eqx.combine(jax.tree.map(lambda new, old: new.astype(old.dtype), shared, arrays), rest)
