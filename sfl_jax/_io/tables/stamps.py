"""Dates and clock times that are written as bare digits, such as 202401311230."""

import datetime
import re

import numpy as np
import pandas as pd

# With a year from 1900 to 2099 in front, so many digits are no plain number.
_CLEAR = ("%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
_POSSIBLE = (*_CLEAR, "%Y%m", "%Y%j", "%y%m%d", "%d%m%y", "%m%d%y", "%d%m%Y", "%m%d%Y")
_POSSIBLE += ("%y%m%d%H%M", "%y%m%d%H%M%S", "%H%M%S", "%H%M")
# The earliest times show what all are.
_SAMPLED_TIMES = 1000
# Months differ in length by up to this factor.
_TOLERANCE = 1.11


def stamp_format(values: np.ndarray, name: str) -> str | None:
    """The format that numbers clearly have, or `None`. Numbers that only may have one raise."""
    if np.any((values % 1 != 0) | (values < 0) | (values >= 1e14)):
        return None
    distinct = np.unique(values).astype(np.int64)[:_SAMPLED_TIMES]
    for format in _CLEAR:
        centuries = distinct // 10 ** (_width(format) - 2)
        # One mistyped date must not turn all the others into numbers.
        if np.isin(centuries, (19, 20)).all() and np.isnan(_seconds(distinct, format)).mean() < 0.3:
            return format
    if formats := [format for format in _POSSIBLE if _is_plausible(distinct, format, name)]:
        options = " or ".join(f"`date_format={format!r}`" for format in formats)
        raise ValueError(
            f"The column {name!r} may hold dates or clock times without their marks, such as "
            f"{distinct[-1]}. If so, pass {options}. If not, pass `date_format='number'`."
        )
    return None


def stamp_text(text: pd.Series, format: str) -> pd.Series:
    """With the leading zeros that digits lose when they are stored as numbers."""
    if not re.fullmatch("(%[YymdjHMS])+", format):
        return text
    return text.str.removesuffix(".0").str.zfill(_width(format))


def _width(format: str) -> int:
    return len(datetime.datetime(2000, 1, 1).strftime(format))


def _seconds(stamps: np.ndarray, format: str) -> np.ndarray:
    """NaN where a stamp does not fit the format."""
    text = stamp_text(pd.Series(stamps.astype(str)), format)
    dates = pd.to_datetime(text, format=format, errors="coerce")
    fits = (dates.dt.strftime(format) == text) & dates.dt.year.between(1700, 2099)
    return (dates - pd.Timestamp(1970, 1, 1)).dt.total_seconds().where(fits).to_numpy()


def _is_plausible(stamps: np.ndarray, format: str, name: str) -> bool:
    """Whether all fit the format, it changes their spacing, and that is unlikely to be chance."""
    width = _width(format)
    if len(stamps) < 3 or not 10 ** (width - 2) <= stamps[-1] < 10**width:
        return False
    seconds = _seconds(stamps, format)
    if np.isnan(seconds).any():
        return False
    plain, read = np.diff(stamps), np.diff(seconds)
    if (read / plain).max() < _TOLERANCE * (read / plain).min():
        return False
    is_long = width > 4 and stamps[0] >= 10 ** (width - 2)
    if is_long and (len(stamps) >= 20 or "date" in name.lower()):
        return True
    # Planned times such as 0, 25, 50, 100 often fit hours and minutes by chance.
    if stamps[0] == 0 and stamps[-1] <= 200:
        return False
    least = 0.75 if width > 4 else 0.9
    return _even_share(np.diff(np.sort(seconds))) > max(_even_share(plain), least)


def _even_share(steps: np.ndarray) -> float:
    return float(np.mean(np.abs(np.log(steps / np.median(steps))) < np.log(_TOLERANCE)))
