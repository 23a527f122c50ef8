"""Recorded runs, ready to be simulated again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data import Trajectories
from .._laws import Coded, Symbolic
from .._models import Field
from .._models.following import following
from .._numerics.status import Status, raise_on_failure
from .._numerics.trees import replace
from .._shooting.tracking import follow, paths_of
from .smooth import smoothed_if_possible

# Later samples say little about the start, and a long run would be slow to smooth.
_START_SAMPLES = 200


class Run(NamedTuple):
    origin: float
    elapsed: np.ndarray
    xs: np.ndarray
    us: np.ndarray | None
    label: str = "0"

    def at(self, rows: np.ndarray | slice) -> "Run":
        us = None if self.us is None else self.us[rows]
        return Run(self.origin, self.elapsed[rows], self.xs[rows], us, self.label)

    def padded(self, length: int) -> "Run":
        """With its last sample repeated, so that runs of any length share compiled code."""
        return self.at(np.minimum(np.arange(length), len(self.elapsed) - 1))


def runs_of(data: Trajectories) -> list[Run]:
    """Without padding, in float64."""
    origins, elapsed, xs = (np.asarray(z, float) for z in (data.origin, data.elapsed, data.xs))
    us = [None] * len(xs) if data.us is None else np.asarray(data.us, float)
    runs = map(Run, origins, elapsed, xs, us, data.run_names)
    return [run.at(rows) for run, rows in zip(runs, np.asarray(data.present), strict=True)]


def data_of(runs: Sequence[Run], like: Trajectories) -> Trajectories:
    """The inverse of `runs_of`, with the columns of `like`."""
    origins, ts, xs, us, labels = map(list, zip(*runs, strict=True))
    ts, xs, us = (
        # One run is no list, which could pass for a column of times.
        each if len(runs) > 1 else each[0]
        for each in (ts, xs, us)
    )
    data = Trajectories(
        *(ts, xs, None if like.us is None else us),
        input_mode=like.input_mode,
        state_names=like.state_names,
        input_names=like.input_names,
        run_names=labels,
    )
    return replace(data, origin=data.origin + np.array(origins))


def is_stated(model: Field) -> bool:
    """Whether it is equations alone, whose runs may have parameters and outputs of their own."""
    return isinstance(model.law, Symbolic | Coded) and model.posterior is None


class Replayed(NamedTuple):
    """Attributes:
    names: The states, and then the outputs that are not states.
    places: Where among them each of the model's outputs is.
    values: For each run, one row per sample.
    """

    names: tuple[str, ...]
    places: list[int]
    values: list[np.ndarray]


def replayed(model: Field, data: Trajectories, is_free: bool = True) -> Replayed:
    """Each run of a stated model, with the start and the parameters of its own that fit it best.

    Unless `is_free`, the states follow the measurements as firmly as they did in the fit.
    """
    with following(model, data, "replay") as (_, law, habits, data):
        counts = np.sum(data.present, axis=1)
        followed = follow(law, replace(habits, window=counts.max()), data, counts)
        free = followed.member._replace(gain=0 * followed.member.gain)
        path = paths_of(followed.task, free) if is_free else followed.path
        states, outputs = map(followed.at_samples, (path.states, path.outputs))
    names, places = list(model.state_names), []
    is_named = isinstance(law, Symbolic) and law.is_stated
    for output, state in zip(data.state_names, law.measured_states, strict=True):
        is_state = state >= 0 and (not is_named or output == names[state])
        places.append(state if is_state else len(names))
        names += [] if is_state else [output + "_" * (output in names)]
    values = np.concatenate([states, outputs[..., np.array(places) >= states.shape[-1]]], axis=-1)
    return Replayed(tuple(names), places, [z[:n] for z, n in zip(values, counts, strict=True)])


def starts(model: Field, runs: Sequence[Run]) -> np.ndarray:
    """Every state at the start of each run, free of noise and unmeasured ones included."""
    heads = [run.at(slice(_START_SAMPLES)) for run in runs]
    heads = [head.padded(max(len(head.elapsed), 2)) for head in heads]
    _, ts, xs, us, _ = map(list, zip(*heads, strict=True))
    if us[0] is None:
        data = Trajectories(ts, xs)
    else:
        data = Trajectories(ts, xs, us, input_mode=model.input_mode or "held")
    return np.asarray(best_path(model, data).xs)[:, 0]


def best_path(model: Field, data: Trajectories) -> Trajectories:
    """Like `smooth`. A poor model may have no clear best path, but is still worth looking at."""
    smoothed = smoothed_if_possible(model, data)
    is_finite = np.isfinite(np.asarray(smoothed.xs)[np.asarray(data.present)]).all()
    if smoothed.status != Status.STATES_NOT_CONVERGED or not is_finite:
        raise_on_failure(smoothed.status)
    return replace(smoothed, status=data.status)
