"""From cells to text and numbers."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype

# By decimal mark. The other mark, a space or an apostrophe may group the thousands.
NUMBER = {
    mark: rf"[+-]?(?:(?:[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+|[0-9]+)(?:[{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, group in (".,", ",.")
}
ANY_NUMBER = "|".join(NUMBER.values())
_MISSING = r"(?i)|-+|[.?–—]|-?nan|nat|n/?a|null|none|#n/a|#(?:div/0|value|num|ref)!"
# What kind of column this is shows in its first few distinct cells.
_SAMPLED_CELLS = 200


def is_blank(cells: Any) -> Any:
    return cells.isna() | cells.isin([""])


def refuse(column: pd.Series, bad: Any, problem: str) -> None:
    """Raise for the first bad cell, if any. `{row}` in `problem` stands for its row."""
    if np.any(bad):
        k = int(np.argmax(bad))
        row, problem = column.index[k], problem.replace("{row}", str(column.index[k]))
        cell = "an empty cell" if is_blank(column).iloc[k] else repr(str(column.iloc[k]))
        raise ValueError(f"Row {row}, column {column.name!r}: {cell} {problem}")


def as_text(column: pd.Series) -> pd.Series:
    text = column.astype("string").fillna("")
    return text.str.normalize("NFKC").str.replace("−", "-").str.strip()


def text_cells(column: pd.Series) -> pd.Series:
    """All but the cells that already hold numbers."""
    if is_numeric_dtype(column) and not is_complex_dtype(column):
        column = column.iloc[:0]
    elif not isinstance(column.dtype, pd.StringDtype):
        column = column.loc[[not isinstance(cell, float | int) for cell in column]]
    return as_text(column)


def numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where there is none, and which cells are neither numbers nor missing."""
    text = text_cells(column)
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


def either_numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """As `numbers`, with the decimal mark that fits more cells."""
    return min((numbers(column, mark) for mark in ".,"), key=lambda reading: reading[1].sum())


def sampled(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The finite numbers and the words among a column's first distinct cells."""
    cells = column.drop_duplicates().iloc[:_SAMPLED_CELLS]
    values, bad = either_numbers(cells)
    return values[np.isfinite(values)], as_text(cells.loc[bad]).tolist()
