"""The measurements: their decimal mark, and the codes that stand for missing ones."""

import re

import numpy as np
import pandas as pd

from .cells import NUMBER, either_numbers, numbers, refuse, text_cells

_GROUPED = "[+-]?[1-9][0-9]{{0,2}}{}[0-9]{{3}}"
_AMBIGUOUS = "may hold a decimal mark or a thousands mark. Pass `decimal='.'` or `decimal=','`."
# Nines, the ends of 16-bit integers, and the fill values of well logs and of netCDF.
_CODE = r"-?(?:99+(?:\.9+)?|9\.99+|999\.25|8888+|3276[78]|65535|[\d.]+e\+3\d)"


def find_decimal(columns: list[pd.Series], separator: str | None, missing: list[str]) -> str:
    texts = [text.loc[~text.isin(missing)] for text in map(text_cells, columns)]
    cells = pd.concat(texts)
    point, comma = (cells.str.fullmatch(NUMBER[mark]).sum() for mark in ".,")
    decimal = "." if point >= comma else ","
    # A point is a decimal point, except beside semicolons: they come with decimal commas.
    marks = "[.,]" if separator == ";" else ","
    for text in texts:
        if point == comma:
            refuse(text, text.str.fullmatch(_GROUPED.format(marks)), _AMBIGUOUS)
        _check_thousands(text, decimal)
    return decimal


def _check_thousands(text: pd.Series, decimal: str) -> None:
    """Whatever the rest of the table shows, 1.000 is closer to 850 as a thousand than as one."""
    pattern = _GROUPED.format(f"[{decimal}]")
    text = text.loc[text.str.contains("[0-9]")]
    if not text.str.fullmatch(f"{pattern}|[+-]?[0-9]{{1,3}}").all():
        return
    grouped = text.str.fullmatch(pattern).to_numpy(bool)
    sizes = np.abs(numbers(text, decimal)[0])
    whole = np.pad(np.where(grouped, 0, sizes), 1)
    refuse(text, grouped & (np.maximum(whole[:-2], whole[2:]) > 1000**0.5 * sizes), _AMBIGUOUS)


def measurements(cells: pd.DataFrame, decimal: str, missing: list[str]) -> np.ndarray:
    """One column of floats for each, with NaN where nothing was measured."""
    codes = [either_numbers(pd.Series([code], dtype="string"))[0][0] for code in missing]
    result = np.empty(cells.shape)
    for k, (_, column) in enumerate(cells.items()):
        values, bad = numbers(column, decimal)
        text = text_cells(column) if missing else column.iloc[:0]
        coded = column.index.isin(text.loc[text.isin(missing)].index)
        for code in codes:
            coded |= (values == code) | (values == np.float32(code))
        values = np.where(coded, np.nan, values)
        refuse(
            column,
            (bad & ~coded) | np.isinf(values),
            f"is not a finite number with the decimal mark {decimal!r}. Correct it, name it in "
            "`missing=` if it stands for no measurement, leave the row out with "
            "`skip_rows={row}`, choose other columns with `states=`, or pass another `decimal=`.",
        )
        if "" not in missing and (code := stray_code(values)) is not None:
            refuse(
                column,
                values == code,
                "is far from the other values, like a code for a missing one. If it is, pass "
                f"`missing={code:.7g}`. If it was measured, pass `missing=''`.",
            )
        result[:, k] = values
    return result


def stray_code(values: np.ndarray) -> float | None:
    """A value that is spelled like a code for missing data, and lies far from all the rest."""
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    ends = np.union1d(distinct[:3], distinct[-3:])  # A column may use several codes.
    codes = [end for end in ends if re.fullmatch(_CODE, f"{end:.7g}")]
    rest = np.setdiff1d(distinct, codes)
    for code in codes:
        if code < 0 and np.all(rest >= 0):
            return float(code)
        # A column of only 0 and 99 is a switch.
        can_tell = len(rest) > 1 or code < 0
        if can_tell and np.abs(rest - code).min() > max(np.ptp(rest), abs(code) / 2):
            return float(code)
    return None
