"""The times that `sfl forecast` is asked for, and its table."""

from typing import Any

import numpy as np

from .._data import Trajectories
from .._engine.replay import Run, data_of, runs_of
from .._models import Field
from .._models.following import matched
from .._models.forecast import Forecast
from .output import as_csv
from .simulate import values_for


def forecasts(
    model: Field, data: Trajectories, ahead: Any, input: str | None, level: float
) -> tuple[list[Run], list[Forecast]]:
    """`ahead` holds times since the end of each run. Without it, a run's empty rows give them."""
    data, histories, bands = matched(model, data), [], []
    for run in runs_of(data):
        measured = np.flatnonzero(~np.isnan(run.xs).all(axis=1))
        lead = len(run.xs) if ahead is not None else measured.max(initial=0) + 1
        history, rest = run.at(slice(lead)), run.at(slice(lead, None))
        if ahead is None and not len(rest.elapsed):
            raise ValueError(
                f"Run {run.label} has no times to forecast. Pass `--ahead`, or end the run with "
                "rows that have times and inputs but no measurements."
            )
        elapsed, us = (rest.elapsed, rest.us) if ahead is None else (run.elapsed[-1] + ahead, None)
        varies = ahead is not None and run.us is not None and np.ptp(run.us, axis=0).any()
        if varies or input is not None:
            us = np.tile(values_for(input, "--input", model.input_names), (len(elapsed), 1))
        histories.append(history)
        bands.append(
            model.forecast(data_of([history], data), run.origin + elapsed, us, level=level)
        )
    return histories, bands


def forecast_table(runs: list[Run], bands: list[Forecast]) -> str:
    names = [name + end for name in bands[0].names for end in ("", " low", " high")]
    blocks = [
        np.column_stack([b.ts, np.stack([b.mean, b.low, b.high], -1).reshape(len(b.ts), -1)])
        for b in bands
    ]
    return as_csv(names, [run.label for run in runs], blocks)
