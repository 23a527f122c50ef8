"""Recorded runs, ready to be simulated again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data import Trajectories
from .._models import Field
from .._numerics.status import Status, raise_on_failure
from .._numerics.trees import replace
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
