"""How many nodes each interval gets. Sizes come from a short list, so new data rarely compiles."""

from typing import Any, NamedTuple

import numpy as np

from .._estimators.grid import Grid, make_grid
from .._estimators.linearised import grid_windows
from .._numerics.trees import compiled
from .._solvers import SEGMENT_ROWS
from .._stencils import AbstractStencil, CentredAdams
from .._windows import Windows
from .recording import Recording, padded

# Hyperparameters are tuned on at most this many nodes.
TUNING_NODES = SEGMENT_ROWS
_LEAST_NODES = 256
_STEPS_PER_TIMESCALE = 4
_MOST_PARTS = 64


class Layout(NamedTuple):
    recording: Recording
    parts: np.ndarray
    grid: Grid
    windows: Windows

    @property
    def position(self) -> np.ndarray:
        """The node of each sample."""
        return np.cumsum(self.parts) - self.parts

    @property
    def size(self) -> int:
        return len(self.grid.measured)


def default_stencil(recording: Recording) -> AbstractStencil:
    if recording.input_mode != "held":
        return CentredAdams(6)
    # No window may span a switch, so a stencil of four nodes triples the work. Steps this short
    # make the trapezoid's own error negligible.
    return CentredAdams(2 if recording.usual_step < recording.timescale / 100 else 4)


def least_parts(recording: Recording, stencil: AbstractStencil) -> np.ndarray:
    """Enough that the stencil fits in every run, and between any two switches of a held input."""
    samples = recording.samples
    spans = samples.linked & (samples.steps > 0)
    joined = samples.linked.copy()
    if recording.input_mode == "held":
        joined &= (samples.us == np.roll(samples.us, -1, axis=0)).all(axis=1)
    stretch = np.cumsum(~joined) - ~joined
    intervals = np.maximum(np.bincount(stretch, spans), 1)[stretch]
    return np.where(spans, np.ceil((stencil.nodes - 1) / intervals), ~samples.linked).astype(int)


def _parts(recording: Recording, least: np.ndarray, density: Any) -> np.ndarray:
    """For `density` nodes per unit of time."""
    samples = recording.samples
    # The offset keeps rounding from splitting equal steps unequally.
    wanted = np.ceil(samples.linked * samples.steps * density - 1e-3)
    return np.maximum(least, np.minimum(wanted, _MOST_PARTS).astype(int))


def _rounded_size(nodes: int) -> int:
    size = _LEAST_NODES
    while size < nodes:
        size = 2 * size if size < 4 * SEGMENT_ROWS else size + (1 << size.bit_length() - 3)
    return size


def usual_parts(recording: Recording, stencil: AbstractStencil) -> np.ndarray:
    """Before anything is known of the field: short beside the time scale, and roughly even."""
    longest = min(recording.timescale / _STEPS_PER_TIMESCALE, 1.5 * recording.usual_step)
    return _parts(
        recording, least_parts(recording, stencil), 1 / max(longest, recording.usual_step / 8)
    )


def _filled(recording: Recording, stencil: AbstractStencil, density: Any, size: int) -> np.ndarray:
    """The finest parts, in proportion to `density`, that fit in `size` nodes."""
    least, low, high = least_parts(recording, stencil), 2.0**-20, 2.0**20
    for _ in range(40):
        middle = np.sqrt(low * high)
        fits = _parts(recording, least, middle * density).sum() <= size
        low, high = (middle, high) if fits else (low, middle)
    return _parts(recording, least, low * density * (1 - 1e-6))


def lay_out(
    recording: Recording,
    stencil: AbstractStencil,
    parts: np.ndarray,
    guess: np.ndarray,
    size: int = 0,
) -> Layout:
    size = size or _rounded_size(max(parts.sum(), len(parts)))
    extra = size - len(parts)
    grid, windows = _build(
        padded(recording.samples, size),
        np.pad(guess, ((0, extra), (0, 0)), mode="edge"),
        np.pad(parts, (0, extra)),
        stencil,
        recording.input_mode,
    )
    return Layout(recording, parts, grid, windows)


@compiled
def _build(samples: Any, guess: Any, parts: Any, stencil: Any, mode: Any) -> tuple[Grid, Windows]:
    grid = make_grid(samples, guess, parts, len(parts), mode)
    return grid, grid_windows(grid, stencil)


def first_layout(recording: Recording, stencil: AbstractStencil) -> Layout:
    """All the data if it fits in the tuning size, and otherwise evenly spread pieces of it."""
    parts = usual_parts(recording, stencil)
    nodes = int(np.maximum(parts, 1).sum())
    if nodes <= TUNING_NODES:
        size = min(_rounded_size(max(nodes, 2 * len(parts))), TUNING_NODES)
        parts = _filled(recording, stencil, 1 / recording.usual_step, size)
        return lay_out(recording, stencil, parts, recording.guess, size)
    if np.maximum(least_parts(recording, stencil), 1).sum() <= TUNING_NODES > nodes / 1.5:
        parts = _filled(recording, stencil, 1 / recording.usual_step, TUNING_NODES)
        return lay_out(recording, stencil, parts, recording.guess, TUNING_NODES)
    piece = np.cumsum(np.maximum(parts, 1)) // (TUNING_NODES // 16)
    for count in range(16, 0, -1):
        wanted = np.round((np.arange(count) + 0.5) / count * piece[-1])
        subset = recording.select(np.flatnonzero(np.isin(piece, wanted)))
        parts = usual_parts(subset, stencil)
        if np.maximum(parts, 1).sum() <= TUNING_NODES:
            return lay_out(subset, stencil, parts, subset.guess, TUNING_NODES)
    raise AssertionError("One piece always fits.")


def adapted_layout(
    layout: Layout, states: np.ndarray, slopes: np.ndarray, tolerance: float
) -> Layout:
    """Move the nodes to where the field changes fast, and add more if truncation calls for them.

    A stencil of order `p` errs by about `C (ω h)^p` of the signal, where `ω` is the local rate.
    """
    recording, stencil, chain = layout.recording, layout.windows.stencil, layout.grid.chain
    slopes = slopes[layout.windows.nodes_per_sample - 1 :: layout.windows.nodes_per_sample]
    slopes = slopes * recording.spread / recording.spread[:, None]
    change = np.linalg.norm(np.roll(slopes, -1, axis=0) - slopes, axis=(1, 2)) / np.asarray(
        chain.steps
    )
    rate = np.abs(np.linalg.eigvals(slopes)).max(axis=1) + np.sqrt(
        change * np.asarray(chain.linked)
    )
    rate = np.maximum(
        np.maximum.reduceat(rate[: layout.parts.sum()], layout.position), 1 / recording.timescale
    )
    constant = max(
        abs(
            float(
                compiled(type(stencil).error_constant)(
                    stencil, np.arange(stencil.nodes, dtype=float)
                )
            )
        ),
        1e-3,
    )
    density = rate * (constant / tolerance) ** (1 / stencil.order)
    wanted = _parts(recording, least_parts(recording, stencil), density).sum()
    size = min(max(_rounded_size(int(wanted / 1.5)), layout.size), TUNING_NODES)
    parts = _filled(recording, stencil, density, size)
    return lay_out(recording, stencil, parts, states[layout.position], size)
