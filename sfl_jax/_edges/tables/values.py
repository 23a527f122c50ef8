"""From cells to numbers and times."""

import datetime
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype
from pandas.tseries.api import guess_datetime_format

from .columns import Table, bare, is_blank

# By decimal mark. The other mark, a space or an apostrophe may group the thousands.
NUMBER = {
    mark: rf"[+-]?(?:(?:[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+|[0-9]+)(?:[{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, group in (".,", ",.")
}
_MISSING = r"(?i)|-+|[.?–—]|-?nan|nat|n/?a|null|none|#n/a|#(?:div/0|value|num|ref)!"
_CLOCK = r"[0-9]+:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?"


def refuse(column: pd.Series, bad: Any, problem: str) -> None:
    """Raise for the first bad cell, if any."""
    if np.any(bad):
        k = int(np.argmax(bad))
        cell = "an empty cell" if is_blank(column).iloc[k] else repr(str(column.iloc[k]))
        raise ValueError(f"Row {column.index[k]}, column {column.name!r}: {cell} {problem}")


def measurements(
    table: Table, decimal: str | None, separator: str | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """The states, the inputs, and the decimal mark with which they were read."""
    columns = [column for part in table[:3] for _, column in part.items()]
    decimal = decimal or _find_decimal(columns, separator)
    states, parsed = len(table.states.columns), []
    for k, column in enumerate(columns[len(table.time.columns) :]):
        values, bad = _numbers(column, decimal)
        refuse(
            column,
            bad | np.isinf(values),
            f"is not a finite number with the decimal mark {decimal!r}. Correct it, empty the "
            "cell, choose other columns with `states=`, or pass another `decimal=`.",
        )
        if k >= states:
            refuse(column, np.isnan(values), "leaves the input unknown. Fill it in.")
        elif np.isnan(values).all():
            raise ValueError(f"The column {column.name!r} is empty. Leave it out of `states=`.")
        parsed.append(values.astype(float))
    return *np.split(np.stack(parsed, axis=1), [states], axis=1), decimal  # pyright: ignore[reportReturnType]


def times(column: pd.Series, decimal: str, date_format: str | None) -> np.ndarray:
    """As numbers, dates or durations. Whole numbers stay whole: floats would round epoch times."""
    refuse(
        column,
        is_blank(column),
        "gives no time. Fill it in or remove the row. If the rows are evenly spaced, give "
        "`step=` in place of `time=`.",
    )
    column = column.infer_objects()
    if column.dtype.kind == "m":
        return column.to_numpy("timedelta64[ns]")
    if column.dtype.kind == "M" or isinstance(column.iloc[0], datetime.date):
        is_date = column.dtype.kind == "M" or column.map(lambda c: isinstance(c, datetime.date))
        refuse(column, np.logical_not(is_date), "is not a date like the first. Correct it.")
        return _as_dates(column, None)
    if date_format is not None:
        dates = _as_dates(_normalised(column), date_format)
        refuse(column, np.isnat(dates), f"does not match `date_format={date_format!r}`.")
        return dates

    values, bad = _numbers(column, decimal)
    if bad.mean() <= 0.5:
        refuse(column, ~np.isfinite(values), "is not a time. Correct it, or remove the row.")
        return _numbers_or_dates(values, bare(str(column.name)))
    text = _normalised(column)
    return _clock_times(text) if text.str.fullmatch(_CLOCK).all() else _written_dates(text)


def _normalised(column: pd.Series) -> pd.Series:
    text = column.astype("string").fillna("")
    return text.str.normalize("NFKC").str.replace("−", "-").str.strip()


def _text_cells(column: pd.Series) -> pd.Series:
    """All but the cells that already hold numbers."""
    if is_numeric_dtype(column) and not is_complex_dtype(column):
        column = column.iloc[:0]
    elif not isinstance(column.dtype, pd.StringDtype):
        column = column.loc[[not isinstance(cell, float | int) for cell in column]]
    return _normalised(column)


def _find_decimal(columns: list[pd.Series], separator: str | None) -> str:
    texts = [_text_cells(column) for column in columns]
    cells = pd.concat(texts)
    point, comma = (cells.str.fullmatch(NUMBER[mark]).sum() for mark in ".,")
    if point != comma:
        return "." if point > comma else ","
    # A point is a decimal point, except beside semicolons: they come with decimal commas.
    marks = "[.,]" if separator == ";" else ","
    for text in texts:
        refuse(
            text,
            text.str.fullmatch(f"[+-]?[1-9][0-9]{{0,2}}{marks}[0-9]{{3}}"),
            "may hold a decimal mark or a thousands mark. Pass `decimal='.'` or `decimal=','`.",
        )
    return "."


def _numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where there is none, and which cells are neither numbers nor missing."""
    text = _text_cells(column)
    valid = text.str.fullmatch(NUMBER[decimal]).to_numpy(bool)
    plain = text.loc[valid].str.replace(f"[^0-9eE+{decimal}-]", "", regex=True)
    plain = plain.str.replace(decimal, ".")
    is_text = column.index.isin(text.index)
    bad = np.zeros(len(column), bool)
    bad[is_text] = ~valid & ~text.str.fullmatch(_MISSING).to_numpy(bool)
    if column.dtype.kind in "iu" and not column.hasnans:
        return column.to_numpy(np.int64), bad
    if len(plain) == len(column) and plain.str.fullmatch("[0-9]{1,18}|[0-8][0-9]{18}").all():
        return plain.to_numpy(object).astype(np.int64), bad
    values = np.full(len(column), np.nan)
    if not is_text.all():
        values[~is_text] = column.loc[~is_text].to_numpy(float, na_value=np.nan)
    values[np.flatnonzero(is_text)[valid]] = plain.to_numpy(object).astype(float)
    return values, bad


def _as_dates(column: pd.Series, format: str | None) -> np.ndarray:
    dates = pd.to_datetime(column, format=format, utc=True, errors="coerce")
    return dates.dt.tz_localize(None).to_numpy()


def _numbers_or_dates(values: np.ndarray, name: str) -> np.ndarray:
    """Dates also come as 20240131, and as a spreadsheet's count of days."""
    if np.all((values > 19e6) & (values < 21e6) & (values % 1 == 0)):
        dates = _as_dates(pd.Series(values.astype(int).astype(str)), "%Y%m%d")
        return values if np.isnat(dates).any() else dates
    if name in ("date", "datetime") and np.all((values > 2e4) & (values < 8e4)):
        return np.datetime64("1899-12-30") + np.round(values * 864e5).astype("timedelta64[ms]")
    return values


def _clock_times(text: pd.Series) -> np.ndarray:
    durations = pd.to_timedelta(text.str.replace(",", ".")).to_numpy()
    half_day = np.timedelta64(12, "h")
    # A new run may go back to the first time. Any other long step back is midnight.
    wraps = (np.diff(durations, prepend=durations[:1]) < -half_day) & (durations != durations[0])
    if durations.max() < 2 * half_day:
        refuse(text, wraps, "seems to be on the next day. Write the date with each time.")
    return durations


def _written_dates(text: pd.Series) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # It warns when only the other order fits.
        guesses = {guess_datetime_format(text.iloc[0], dayfirst=first) for first in (True, False)}
    formats = sorted(guess for guess in guesses if guess and not guess.startswith("%Y"))
    readings = {format: _as_dates(text, format) for format in formats or ["ISO8601"]}
    failures = min((np.isnat(dates) for dates in readings.values()), key=np.sum)
    refuse(
        text,
        failures,
        "is not a number, nor a date in a known form. Correct or remove the row, or give the "
        "form, such as `date_format='%d/%m/%y %H:%M'`.",
    )
    first, *others = (dates for dates in readings.values() if not np.isnat(dates).any())
    for other in others:
        options = " or ".join(f"`date_format={format!r}`" for format in formats)
        refuse(text, first != other, f"may have the day or the month first. Pass {options}.")
    return first
