"""Where no equation fits exactly, candidates are compared by forecasts of held-out data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._data import Trajectories
from .._judging.replay import Replay
from .._laws import Network
from .._models import Field
from .._numerics.trees import replace
from .._shooting.law import AbstractLaw
from .._shooting.tracking import Habits, part, predict
from .recording import Recording

_HISTORY, _ORIGINS, _MOST_WINDOWS = 50, 3, 32
# Without inputs, a forecast runs for at most this many time scales.
_HORIZON_TIMESCALES, _LEAST_HORIZON_STEPS = 40, 32
# Held-out errors within this share of the least count as equal, up to this share of the spread.
_TIE, _WIDEST_TIE = 0.1, 0.02


class Entry(NamedTuple):
    """Attributes:
    freedom: How many numbers the data determined in it.
    finish: Fits it on all the data; `None` for a candidate of the engine.
    """

    name: str
    replay: Replay
    error: float
    freedom: float
    is_equation: bool
    finish: Callable[[], Field] | None = None


def pieces_of(recording: Recording, first: np.ndarray, end: np.ndarray) -> Trajectories:
    """Stretches of the samples as runs. Their columns are the measured states."""
    samples = recording.samples
    steps = samples.steps * samples.linked
    inputs = (samples.us,) if recording.input_mode else ()
    ts = np.append(0, np.cumsum(steps[:-1]))  # Subtracting each step again could round backwards.
    columns = ts, samples.xs[:, : recording.measured], *inputs
    return part(Trajectories(*columns, input_mode=recording.input_mode), 0 * first, first, end)


def bounds_of(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each stretch of equal numbers starts and ends."""
    first = np.flatnonzero(np.diff(numbers, prepend=np.nan))
    return first, np.append(first[1:], len(numbers))


def held_out_samples(recording: Recording) -> np.ndarray:
    """Every third run if that is a fair share, and otherwise the last third of each."""
    runs = recording.runs
    if 0.15 < np.mean((runs % 3 == 1)[recording.samples.linked]) < 0.5:
        return runs % 3 == 1
    return (np.arange(len(runs)) - np.searchsorted(runs, runs)) / np.bincount(runs)[runs] >= 2 / 3


def kept_in(recording: Recording) -> Trajectories:
    """The stretches that are not held out."""
    is_held_out = held_out_samples(recording)
    first, end = bounds_of(2 * recording.runs + is_held_out)
    return pieces_of(recording, first[~is_held_out[first]], end[~is_held_out[first]])


class Contest(NamedTuple):
    """Forecasts from a few origins in each stretch, given the samples before them.

    Training stretches count for a third, since any model can predict a held-out one at rest.
    """

    recording: Recording
    is_held_out: np.ndarray
    windows: Trajectories
    lead: np.ndarray
    is_test: np.ndarray
    starts_run: np.ndarray

    @classmethod
    def of(cls, recording: Recording) -> "Contest":
        is_held_out, runs = held_out_samples(recording), recording.runs
        first, end = bounds_of(2 * runs + is_held_out)
        begin = np.searchsorted(runs, runs[first])
        # A state that is known only at the start of a run needs all of the run since then.
        is_followed = recording.followed[: recording.measured].all()
        is_driven = recording.input_mode is not None
        least = -(-len(recording.spread) // recording.measured)
        first = np.maximum(
            first, begin + np.clip((end - begin) // (5 if is_driven else 20), least, _HISTORY)
        )
        first = np.minimum(first, end - 1)
        shares = np.arange(_ORIGINS if is_followed else 1)[:, None] / (2 * _ORIGINS)
        origins = first + (shares * (end - first)).astype(int)
        rows = np.stack(np.broadcast_arrays(origins, begin, end)).reshape(3, -1)
        rows = np.unique(rows[:, rows[0] < rows[2]], axis=1)
        origins, begin, end = rows[
            :, np.unique(np.linspace(0, rows.shape[1] - 1, _MOST_WINDOWS).astype(int))
        ]
        if not is_driven:
            ahead = _HORIZON_TIMESCALES * recording.timescale / recording.usual_step
            end = np.minimum(end, origins + int(max(ahead, _LEAST_HORIZON_STEPS)))
        # Where the state is all there is, users often start from one sample, so half of these do.
        history = np.where(
            (least == 1 and not is_driven) & (np.arange(len(origins)) % 2 == 1), 1, _HISTORY
        )
        cut = np.maximum(begin, origins - history) if is_followed else begin
        windows = pieces_of(recording, cut, end)
        return cls(
            recording, is_held_out, windows, origins - cut, is_held_out[origins], cut == begin
        )

    def entry(
        self, name: str, law: AbstractLaw, habits: Habits, freedom: float, is_equation: bool
    ) -> Entry:
        predicted = predict(law, habits, self.windows, self.lead)
        if isinstance(law, Network) and law.delay.any():  # In mid-run, the input was already on.
            running = predict(
                replace(law, before=np.ones_like(law.before)), habits, self.windows, self.lead
            )
            predicted = np.where(self.starts_run[:, None, None], predicted, running)
        replay = Replay(self.windows, predicted, self.lead)
        spread, length = self.recording.spread[: self.recording.measured], self.windows.xs.shape[1]
        replay, trained = (
            replay._replace(lead=np.where(on, self.lead, length))
            for on in (self.is_test, ~self.is_test)
        )
        error = float(np.hypot(0.8 * replay.error(spread), 0.6 * trained.error(spread)))
        repeats = max(replay.is_scored.any(axis=2).sum() / self.is_held_out.sum(), 1)
        return Entry(name, replay._replace(repeats=repeats), error, freedom, is_equation)


def winner(entries: Sequence[Entry]) -> Entry:
    """Of those that predict about equally well, the simplest."""
    least = min(entry.error for entry in entries)
    limit = least + min(_TIE * least, _WIDEST_TIE)
    equal = [entry for entry in entries if entry.error <= limit]
    rank = min((not entry.is_equation, entry.freedom) for entry in equal)
    alike = [e for e in equal if (not e.is_equation, e.freedom) <= (rank[0], 1.25 * rank[1])]
    # Plainer kinds enter first, and a later one has to be noticeably better.
    best = min(entry.error for entry in alike)
    return next(entry for entry in alike if entry.error <= (1 + _TIE / 4) * best)
