"""The time and the states, where the user does not name them."""

import numpy as np
import pandas as pd

from . import names
from .cells import either_numbers, sampled


def time_columns(cells: pd.DataFrame, units: list[str], free: list[int]) -> list[int]:
    header = list(cells.columns)
    units = [names.unit_of(name) or unit for name, unit in zip(header, units, strict=True)]
    free = [k for k in free if not names.is_temperature_unit(units[k])]
    clear = [k for k in free if not _may_be_temperature(header[k]) or names.is_time_unit(units[k])]
    found = (
        [k for k in clear if names.is_time(header[k])]
        or [k for k in clear if names.suggests_time(header[k])]
        or [k for k in free[:1] if names.is_time_unit(units[k])]
        or [k for k in free if _may_be_temperature(header[k]) and _counts_time(cells.iloc[:, k])]
    )
    found.sort(key=lambda k: names.bare(header[k]))
    is_pair = [names.bare(header[k]) for k in found] == ["date", "time"]
    if len(found) == 1 or (is_pair and _is_date_and_clock(*(cells.iloc[:, k] for k in found))):
        return found
    doubts = [f"{header[k]!r} may be a temperature. " for k in free if k not in clear]
    if found:
        doubts = [f"The times may be in {' or '.join(repr(header[k]) for k in found)}. "]
    raise ValueError(
        f"{''.join(doubts)}Name the column of times with `time=`, or the columns that together "
        "give a date. If there is none, give the time between rows as `step=`. "
        f"{names.listing(header)}"
    )


def _may_be_temperature(name: str) -> bool:
    """As are `T` and `T_s`, that of a surface."""
    return name[0] == "T" and not name[1:2].isalpha() and names.suggests_time(name)


def _counts_time(column: pd.Series) -> bool:
    """Measured temperatures are not dates, do not start at zero, and are not evenly spaced."""
    values, words = sampled(column)
    if words or not len(values):
        return len(words) > len(values)
    values = np.unique(either_numbers(column)[0])
    steps = np.diff(values[~np.isnan(values)])
    return bool(values[0] == 0 or (len(steps) > 1 and np.allclose(steps, steps[0], 1e-6, 0)))


def _is_date_and_clock(date: pd.Series, time: pd.Series) -> bool:
    day, clock = (str(column.iloc[0]).removesuffix(" 00:00:00") for column in (date, time))
    return ":" not in day and ":" in clock[:3]


def state_columns(cells: pd.DataFrame, free: list[int], time: list[int]) -> list[int]:
    """All but the columns that only keep the books. A column that may be either raises."""
    states = [k for k in free if _is_state(cells.iloc[:, k])]
    # Tables keep their indices and labels in front of the times.
    front = [k for k in states if k < min(time)] if time else states[:-1][:1]
    if front and all(_is_numbering(_whole_numbers(cells.iloc[:, k])) for k in front):
        raise _numbering_error(cells.columns[front[-1]])
    return states


def _is_state(column: pd.Series) -> bool:
    name = str(column.name)
    values, words = sampled(column)
    if names.is_unnamed(name):
        return False
    if words and (names.suggests_notes(name) or names.suggests_label(name)):
        return False
    if not len(values) and len(words) < 2:
        return False
    # Beside the times, a lone T or t is a temperature or the like.
    if names.suggests_time(name) and name[1:2].isalpha():
        raise ValueError(
            f"The column {name!r} seems to hold times too. Choose the times with `time=`, which "
            "takes several columns for the parts of a date, and list the measured columns in "
            "`states=`."
        )
    if not len(values):
        raise ValueError(
            f"The column {name!r} holds text, such as {words[0]!r}. If it tells runs apart, name "
            "it in `trajectory=`. If it says what each row measures, name it in `variable=`. "
            "Otherwise, list the measured columns in `states=`."
        )
    whole = _whole_numbers(column)
    if not len(whole):
        return True
    counts, steps = np.unique(whole, return_counts=True)[1], np.diff(whole)
    if names.suggests_index(name) or names.suggests_label(name):
        repeats = len(counts) < len(whole)
        # A counter may skip rows or start again with each run, or else be shuffled.
        is_counter = np.sum(np.abs(steps) == 1) > len(steps) / 2
        is_counter |= not repeats and np.ptp(whole) < len(whole)
        # Labels that split the runs are refused once the runs are known.
        if is_counter or len(counts) == 1 or (repeats and names.suggests_label(name)):
            return False
        raise _numbering_error(name)
    in_equal_blocks = np.count_nonzero(steps) < len(counts) and counts.min() == counts.max() > 2
    if in_equal_blocks and _is_numbering(whole):
        raise _numbering_error(name)
    return True


def _whole_numbers(column: pd.Series) -> np.ndarray:
    """The column's numbers if all are whole, and otherwise none."""
    values, words = sampled(column)
    if not words and np.all(values % 1 == 0):
        values = either_numbers(column)[0]
        values = values[np.isfinite(values)]
    return values[: None if not words and np.all(values % 1 == 0) else 0]


def _is_numbering(whole: np.ndarray) -> bool:
    distinct = np.unique(whole)
    is_consecutive = len(distinct) > 1 and np.all(np.diff(distinct) == 1)
    return bool(is_consecutive and distinct[0] in (0, 1) and len(whole) > 3)


def _numbering_error(name: object) -> ValueError:
    return ValueError(
        f"The column {name!r} seems to number the rows or the runs. If it tells runs apart, name "
        "it in `trajectory=`. Otherwise, list the measured columns in `states=`."
    )
