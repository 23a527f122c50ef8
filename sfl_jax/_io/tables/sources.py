"""From a file or a DataFrame to named columns of cells."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle

from .cells import ANY_NUMBER
from .header import SEARCHED_ROWS, Rows, columns_found, is_comment, under_header
from .options import Options

# In order of preference, since a comma or a space can also be part of a number.
_SEPARATORS = "\t;|, "
# Formats that hold arrays and not one table, and the function that opens each.
_ARRAY_FORMATS = {
    ".mat": ("a MATLAB", "scipy.io.loadmat"),
    ".nc": ("a netCDF", "xarray.open_dataset"),
    **dict.fromkeys((".npy", ".npz"), ("a NumPy", "numpy.load")),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), ("an HDF5", "h5py.File")),
}


def read_cells(source: Any, options: Options) -> tuple[pd.DataFrame, str | None]:
    """The cells under the header, and the separator if there is one."""
    if not isinstance(source, str | os.PathLike):
        return _from_frame(source, options), None
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    if suffix in _ARRAY_FORMATS:
        kind, opener = _ARRAY_FORMATS[suffix]
        raise ValueError(
            f"{path} is {kind} file, not a table. In Python, open it with `{opener}` and pass "
            "the arrays to `sfl.Trajectories(ts, xs)`. Or save them as CSV, with a row of names."
        )
    if suffix in (".parquet", ".pq"):
        with _opened(path) as file:
            frame = pd.read_parquet(file)
        return _from_frame(frame, options), None
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        with _opened(path) as file:
            sheets = pd.read_excel(file, None, header=None, dtype=object, na_filter=False)
        return under_header(_sheet_rows(sheets, options), options, None), None
    with _opened(path) as file:
        content = file.read()
    try:
        text = content.decode(options.encoding)
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} is not text in {options.encoding.removesuffix('-sig')}. Save it as CSV in "
            "UTF-8, or name its encoding, such as `encoding='cp1252'` or `encoding='utf-16'`."
        ) from None
    separator = options.separator or _find_separator(text)
    return under_header(dict(_split(text, separator)), options, separator), separator


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Decompressed, if its name says so."""
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            yield handles.handle
    except Exception as error:  # Each format's library has exceptions of its own.
        raise ValueError(
            f"{path} cannot be read as a {path.suffix} file. Save it again, or as CSV. "
            f"The reader said: {error}"
        ) from error


def _from_frame(source: Any, options: Options) -> pd.DataFrame:
    frame = source.to_pandas() if hasattr(source, "to_pandas") else source
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"`source` must be a path, a DataFrame or a list of them, got {type(source).__name__}. "
            "For arrays, use `sfl.Trajectories(ts, xs)`."
        )
    if frame.index.name is None and isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
        frame = frame.rename_axis("time")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.set_axis([str(name).strip() for name in frame.columns], axis=1)
    return frame.set_axis(range(1, len(frame) + 1)).drop(options.skip_rows, errors="ignore")


def _sheet_rows(sheets: dict[Any, pd.DataFrame], options: Options) -> Rows:
    def rows(frame: pd.DataFrame) -> Rows:
        stripped = frame.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
        return dict(enumerate(stripped.to_numpy().tolist(), 1))

    found = {
        name: max((columns_found(row, options) for row in rows(top).values()), default=-1)
        for name, top in ((name, frame.head(SEARCHED_ROWS)) for name, frame in sheets.items())
    }
    best = [name for name in sheets if found[name] == max(found.values())]
    if options.sheet not in sheets and (options.sheet is not None or len(best) > 1):
        raise ValueError(f"Choose one of the workbook's sheets with `sheet=`: {list(sheets)}.")
    return rows(sheets[options.sheet or best[0]])


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    if len(separator) != 1:
        raise ValueError(f"`separator=` must be one character, got {separator!r}.")
    lines: Any = io.StringIO(text, newline=None)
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
    """The one that gives the most numbers in the last rows."""
    tail = "\n".join(text.rstrip().rsplit("\n", SEARCHED_ROWS)[-SEARCHED_ROWS:])
    number = re.compile(ANY_NUMBER)

    def numbers(separator: str) -> int:
        rows = (row for _, row in _split(tail, separator) if row and not is_comment(row))
        return sum(bool(number.fullmatch(cell)) for row in rows if len(row) > 1 for cell in row)

    counts = {separator: numbers(separator) for separator in _SEPARATORS}
    # Spaces also split titles and dates, so they must win clearly.
    counts[" "] //= 2
    return max(counts, key=lambda separator: (counts[separator], separator in tail))
