"""The verdict on a model, and the doubts behind it."""

import enum
from collections.abc import Iterable

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtri, stdtrit

from .._data import Trajectories
from .._numerics.trees import Stored
from .baselines import Baselines
from .replay import Replay

# A misfit below this share of the spread is of no account, even in data without noise.
_NEGLIGIBLE = 3e-3
# Misses are not noise if they correlate by this much more than chance would allow.
_CORRELATION, _CHANCE = 0.1, 3.0
_LEAST_SPARE, _LEAST_PER_WEIGHT, _LEAST_INDEPENDENT = 15, 2.5, 2.0
# A model has to beat the mean and the last value by this factor, and roughly match a linear one.
_MARGINS = np.array([0.9, 0.9, 1.1])
_HELD_OUT_FLOOR, _HELD_OUT_OVER_NOISE = 0.1, 2.0


class Doubt(enum.Enum):
    NO_SKILL = (
        "It predicts no better than the mean, the last value or a linear model. The data may be "
        "mostly noise, or sampled too coarsely."
    )
    FEW = (
        "There is too little data to validate it, beside the numbers that were fitted. Record "
        "more, or state the equations with `sfl.ODE`."
    )
    MISFIT = (
        "Its simulations miss by more than the noise. Something unmeasured may drive the system, "
        "or its dynamics may change over time. Try `hidden='auto'`, `order=2` or more inputs, or "
        "fit parts of the record apart."
    )
    WANDERS = "The data wanders like a random walk, which no differential equation can predict."
    PERIODIC = (
        "Its misses repeat with a period, as under an unmeasured forcing. Add it as an input."
    )
    CLIPPED = (
        "A column often sits at exactly its largest or smallest value, as a clipped sensor does. "
        "If so, mark those cells as missing."
    )
    TWINS = "Two columns are copies of each other, so their effects cannot be told apart. Drop one."
    MEMORISED = (
        "It follows the data that it was fitted on, but not data that was held out. Record more "
        "runs over the same range of states."
    )
    INACCURATE = (
        "Its equations could not be integrated accurately at these parameters. Check that the "
        "rates are finite and smooth on the data."
    )
    CHAOTIC = (
        "Whole runs could not be matched, so it was fitted on short-term predictions, and its "
        "intervals are rough. That is normal for a chaotic system."
    )


class Assessment(eqx.Module):
    """Errors are RMS misses over each column's spread.

    Attributes:
        doubts: One flag for each `Doubt`.
        error: Of simulations of the training data; `noise` is the part of it that is white.
        compared: The model's error and each baseline's, on held-out data if there was any.
        misfit: What forecasts miss beyond the noise, at each of the `leads`.
    """

    doubts: Bool[Stored, " doubts"]
    error: Float[Stored, " k"]
    noise: Float[Stored, " k"]
    compared: Float[Stored, " 4"]
    leads: Float[Stored, " leads"]
    misfit: Float[Stored, "leads k"]
    baselines: Baselines

    @property
    def found(self) -> list[Doubt]:
        return [doubt for doubt, is_on in zip(Doubt, np.asarray(self.doubts), strict=True) if is_on]

    @property
    def verdict(self) -> str:
        if Doubt.NO_SKILL in self.found:
            return "poor"
        return "approximate" if set(self.found) - {Doubt.CHAOTIC} else "good"

    @property
    def reason(self) -> str:
        error, noise = (np.sqrt(np.mean(np.square(x))) for x in (self.error, self.noise))
        summary = "Simulations explain the data down to its noise" * (self.verdict == "good")
        summary = summary or f"Simulations miss by {error:.2g} of the spread, and the noise is"
        ending = f", {error:.2g} of the spread." if self.verdict == "good" else f" {noise:.2g}."
        return " ".join([summary + ending, *(doubt.value for doubt in self.found)])


def whiteness(replay: Replay, spread: np.ndarray, freedom: float) -> tuple[np.ndarray, ...]:
    """For each output: the RMS miss, its white part, and whether the rest matters."""
    misses, is_scored, found = replay.misses(spread), replay.is_scored, []
    used_up = freedom / max(is_scored.sum(), 1)
    for column, is_seen in zip(
        np.moveaxis(misses, 2, 0), np.moveaxis(is_scored, 2, 0), strict=True
    ):
        values, run = _without_spikes(column[is_seen]), np.nonzero(is_seen)[0]
        power = np.sum(values**2) / max(len(values), 1)
        pairs = [(values[lag:] * values[:-lag])[run[lag:] == run[:-lag]] for lag in (1, 2, 3)]
        correlations = np.array([p.sum() / max(len(p), 1) for p in pairs]) / (power + 1e-300)
        # Noise that grows with the signal has fewer samples that count.
        count = np.sum(values**2) ** 2 / (np.sum(values**4) / 3 + 1e-300)
        chance = _CHANCE / np.sqrt(max(min(count, len(pairs[0])), 1))
        is_slow = correlations.mean() > _CORRELATION + chance / np.sqrt(3)
        is_fast = np.abs(correlations).max() > _CORRELATION + chance + used_up
        noise = np.sqrt(power * (1 - np.clip(correlations[0], 0, 1)))
        found.append((np.sqrt(power), noise, (is_slow or is_fast) and power > _NEGLIGIBLE**2))
    return tuple(map(np.array, zip(*found, strict=True)))


def assess(
    data: Trajectories,
    training: Replay,
    held_out: Replay | None,
    freedom: float,
    doubts: Iterable[Doubt] = (),
    trained_on: Trajectories | None = None,
) -> Assessment:
    """`freedom` counts the fitted numbers, the runs' starts included.

    `trained_on` is the data without what was held out, which the baselines must not see either.
    """
    baselines, outputs = Baselines.of(data), data.xs.shape[-1]
    spread, doubts = np.asarray(baselines.spread)[:outputs], set(doubts)
    error, noise, has_misfit = whiteness(training, spread, freedom)
    judged = held_out or training
    rivals = (baselines if trained_on is None else Baselines.of(trained_on)).predict(
        judged.data, judged.lead
    )
    compared = np.array(
        [judged._replace(predicted=p).error(spread) for p in (judged.predicted, *rivals)]
    )
    count = np.count_nonzero(~np.isnan(data.xs))
    is_memorised = compared[0] > max(_HELD_OUT_FLOOR, _HELD_OUT_OVER_NOISE * np.max(noise))
    is_memorised &= held_out is not None and not has_misfit.any()
    if has_misfit.any() or is_memorised:
        has_skill = np.all(compared[0] < _MARGINS * compared[1:])
    else:  # Nothing can beat the noise, but the model must still have explained something.
        has_skill = np.any(error[training.is_scored.any(axis=(0, 1))] < _MARGINS[0] ** 2)
    checks = {
        Doubt.NO_SKILL: not has_skill,
        Doubt.FEW: count < max(freedom + _LEAST_SPARE, _LEAST_PER_WEIGHT * freedom),
        Doubt.MISFIT: has_misfit.any(),
        Doubt.WANDERS: has_misfit.any() and _wanders(data),
        Doubt.PERIODIC: has_misfit.any() and _is_periodic(training, spread),
        Doubt.CLIPPED: error.max() > _NEGLIGIBLE and np.isfinite(sensor_limits(data)).any(),
        Doubt.TWINS: _has_twins(_columns(data)),
        Doubt.MEMORISED: is_memorised,
    }
    leads, misfit = _misfit(judged, spread, error, noise)
    return Assessment(
        doubts=np.array([doubt in doubts or checks.get(doubt, False) for doubt in Doubt]),
        error=error,
        noise=noise,
        compared=compared,
        leads=leads,
        misfit=misfit * (has_misfit.any() or held_out is not None),
        baselines=baselines,
    )


def _misfit(
    replay: Replay, spread: np.ndarray, error: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lead times, and what a forecast that far ahead is expected to miss beyond the noise."""
    leads, squares = replay.by_lead(spread)
    # What was held out may have been easy, and new runs go no better than the training runs did.
    squares = squares * np.maximum(error**2 / (squares.mean(axis=0) + 1e-300), 1)
    squares = np.maximum.accumulate(np.maximum(squares - noise**2, 0), axis=0)
    # A few independent misses tell their size only roughly, so their band is Student's.
    count = max(replay.independent(spread), _LEAST_INDEPENDENT)
    return leads, np.sqrt(squares) * stdtrit(count, 0.95) / ndtri(0.95)


def _columns(data: Trajectories) -> np.ndarray:
    rows = np.asarray(data.xs, float)[np.asarray(data.present)]
    return rows[:: len(rows) // 20_000 + 1]


def _without_spikes(values: np.ndarray) -> np.ndarray:
    """A lone outlier would pass for white noise, and hide a misfit."""
    sizes = np.abs(values)
    beside = np.maximum(np.roll(sizes, 1), np.roll(sizes, -1))
    limit = 6 * np.maximum(beside, np.median(sizes) if len(sizes) else 0)
    return np.where(sizes > limit, 0, values)


def _wanders(data: Trajectories) -> bool:
    """Whether successive changes are unrelated: noise makes them alternate, and a field persist."""
    changes = np.diff(np.asarray(data.xs, float), axis=1)
    changes = np.nan_to_num(changes)
    products = np.sum(changes[:, 1:] * changes[:, :-1], axis=(0, 1))
    return bool(np.all(np.abs(products) < 0.2 * np.sum(changes**2, axis=(0, 1))))


def _is_periodic(replay: Replay, spread: np.ndarray) -> bool:
    """Whether over half of the misses' power lies at one frequency, of three cycles or more."""
    misses = replay.misses(spread)
    power = np.sum(np.abs(np.fft.rfft(misses, axis=1)) ** 2, axis=(0, 2))
    return len(power) > 8 and np.convolve(power[3:], np.ones(3), "valid").max() > power.sum() / 2


def sensor_limits(data: Trajectories) -> np.ndarray:
    """Each column's least and largest value if it often sits exactly there, and otherwise NaN."""
    limits = np.full((2, data.xs.shape[-1]), np.nan)
    for k, column in enumerate(_columns(data).T):
        size = np.nanmax(np.abs(column), initial=0) or 1.0  # Rounding does not part equal values.
        levels, counts = np.unique(
            np.round(column[~np.isnan(column)] / size, 7), return_counts=True
        )
        for side, near in ((0, counts[1:4]), (-1, counts[-4:-1])) if len(levels) >= 10 else ():
            if levels[side] and counts[side] > max(0.03 * counts.sum(), 4, 3 * near.max()):
                limits[side, k] = size * levels[side]
    return limits


def _has_twins(columns: np.ndarray) -> bool:
    rows = columns[~np.isnan(columns).any(axis=1)]
    rows = rows[:, np.ptp(rows, axis=0) > 0] if len(rows) > 3 else rows[:, :0]
    return rows.shape[1] > 1 and bool(np.any(np.triu(np.corrcoef(rows.T), 1) > 1 - 1e-12))
