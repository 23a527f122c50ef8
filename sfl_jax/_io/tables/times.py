"""From cells to times: numbers, dates or durations."""

import datetime
import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from .cells import as_text, is_blank, numbers, refuse
from .names import bare
from .stamps import stamp_format, stamp_text
from .values import stray_code

_CLOCK = r"[0-9]+:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?"
_ZONED = r"[T:]\d\d.*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_SKIP = "leave the row out with `skip_rows={row}`"
# After how many seconds times start again, by the largest field of their format.
_PERIODS = {
    "[Yycxs]": 0,
    "[mbBj]": 365 * 86400,
    "d": 0,
    "[HpXTR]": 86400,
    "I": 43200,
    "M": 3600,
    "S": 60,
}


class Times(NamedTuple):
    """Whole numbers stay whole in `values`: floats would round epoch times."""

    cells: pd.Series
    values: np.ndarray
    period: int = 0  # In seconds, for times that start again, as those with no date do.

    @property
    def is_local(self) -> bool:
        """Whether these are dates with no time zone."""
        is_date = self.values.dtype.kind == "M" and not self.period
        return is_date and not re.search(_ZONED, str(self.cells.iloc[0]))


def read_times(cells: pd.DataFrame, decimal: str, date_format: str | None) -> Times:
    for _, column in cells.items():
        refuse(
            column,
            is_blank(column),
            f"gives no time. Fill it in, or {_SKIP}. If the rows are evenly spaced, give `step=` "
            "in place of `time=`.",
        )
    column = cells.iloc[:, 0].infer_objects() if cells.shape[1] == 1 else _joined(cells)
    if column.dtype.kind == "m":
        return Times(column, column.to_numpy("timedelta64[ns]"))
    if column.dtype.kind == "M" or isinstance(column.iloc[0], datetime.date):
        is_date = column.dtype.kind == "M" or column.map(lambda c: isinstance(c, datetime.date))
        refuse(
            column, np.logical_not(is_date), f"is not a date like the first. Correct or {_SKIP}."
        )
        return Times(column, _as_dates(column, None))
    if date_format not in (None, "number"):
        return _formatted(column, date_format)

    values, bad = numbers(column, decimal)
    if date_format or (bad.mean() <= 0.5 and cells.shape[1] == 1):
        refuse(column, ~np.isfinite(values), f"is not a time. Correct it, or {_SKIP}.")
        return Times(column, values) if date_format else _numbers_or_dates(column, values)
    text = as_text(column)
    if not text.str.fullmatch(_CLOCK).all():
        return Times(column, _written_dates(text))
    durations = pd.to_timedelta(text.str.replace(",", ".")).to_numpy()
    return Times(column, durations, 86400 * bool(durations.max() < np.timedelta64(1, "D")))


def _joined(cells: pd.DataFrame) -> pd.Series:
    """With a space between the parts. A workbook's dates come with a time of midnight."""
    first, *others = (
        as_text(column).str.replace(r" 00:00:00$|\.0$", "", regex=True)
        for _, column in cells.items()
    )
    return first.str.cat(others, sep=" ").rename(" ".join(cells.columns))


def _as_dates(column: pd.Series, format: str | None) -> np.ndarray:
    dates = pd.to_datetime(column, format=format, utc=True, errors="coerce")
    return dates.dt.tz_localize(None).to_numpy()


def _formatted(column: pd.Series, format: str) -> Times:
    dates = _as_dates(stamp_text(as_text(column), format), format)
    refuse(
        column,
        np.isnat(dates),
        f"does not match `date_format={format!r}`. Correct it, {_SKIP}, or pass another format. "
        "For plain numbers, pass `date_format='number'`.",
    )
    periods = (period for field, period in _PERIODS.items() if re.search(f"%{field}", format))
    return Times(column, dates, next(periods, 0))


def _numbers_or_dates(column: pd.Series, values: np.ndarray) -> Times:
    """Dates also come as 20240131, and as a spreadsheet's count of days."""
    name = str(column.name)
    if format := stamp_format(values, name):
        return _formatted(pd.Series(values.astype(np.int64), column.index, name=name), format)
    if bare(name) in ("date", "datetime") and np.all((values > 2e4) & (values < 8e4)):
        days = np.round(values * 864e5).astype("timedelta64[ms]")
        return Times(column, np.datetime64("1899-12-30") + days)
    if (code := stray_code(values)) is not None and code < 0:
        refuse(
            column,
            values == code,
            f"looks like a code for a missing time. If it is, {_SKIP}. If it is a time, pass "
            "`date_format='number'`.",
        )
    return Times(column, values)


def _written_dates(text: pd.Series) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # It warns when only the other order fits.
        guesses = {guess_datetime_format(text.iloc[0], dayfirst=first) for first in (True, False)}
    formats = sorted(guess for guess in guesses if guess and not guess.startswith("%Y"))
    readings = {format: _as_dates(text, format) for format in formats or ["ISO8601"]}
    failures = min((np.isnat(dates) for dates in readings.values()), key=np.sum)
    refuse(
        text,
        failures,
        f"is not a number, nor a date in a known form. Correct it, {_SKIP}, or give the form, "
        "such as `date_format='%d/%m/%y %H:%M'`.",
    )
    first, *others = (dates for dates in readings.values() if not np.isnat(dates).any())
    for other in others:
        options = " or ".join(f"`date_format={format!r}`" for format in formats)
        refuse(text, first != other, f"may have the day or the month first. Pass {options}.")
    return first
