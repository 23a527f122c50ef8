"""The data on the host: its samples, its scales, and a first guess of the unmeasured states."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.ndimage import median_filter
from scipy.signal import lfilter

from .._data import InputMode, Trajectories
from .._engine.grid import fill_gaps
from .._kernels import Points, Scales
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .._windows import Chain

# A step is left unbridged if it exceeds this many of the steps around it, and time scales.
_GAP_STEPS = 12
_GAP_TIMESCALES = 2
# Rates are also measured apart in each band of steps that spans this factor. A state that is faster
# than its average by the same factor in one of them is stiff.
_BAND, _LEAST_BAND_SAMPLES = 100.0, 8
_SCALE_SAMPLE = 1024
_SMALL_QUANTILE = 0.05
_SAMPLES_AT_ONCE = 2**16
_fill_gaps = cold_program(fill_gaps)


class Recording(NamedTuple):
    """Attributes:
    samples: NumPy arrays, with NaN for what was not measured.
    guess: Every state at every sample.
    roughness: An upper estimate of each state's measurement noise.
    relative_roughness: The same as a share of the value, among the largest values.
    least_size: About the smallest values that each state takes.
    followed: Whether each state is measured more than once in any run.
    timescale: How long the fastest state takes to move by its spread.
    decays: For each stiff state, a guess of the rate at which it settles; otherwise zero.
    measured: How many leading states the data has columns for.
    hidden: How many last states are neither measured nor derivatives.
    """

    samples: Any
    guess: np.ndarray
    roughness: np.ndarray
    relative_roughness: np.ndarray
    least_size: np.ndarray
    followed: np.ndarray
    scales: Scales
    timescale: float
    decays: np.ndarray
    usual_step: float
    measured: int
    hidden: int
    gaps: int
    input_mode: InputMode | None

    @property
    def spread(self) -> np.ndarray:
        return self.scales.spread[: self.guess.shape[1]]

    @property
    def centre(self) -> np.ndarray:
        return self.scales.centre[: self.guess.shape[1]]

    @property
    def runs(self) -> np.ndarray:
        return run_numbers(self.samples.linked)

    @property
    def paces(self) -> np.ndarray | float:
        """The step that counts as usual around each sample. Stiff data has no single one."""
        if not self.decays.any():
            return self.usual_step
        linked = self.samples.linked & (self.samples.steps > 0)
        return np.where(linked, _nearby_steps(self.samples.steps, linked), self.usual_step)

    def select(self, index: np.ndarray) -> "Recording":
        samples = jax.tree.map(lambda values: values[index], self.samples)
        linked = samples.linked & (np.diff(index, append=-1) == 1)
        return self._replace(
            samples=replace(samples, linked=linked),
            guess=self.guess[index],
        )


def run_numbers(linked: np.ndarray) -> np.ndarray:
    return np.cumsum(~linked) - ~linked


def padded(samples: Any, size: int) -> Any:
    extra = size - len(samples.xs)
    return Chain(
        np.pad(samples.xs, ((0, extra), (0, 0)), constant_values=np.nan),
        np.pad(samples.us, ((0, extra), (0, 0)), mode="edge"),
        np.pad(samples.steps, (0, extra), constant_values=1),
        np.pad(samples.linked, (0, extra)),
    )


def filled(samples: Any, xs: np.ndarray) -> np.ndarray:
    """`xs`, one row per sample, with its gaps interpolated."""
    if not np.isnan(xs).any():
        return xs
    size = min(max(1024, 1 << len(xs).bit_length()), _SAMPLES_AT_ONCE)
    samples, means, parts = replace(samples, xs=xs), np.nanmean(xs, axis=0)[None], []
    for start in range(0, len(xs), size):
        part = jax.tree.map(lambda values, start=start: values[start : start + size], samples)
        linked = np.append(part.linked[:-1], False)
        parts.append(np.asarray(_fill_gaps(padded(replace(part, linked=linked), size), means)))
    return np.concatenate(parts)[: len(xs)]


def record(data: Trajectories, order: int, hidden: int, affine: bool) -> Recording:
    present = np.asarray(data.present)
    ts, xs = np.asarray(data.elapsed, float)[present], np.asarray(data.xs, float)[present]
    us = xs[:, :0] if data.us is None else np.asarray(data.us, float)[present]
    linked = np.diff(np.nonzero(present)[0], append=-1) == 0
    steps = np.where(linked, np.diff(ts, append=0), 1)
    _require_enough(xs, linked & (steps > 0), data.state_names)
    usual_step = float(np.median(steps[linked & (steps > 0)]))
    close = linked & (steps <= _GAP_STEPS * np.maximum(usual_step, _nearby_steps(steps, linked)))
    clock = _Clock(np.cumsum(steps * close) - steps * close, run_numbers(close))

    spikes = np.stack([_far_outliers(column, clock.runs) for column in xs.T], axis=1)
    spikes += np.stack([_lone_spikes(c, clock) for c in np.where(spikes > 0, np.nan, xs).T], axis=1)
    tidy = np.where(spikes > 0, np.nan, xs)
    samples = Chain(xs, us, steps, linked)
    guess = filled(samples, tidy)
    columns, guesses = list(tidy.T), list(guess.T)
    for k in range((order - 1) * xs.shape[1]):
        guesses.append(clock.derivative(guesses[k], clock.motion(columns[k])[2]))
        columns.append(guesses[-1])
    roughness, rates, _ = np.array([clock.motion(column) for column in columns]).T
    spread = _spread(np.stack(columns, axis=1))
    fastest = np.array(list(map(clock.fastest_rate, columns, roughness)))
    is_stiff = fastest > _BAND * rates
    rates = np.where(is_stiff, fastest, rates)
    moving = rates > 0
    # A state that is known only at the start, as a dose is, may move by its whole size.
    sizes = np.sqrt(np.nanmean(np.stack(columns, axis=1) ** 2, axis=0))
    is_start = np.array([not clock.is_followed(column) for column in columns])
    spread = np.where(is_start, np.maximum(spread, sizes), spread)
    timescale = float(np.min(spread[moving] / rates[moving], initial=clock.ts[-1] + usual_step))
    for k in range(hidden):
        drivers = [*us.T, *guesses[: xs.shape[1]]]
        lag = timescale * 2.0 ** (k // len(drivers)) / 2
        guesses.append(clock.low_pass(drivers[k % len(drivers)], lag / usual_step))
    guess = np.stack(guesses, axis=1)
    spread = np.append(spread, _spread(np.column_stack([guess[:, len(spread) :], us])))
    states = guess.shape[1]
    rates = np.where(is_start, spread[: len(rates)] / timescale, rates)
    rates = np.append(rates, spread[len(rates) : states] / timescale)

    gap = linked & ~close & (steps > _GAP_TIMESCALES * timescale)
    unmeasured = ((0, 0), (0, states - xs.shape[1]))
    typical = np.linspace(0, len(xs) - 1, _SCALE_SAMPLE).astype(int)
    return Recording(
        samples=Chain(np.pad(xs, unmeasured, constant_values=np.nan), us, steps, linked & ~gap),
        guess=guess,
        roughness=np.pad(roughness[: xs.shape[1]], unmeasured[1]),
        relative_roughness=np.pad([clock.relative_roughness(c) for c in tidy.T], unmeasured[1]),
        least_size=np.array([_least_size(column) for column in guess.T]),
        followed=np.pad(~is_start[: xs.shape[1]], unmeasured[1]),
        scales=Scales(
            centre=np.append(guess.mean(axis=0), us.mean(axis=0)),
            spread=spread,
            amplitude=np.maximum(rates, 1e-3 * spread[:states] / timescale),
            sample=Points(guess[typical], us[typical]),
            affine=affine,
        ),
        timescale=timescale,
        decays=np.pad(is_stiff, (0, hidden)) * rates / spread[:states],
        usual_step=usual_step,
        measured=xs.shape[1],
        hidden=hidden,
        gaps=int(gap.sum()),
        input_mode=data.input_mode,
    )


def _nearby_steps(steps: np.ndarray, linked: np.ndarray) -> np.ndarray:
    """The median of the few steps around each. On a logarithmic grid, no step is usual."""
    nearby = np.zeros_like(steps)
    nearby[linked] = median_filter(steps[linked], 5, mode="mirror")
    return nearby


def _require_enough(xs: np.ndarray, intervals: np.ndarray, names: tuple[str, ...]) -> None:
    if intervals.sum() < 3:
        raise ValueError(
            f"Too few samples: `fit` needs at least 3 steps between distinct times, and the data "
            f"has {intervals.sum()}."
        )
    for name, count in zip(names, (~np.isnan(xs)).sum(axis=0), strict=True):
        if count < 2:
            raise ValueError(
                f"Too few samples: {name} is measured {count} times. Leave that column out, and "
                "use `hidden=` or `order=2` for states that were not measured."
            )


def _spread(columns: np.ndarray) -> np.ndarray:
    """The standard deviation, or for a constant column its size."""
    deviation, size = np.nanstd(columns, axis=0), np.nanmax(np.abs(columns), axis=0)
    return np.where(deviation > 1e-12 * size, deviation, np.where(size > 0, size, 1))


def _least_size(column: np.ndarray) -> float:
    """Exact zeros, as of a species that a run lacks, say nothing of how finely it is measured."""
    sizes = np.abs(column[column != 0])
    return float(np.quantile(sizes, _SMALL_QUANTILE)) if len(sizes) else 0.0


def _far_outliers(column: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Lone values far outside the range of the rest, which would spoil every scale."""
    seen = np.flatnonzero(~np.isnan(column))
    values = column[seen]
    low, high = np.quantile(values, [0.03, 0.97])
    from_neighbours = np.abs(values - median_filter(values, 5, mode="mirror"))
    outside = np.maximum(low - values, values - high) > high - low
    # A run may well start far from where it spends its time.
    limit = np.where(np.diff(runs[seen], prepend=-1) != 0, 20, 1.5) * (high - low)
    sizes = np.zeros_like(column)
    sizes[seen] = np.where(outside & (from_neighbours > limit) & (high > low), from_neighbours, 0)
    return sizes


def _lone_spikes(column: np.ndarray, clock: "_Clock") -> np.ndarray:
    """Large misses of the cubic through four neighbours, where those agree among themselves.

    A fit would hide them in its noise. The evidence later forgives any that are real.
    """
    seen = clock.distinct(column)
    ts, runs, values = clock.ts[seen], clock.runs[seen], column[seen]
    first, end = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right")
    own = np.arange(len(seen))
    own = own[(end - first >= 8) & (own > first) & (own < end - 1)]
    sizes, least = np.zeros_like(column), np.std(values) / 4
    for some in np.array_split(own, len(own) // _SAMPLES_AT_ONCE + 1) if len(own) else ():
        index = np.clip(some - 2, first[some], end[some] - 5)[:, None] + np.arange(5)
        weights = _difference_weights(ts[index])
        differences = (weights * values[index]).sum(axis=1)
        misses = differences / weights[index == some[:, None]]
        large = np.abs(differences) > 12 * np.median(np.abs(differences))
        for k in np.flatnonzero(large & (np.abs(misses) > least)):
            near = slice(max(k - 2, 0), k + 3)
            shares = (weights[near] * (index[near] == some[k])).sum(axis=1)
            mended = differences[near] - misses[k] * shares
            if np.abs(mended).max() < np.abs(differences[near]).max() / 8:
                sizes[seen[some[k]]] = abs(misses[k])
    return sizes


def _difference_weights(ts: np.ndarray) -> np.ndarray:
    """Of each row's highest divided difference, scaled to leave white noise its size."""
    places = (ts - ts[:, :1]) / (ts[:, -1:] - ts[:, :1])
    weights = 1 / (places[:, :, None] - places[:, None, :] + np.eye(ts.shape[1])).prod(axis=2)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


class _Clock(NamedTuple):
    """One time axis for all runs, with the breaks between them closed up."""

    ts: np.ndarray
    runs: np.ndarray

    def distinct(self, column: np.ndarray) -> np.ndarray:
        """Where the column is measured, leaving out repeats of a time."""
        seen = np.flatnonzero(~np.isnan(column))
        later = np.diff(self.ts[seen], prepend=-1) > 0
        return seen[later | (np.diff(self.runs[seen], prepend=-1) > 0)]

    def is_followed(self, column: np.ndarray) -> bool:
        """Whether any run measures it twice."""
        return bool(np.any(np.diff(self.runs[self.distinct(column)]) == 0))

    def relative_roughness(self, column: np.ndarray) -> float:
        seen = self.distinct(column)
        differences, sizes = _differences(self.ts[seen], self.runs[seen], column[seen])
        large = (sizes > 0) & (sizes >= np.quantile(sizes, 2 / 3)) if len(sizes) else sizes > 0
        return float(np.median(differences[large] / sizes[large])) if large.any() else 0.0

    def motion(self, column: np.ndarray) -> tuple[float, float, int]:
        """A column's noise, its RMS rate, and the lag at which it moves by more than the noise."""
        seen = self.distinct(column)
        ts, runs, values = self.ts[seen], self.runs[seen], column[seen]
        differences, _ = _differences(ts, runs, values)
        noise = float(np.median(differences) if len(differences) else np.std(values) / 30)
        return noise, *_rate(ts, runs, values, noise)[:2]

    def fastest_rate(self, column: np.ndarray, noise: float) -> float:
        """In any one band of steps. Long steps hide the motion during short ones."""
        seen = self.distinct(column)
        ts, runs, values = self.ts[seen], self.runs[seen], column[seen]
        steps, linked = np.diff(ts, append=ts[-1]), np.diff(runs, append=-1) == 0
        if not linked.any() or np.ptp(np.log(steps[linked])) < np.log(_BAND):
            return 0.0
        paces = np.where(linked, _nearby_steps(steps, linked) / np.median(steps[linked]), 1)
        bands = np.round(np.log(paces) / np.log(_BAND))
        stretches = np.cumsum((np.diff(bands, prepend=0) != 0) | (np.diff(runs, prepend=0) != 0))
        rates = [
            _rate(ts[own], stretches[own], values[own], noise)
            for own in (bands == band for band in np.unique(bands))
            if own.sum() >= _LEAST_BAND_SAMPLES
        ]
        return max((rate for rate, _, is_clear in rates if is_clear), default=0.0)

    def derivative(self, values: np.ndarray, lag: float) -> np.ndarray:
        index = np.arange(len(values))
        before = np.maximum(index - int(lag), np.searchsorted(self.runs, self.runs))
        after = np.minimum(index + int(lag), np.searchsorted(self.runs, self.runs, "right") - 1)
        span = self.ts[after] - self.ts[before]
        return (values[after] - values[before]) / np.where(span > 0, span, np.inf)

    def low_pass(self, values: np.ndarray, samples: float) -> np.ndarray:
        kept = np.exp(-1 / samples)
        pieces = np.split(values, np.flatnonzero(np.diff(self.runs)) + 1)
        return np.concatenate([lfilter([0, 1 - kept], [1, -kept], p - p[0]) + p[0] for p in pieces])


def _rate(
    ts: np.ndarray, runs: np.ndarray, values: np.ndarray, noise: float
) -> tuple[float, int, bool]:
    """The RMS rate at the least lag over which the values outrun the noise, and if there is one."""
    rate, lag = 0.0, 1
    while (within := runs[lag:] == runs[:-lag]).any():
        change = np.mean((values[lag:] - values[:-lag])[within] ** 2)
        rate = float(np.sqrt(change / np.mean((ts[lag:] - ts[:-lag])[within] ** 2)))
        if change > 8 * noise**2:
            return rate, lag, True
        lag *= 2
    return rate, lag, False


def _differences(
    ts: np.ndarray, runs: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """High-order divided differences, whose median estimates white noise, and the values' sizes."""
    for width in (5, 4, 3):
        starts = np.flatnonzero(runs[width - 1 :] == runs[: 1 - width])[:20_000]
        if len(starts) >= 3:
            index = starts[:, None] + np.arange(width)
            differences = (_difference_weights(ts[index]) * values[index]).sum(axis=1)
            return np.abs(differences) / 0.6745, np.abs(values[index]).mean(axis=1)
    return np.zeros(0), np.zeros(0)
