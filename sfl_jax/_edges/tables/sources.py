"""From a file or a DataFrame to named columns of cells."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from .columns import Roles
from .values import NUMBER

Rows = dict[int, list[Any]]  # By their number in the file.

# In order of preference, since a comma or a space can also be part of a number.
_SEPARATORS = "\t;|, "
# The header is looked for in this many rows, and the separator in as many at the end.
_SEARCHED_ROWS = 500


def read_cells(
    source: Any, roles: Roles, separator: str | None, sheet: str | None, encoding: str
) -> tuple[pd.DataFrame, str | None]:
    """The cells under the header, and the separator if there is one."""
    if not isinstance(source, str | os.PathLike):
        return _from_frame(source), None
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    if suffix in (".parquet", ".pq"):
        return _from_frame(_read_binary(pd.read_parquet, path)), None
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        as_typed = {"header": None, "dtype": object, "na_filter": False}
        sheets = _read_binary(pd.read_excel, path, sheet_name=None, **as_typed)
        return _under_header(_sheet_rows(sheets, sheet, roles), roles, None), None
    try:
        text = path.read_text(encoding)
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} is not text in {encoding.removesuffix('-sig')}. Save it as CSV in UTF-8, or "
            "name its encoding, such as `encoding='cp1252'` or `encoding='utf-16'`."
        ) from None
    separator = separator or _find_separator(text)
    return _under_header(dict(_split(text, separator)), roles, separator), separator


def _read_binary(reader: Callable[..., Any], path: Path, **options: Any) -> Any:
    with path.open("rb") as file:
        try:
            return reader(file, **options)
        except Exception as error:  # Each format's library has exceptions of its own.
            raise ValueError(
                f"{path} cannot be read as a {path.suffix} file. Save it again, or as CSV. "
                f"The reader said: {error}"
            ) from error


def _from_frame(source: Any) -> pd.DataFrame:
    frame = source.to_pandas() if hasattr(source, "to_pandas") else source
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"`source` must be a path or a DataFrame, got {type(source).__name__}. For arrays, "
            "use `sfl.Trajectories(ts, xs)`."
        )
    if frame.index.name is None and isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
        frame = frame.rename_axis("time")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.set_axis([str(name).strip() for name in frame.columns], axis=1)
    return frame.set_axis(range(1, len(frame) + 1))


def _sheet_rows(sheets: dict[Any, pd.DataFrame], sheet: str | None, roles: Roles) -> Rows:
    def rows(frame: pd.DataFrame) -> Rows:
        stripped = frame.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
        return dict(enumerate(stripped.to_numpy().tolist(), 1))

    found = {
        name: max((roles.found_in(_names(row)) for row in rows(top).values()), default=-1)
        for name, top in ((name, frame.head(_SEARCHED_ROWS)) for name, frame in sheets.items())
    }
    best = [name for name in sheets if found[name] == max(found.values())]
    if sheet not in sheets and (sheet is not None or len(best) > 1):
        raise ValueError(f"Choose one of the workbook's sheets with `sheet=`: {list(sheets)}.")
    return rows(sheets[sheet or best[0]])


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    if len(separator) != 1:
        raise ValueError(f"`separator=` must be one character, got {separator!r}.")
    lines: Any = io.StringIO(text)
    if separator == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            yield number, [cell.strip() for cell in row]
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Row {number} is not a table row ({error}). Is a quote open?") from None


def _find_separator(text: str) -> str:
    """The one that gives the most numbers."""
    tail = "\n".join(text.rstrip().rsplit("\n", _SEARCHED_ROWS)[-_SEARCHED_ROWS:])
    number = re.compile("|".join(NUMBER.values()))

    def numbers(separator: str) -> int:
        rows = (row for _, row in _split(tail, separator) if row and not _is_comment(row))
        return sum(bool(number.fullmatch(cell)) for row in rows if len(row) > 1 for cell in row)

    counts = {separator: numbers(separator) for separator in _SEPARATORS}
    # Spaces also split titles and dates, so they must win clearly.
    counts[" "] //= 2
    return max(counts, key=lambda separator: (counts[separator], separator in tail))


def _is_comment(row: list[Any]) -> bool:
    """Not `#N/A`, nor a label such as `#1` at the start of a full row."""
    first = str(row[0])
    alone = all(cell == "" for cell in row[1:])
    return first.startswith("#") and (first[1:2] in " #" or (alone and first != "#N/A"))


def _names(row: list[Any]) -> list[str]:
    return [str(cell) if k else str(cell).lstrip("# ") for k, cell in enumerate(row)]


def _under_header(rows: Rows, roles: Roles, separator: str | None) -> pd.DataFrame:
    filled = [number for number, row in rows.items() if any(cell != "" for cell in row)]
    if not filled:
        raise ValueError("The table is empty.")

    def likeness(number: int) -> tuple[int, ...]:
        names = _names(rows[number])
        words = sum(name[:1].isalpha() for name in names)
        return roles.found_in(names), min(words, 2), not _is_comment(rows[number]), words

    top = max(filled[:_SEARCHED_ROWS], key=likeness)
    header = _names(rows[top])
    header = header[1:] if separator == " " and not header[0] else header  # As in "# t x y".
    least = max((k + 1 for k, name in enumerate(header) if name), default=0)
    body, width = {}, len(header)
    for number, row in islice(rows.items(), list(rows).index(top) + 1, None):
        if not any(cell != "" for cell in row):
            row = []
        elif _is_comment(row):
            continue
        elif separator is not None:
            _check_row(number, row, least, width, separator)
        body[number] = row[:width] + [""] * (width - len(row))
    kind = object if separator is None else "string"
    return pd.DataFrame(list(body.values()), list(body), header, kind)


def _check_row(number: int, row: list[str], least: int, width: int, separator: str) -> None:
    if any("\n" in cell and cell.count(separator) >= least - 1 for cell in row):
        raise ValueError(f"Row {number} opens a quote that swallows the next rows. Close it.")
    if len(row) < least or any(row[width:]):
        raise ValueError(
            f"Row {number} has {len(row)} cells, but the header has {least}: "
            f"{separator.join(row)[:80]!r}. Complete or remove the row, quote cells that hold "
            f"{separator!r}, or pass another `separator=`."
        )
