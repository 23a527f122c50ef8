"""Which rows name the columns, which give their units, and which hold data."""

import re
from itertools import islice
from typing import Any

import pandas as pd

from .cells import is_blank
from .names import bare, is_time, is_time_unit, is_unnamed, matches, suggests_time
from .options import Options

Rows = dict[int, list[Any]]  # By their number in the file.

SEARCHED_ROWS = 500
_UNIT_ROWS = 3
# No digit, brackets, or a start like that of m2, 1/s, 10^6 cells and 1000 t.
_UNIT = r"\D*|[(\[].*[)\]]|(?:[^\W\d]|[°%×*/#$]|1/|10+[\^* ]|10[-⁻²³⁴-⁹]|1[eE]\S+ ).*"
_DATE = r"\d:\d\d|\d[-/.]\w+[-/.]\d|\b(?:19|20)\d\d\b"


def columns_found(row: list[Any], options: Options) -> int:
    """How many of the wanted columns a row would name, were it the header."""
    names = _names(row)
    named = sum(bool(matches(name, names)) for name in options.columns)
    return named + (not options.time and any(map(suggests_time, names)))


def is_comment(row: list[Any]) -> bool:
    """Not `#N/A`, nor a label such as `#1` at the start of a full row."""
    first = str(row[0])
    alone = all(cell == "" for cell in row[1:])
    return first.startswith("#") and (first[1:2] in " #" or (alone and first != "#N/A"))


def under_header(rows: Rows, options: Options, separator: str | None) -> pd.DataFrame:
    rows = {number: row for number, row in rows.items() if number not in options.skip_rows}
    top = _header_row(rows, options)
    header = _names(rows[top])
    header = header[1:] if separator == " " and not header[0] else header  # As in "# t x y".
    least = max((k + 1 for k, name in enumerate(header) if name), default=0)
    body, width = {}, len(header)
    for number, row in islice(rows.items(), list(rows).index(top) + 1, None):
        if not any(cell != "" for cell in row):
            row = []
        elif is_comment(row):
            continue
        elif separator is not None:
            _check_row(number, row, least, width, separator)
        body[number] = row[:width] + [""] * (width - len(row))
    kind = object if separator is None else "string"
    return pd.DataFrame(list(body.values()), list(body), header, kind)


def split_units(cells: pd.DataFrame, options: Options) -> tuple[pd.DataFrame, list[str]]:
    """The cells under any rows of units, and each column's unit. Every column gets a name."""
    header = [name or f"Unnamed: {k}" for k, name in enumerate(cells.columns)]
    kept = [not is_unnamed(h) or not is_blank(cells.iloc[:, k]).all() for k, h in enumerate(header)]
    cells = cells.set_axis(header, axis=1).loc[:, kept]
    header, units = list(cells.columns), [""] * cells.shape[1]
    read = {k for name in options.columns for k in matches(name, header)}
    read |= {
        k
        for k, name in enumerate(header)
        if suggests_time(name) or not (options.states or is_unnamed(name))
    }
    read -= {k for name in options.trajectory for k in matches(name, header)}
    for _ in range(min(_UNIT_ROWS, len(cells) - 1)):
        row = cells.iloc[0].astype(object).mask(is_blank(cells.iloc[0]), "").tolist()
        if not _are_units([row[k] for k in read]):
            break
        units = [unit or str(cell) for unit, cell in zip(units, row, strict=True)]
        cells = cells.iloc[1:]
    return cells, units


def _names(row: list[Any]) -> list[str]:
    return [str(cell) if k else str(cell).lstrip("# ") for k, cell in enumerate(row)]


def _header_row(rows: Rows, options: Options) -> int:
    filled = (number for number, row in rows.items() if any(cell != "" for cell in row))

    def likeness(number: int) -> tuple[int, ...]:
        row, names = rows[number], _names(rows[number])
        words = sum(name[:1].isalpha() for name in names)
        has_time = not options.time and any(map(is_time, names))
        return columns_found(row, options), min(words, 2), has_time, not is_comment(row), words

    top = max(islice(filled, SEARCHED_ROWS), key=likeness, default=None)
    if top is None:
        raise ValueError("The table is empty.")
    names, above = _names(rows[top]), rows.get(top - 1) or [""]
    # "days" names a column, unless it is the unit in a row under a full row of names.
    times = [name for name in names if suggests_time(name)]
    are_units = times and all(map(is_time_unit, times)) and _are_units(rows[top])
    words = {name for name in _names(above) if name[:1].isalpha() and not name.endswith(":")}
    is_full = len(words) == sum(map(bool, names)) and len(above) == len(names)
    is_asked_for = any(matches(name, names) for name in options.columns)
    # "year" and "day" are such common names that only units beside them tell otherwise.
    has_units = any(re.search("[/%^°]", bare(name)) for name in names)
    are_names = not has_units and not any(name.endswith("s") for name in times)
    if are_units and is_full and not (is_asked_for or are_names or is_comment(above)):
        return top - 1
    return top


def _are_units(row: list[Any]) -> bool:
    has_time_unit = any(is_time_unit(str(cell)) for cell in row)
    return all(
        (has_time_unit and str(cell) == "1")
        or (isinstance(cell, str) and re.fullmatch(_UNIT, cell) and not re.search(_DATE, cell))
        for cell in row
    )


def _check_row(number: int, row: list[str], least: int, width: int, separator: str) -> None:
    if any("\n" in cell and cell.count(separator) >= least - 1 for cell in row):
        raise ValueError(f"Row {number} opens a quote that swallows the next rows. Close it.")
    if len(row) < least or any(row[width:]):
        raise ValueError(
            f"Row {number} has {len(row)} cells, but the header has {least}: "
            f"{separator.join(row)[:80]!r}. Complete the row, leave it out with "
            f"`skip_rows={number}`, quote cells that hold {separator!r}, or pass another "
            "`separator=`."
        )
