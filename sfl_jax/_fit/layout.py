"""How many nodes each interval gets. Sizes come from a short list, so new data rarely compiles."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._engine.grid import Grid, make_grid
from .._engine.problem import Segment
from .._kernels import Points
from .._numerics.compiling import cold_program
from .._solvers import SEGMENT_ROWS
from .._stencils import AbstractStencil, CentredAdams
from .._windows import Windows
from .recording import Recording, padded, run_numbers

# Equations times squared weights in one tuning step. Past this, a part of the data is used.
_TUNING_WORK = 3e9
_PIECES = 8
_LEAST_NODES = 256
_STEPS_PER_TIMESCALE = 4
_MOST_PARTS = 64


class Layout(NamedTuple):
    recording: Recording
    parts: np.ndarray
    segment: Segment

    @property
    def grid(self) -> Grid:
        return self.segment.grid

    @property
    def windows(self) -> Windows:
        return self.segment.windows

    @property
    def position(self) -> np.ndarray:
        """The node of each sample."""
        return np.cumsum(self.parts) - self.parts

    @property
    def size(self) -> int:
        return len(self.grid.measured)

    def nodes(self, states: Any) -> tuple[Points, np.ndarray]:
        """At these states, and which of them belong to an equation."""
        windows = jax.device_get(self.windows)
        x = np.repeat(np.asarray(states), windows.nodes_per_sample, axis=0)
        return Points(x, windows.nodes.u), windows.used


def default_stencil(recording: Recording) -> AbstractStencil:
    if recording.input_mode != "held":
        return CentredAdams(6)
    # No window may span a switch, so a stencil of four nodes triples the work. The trapezoid
    # errs by a twelfth of the squared step over the time scale, which may be far below the noise.
    noise = np.min((recording.roughness / recording.spread)[: recording.measured])
    is_fine = (recording.usual_step / recording.timescale) ** 2 < max(noise / 4, 1e-4)
    return CentredAdams(2 if is_fine else 4)


def least_parts(recording: Recording, stencil: AbstractStencil) -> np.ndarray:
    """Enough that the stencil fits in every run, and between any two switches of a held input."""
    samples = recording.samples
    spans = samples.linked & (samples.steps > 0)
    joined = samples.linked.copy()
    if recording.input_mode == "held":
        joined &= (samples.us == np.roll(samples.us, -1, axis=0)).all(axis=1)
    stretch = run_numbers(joined)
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


def _usual_density(recording: Recording) -> Any:
    """Before anything is known of the field: short beside the time scale, and roughly even."""
    if recording.decays.any():  # The fast motion has died out by the time the steps are long.
        return 1 / recording.paces
    longest = min(recording.timescale / _STEPS_PER_TIMESCALE, 1.5 * recording.usual_step)
    return 1 / max(longest, recording.usual_step / 8)


def usual_parts(recording: Recording, stencil: AbstractStencil) -> np.ndarray:
    return _parts(recording, least_parts(recording, stencil), _usual_density(recording))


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
    segment = _build(
        padded(recording.samples, size),
        np.pad(guess, ((0, extra), (0, 0)), mode="edge"),
        np.pad(parts, (0, extra)),
        stencil,
        recording.input_mode,
    )
    return Layout(recording, parts, jax.device_get(segment))


@cold_program
def _build(samples: Any, guess: Any, parts: Any, stencil: Any, mode: Any) -> Segment:
    return Segment.of(make_grid(samples, guess, parts, len(parts), mode), stencil)


def segment_bounds(recording: Recording, stencil: AbstractStencil) -> np.ndarray:
    """The samples at which to cut all the data, so that the nodes of each part fit in a segment."""
    parts = np.maximum(usual_parts(recording, stencil), 1)
    # A part can overrun its share by one interval, and a cut can leave a run that needs more.
    room = SEGMENT_ROWS - parts.max() - 2 * stencil.nodes
    ends = np.cumsum(parts)
    return np.append(np.searchsorted(ends, np.arange(0, ends[-1], room), "right"), len(parts))


def segment_samples(
    recording: Recording, stencil: AbstractStencil, start: int, end: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The samples, first guess and parts, each padded to a segment's rows."""
    subset, extra = recording.select(np.arange(start, end)), (0, SEGMENT_ROWS - (end - start))
    return (
        padded(subset.samples, SEGMENT_ROWS),
        np.pad(subset.guess, (extra, (0, 0)), mode="edge"),
        np.pad(usual_parts(subset, stencil), extra),
    )


def tuning_size(states: int, weights: int) -> int:
    """The most nodes on which to tune, if each state's equations involve this many weights."""
    size = SEGMENT_ROWS
    while size > 4 * _LEAST_NODES and size * states * weights**2 > _TUNING_WORK:
        size //= 2
    return size


def first_layout(recording: Recording, stencil: AbstractStencil, most: int) -> Layout:
    """All the data if it fits in `most` nodes, and otherwise evenly spread pieces of it."""
    parts = np.maximum(usual_parts(recording, stencil), 1)
    if np.maximum(least_parts(recording, stencil), 1).sum() <= most > parts.sum() / 1.5:
        size = min(_rounded_size(max(parts.sum(), 3 * len(parts) // 2)), most)
        parts = _filled(recording, stencil, 1 / recording.paces, size)
        return lay_out(recording, stencil, parts, recording.guess, size)
    # A piece can overrun its share by one interval.
    piece = np.cumsum(parts) // (most // _PIECES - parts.max() + 1)
    wanted = np.round((np.arange(_PIECES) + 0.5) / _PIECES * piece[-1] - 0.5)
    subset = recording.select(np.flatnonzero(np.isin(piece, wanted)))
    parts = _parts(subset, least_parts(subset, stencil), _usual_density(subset))
    if parts.sum() > most:  # Cutting left runs so short that they need extra nodes.
        subset = subset.select(np.flatnonzero(np.cumsum(parts) <= most - stencil.nodes))
        parts = np.where(subset.samples.linked, parts[: len(subset.guess)], 1)
    return lay_out(subset, stencil, parts, subset.guess, most)


def adapted_layout(
    layout: Layout, states: np.ndarray, slopes: np.ndarray, tolerance: float, most: int
) -> Layout:
    """Move the nodes to where the field changes fast, and add more if truncation calls for them.

    A stencil of order `p` errs by about `C (ω h)^p` of the signal, where `ω` is the local rate.
    If that is within `tolerance` already, the layout is kept.
    """
    recording, stencil = layout.recording, layout.windows.stencil
    if recording.decays.any():  # Its fast modes are at rest, so they cause no truncation.
        return layout
    constant = max(abs(float(_uniform_error_constant(stencil))), 1e-3)
    density = _local_rates(layout, slopes) * (constant / tolerance) ** (1 / stencil.order)
    lengths = recording.samples.linked * recording.samples.steps / np.maximum(layout.parts, 1)
    if np.mean((density * lengths) ** (2 * stencil.order)) < 1:
        return layout
    wanted = _parts(recording, least_parts(recording, stencil), density).sum()
    size = min(max(_rounded_size(int(wanted / 1.5)), layout.size), most)
    parts = _filled(recording, stencil, density, size)
    return lay_out(recording, stencil, parts, states[layout.position], size)


@cold_program
def _uniform_error_constant(stencil: AbstractStencil) -> Any:
    return stencil.error_constant(np.arange(stencil.nodes))


def _local_rates(layout: Layout, slopes: np.ndarray) -> np.ndarray:
    """For each sample's interval, from the size of the Jacobian and how fast it changes."""
    recording, chain = layout.recording, jax.device_get(layout.grid.chain)
    stride = layout.windows.nodes_per_sample
    slopes = slopes[stride - 1 :: stride] * recording.spread / recording.spread[:, None]
    change = np.linalg.norm(np.roll(slopes, -1, axis=0) - slopes, axis=(1, 2))
    rates = np.abs(np.linalg.eigvals(slopes)).max(axis=1)
    rates += np.sqrt(change * chain.linked / chain.steps)
    fastest = np.maximum.reduceat(rates[: layout.parts.sum()], layout.position)
    return np.maximum(fastest, 1 / recording.timescale)
