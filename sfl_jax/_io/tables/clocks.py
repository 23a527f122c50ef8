"""Clocks that go back: at midnight if times have no date, and when summer time ends."""

import numpy as np
import pandas as pd

from .cells import refuse
from .times import Times

_SECOND = np.timedelta64(1, "s")


def running_times(
    times: Times, runs: list[np.ndarray], rollover: bool | None, time_zone: str | None
) -> np.ndarray:
    """Times that sort rightly. `runs` gives the rows of each run, as they were written."""
    if not (times.period or times.is_local):
        return times.values
    values = times.values.copy()
    for rows in runs:
        cells, own = times.cells.iloc[rows], values[rows]
        if times.period:
            values[rows] = _rolled_over(cells, own, times.period, rollover)
            continue
        forward = slice(None, None, -1 if own[-1] < own[0] else 1)
        if time_zone:
            values[rows[forward]] = _in_utc(cells.iloc[forward], own[forward], time_zone)
        else:
            _check_summer_time(cells.iloc[forward], own[forward])
    return values


def _steps(values: np.ndarray) -> np.ndarray:
    """In seconds, from the row before."""
    return np.diff(values, prepend=values[:1]) / _SECOND


def _rolled_over(
    cells: pd.Series, values: np.ndarray, period: int, rollover: bool | None
) -> np.ndarray:
    steps = _steps(values)
    back, forward = steps < 0, steps > 0
    if rollover:
        return values + np.cumsum(back) * period * _SECOND
    # Rows from several days do not go back twice in a row, as shuffled ones do.
    is_shuffled = all(way.mean() > 0.25 and (way[1:] & way[:-1]).any() for way in (back, forward))
    if rollover is None:
        unit = {60: "minute", 3600: "hour", 43200: "half day", 86400: "day"}.get(period, "year")
        refuse(
            cells,
            steps < -period / 2 if is_shuffled or not forward.any() else back,
            f"is earlier than the row before, and may be in the next {unit}. If the rows are "
            f"oldest first, pass `rollover=True`. If they are all in one {unit}, pass "
            "`rollover=False`. If a new run begins, name its column with `trajectory=`.",
        )
    return values


def _check_summer_time(cells: pd.Series, dates: np.ndarray) -> None:
    steps = _steps(dates)[1:]
    if np.sum(steps <= 0) > max(1, len(steps) / 4):  # Shuffled, or each time is written twice.
        return
    # Clocks go back in the night before a Sunday, in the autumn of either hemisphere.
    when = pd.Series(dates[1:] + 3600 * _SECOND).dt
    is_night = (when.day_of_week == 6) & (when.hour < 5) & when.month.isin([3, 4, 9, 10, 11])
    # One time twice is a second measurement, unless the samples are an hour apart.
    is_hourly = np.append(0, steps)[:-1] >= 3600
    refuse(
        cells.iloc[1:],
        is_night.to_numpy() & (steps >= -3600) & ((steps < 0) | ((steps == 0) & is_hourly)),
        "seems to repeat an hour, as clocks do when summer time ends. Name their zone, such as "
        "`time_zone='Europe/Berlin'`. If they never change, pass `time_zone='UTC'`.",
    )


def _in_utc(cells: pd.Series, dates: np.ndarray, time_zone: str) -> np.ndarray:
    try:
        local = pd.Series(dates).dt.tz_localize(time_zone, ambiguous="infer")
    except Exception as error:  # Its class depends on the version of pandas.
        raise ValueError(
            f"The column {cells.name!r} has a time that clocks in {time_zone} skip, or show twice "
            "when the order of the rows does not tell which is meant. Write each time with its "
            f"offset from UTC, or pass another `time_zone=`. The reader said: {error}"
        ) from error
    return local.dt.tz_convert(None).to_numpy()
