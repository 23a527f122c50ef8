"""Trajectories from tables. Most files here need pandas, so they load on first use."""

from collections.abc import Sequence
from typing import Any, Literal

from ..._data import InputMode, Trajectories
from .options import checked_options

Names = str | Sequence[str] | None
Code = str | float | int


def read_table(
    source: Any,
    *,
    time: Names = None,
    states: Names = None,
    inputs: Names = None,
    input_mode: InputMode | None = None,
    trajectory: Names = None,
    variable: str | None = None,
    value: str | None = None,
    replicates: Literal["runs", "measurements"] | None = None,
    missing: Code | Sequence[Code] | None = None,
    skip_rows: int | Sequence[int] | None = None,
    step: float | int | None = None,
    merge: bool = False,
    rollover: bool | None = None,
    time_zone: str | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> Trajectories:
    """Read trajectories from a table with one row per sample, in any order.

    Names match whatever their case, padding, or unit in brackets. An empty cell is a missing
    measurement. A table that can be read in two ways raises an error, which names the option
    that settles it.

    Args:
        source: A DataFrame, or the path of a CSV, TSV, Parquet or Excel file. Text files may be
            compressed. In a list of these, each holds its own runs.
        time: The column of times, or the columns that together give a date. Dates count in
            seconds. By default, the one column with a name such as `t`, `time_s` or `date`.
        states: The measured columns. By default, all that have no other role, except indices,
            notes and empty columns.
        inputs: The columns of inputs.
        input_mode: Required with `inputs`: `"held"` or `"smooth"`, as in `Trajectories`.
        trajectory: The column, or columns, whose labels tell runs apart. Runs are sorted by them.
        variable: In a table with one row per measurement, the column that names the quantity.
        value: In such a table, the column of measurements.
        replicates: Whether columns that share a name, or are numbered as `OD_1` and `OD_2`, are
            separate `"runs"` or repeated `"measurements"` of one run.
        missing: Numbers or words that stand for a missing measurement, such as `-999`. With `""`
            among them, any other number that looks like such a code is read as measured.
        skip_rows: Rows to leave out, counted from 1 as in the error messages.
        step: In place of `time`: the constant time from one row to the next.
        merge: Take rows as one run even where they look like several.
        rollover: For clock times with no date: whether a time that goes back is on the next day.
        time_zone: Of dates that give none, such as `"Europe/Berlin"`.
        separator: Between the cells of a text file; `" "` is any white space.
        decimal: The decimal mark of numbers that are written as text.
        date_format: Of the times, such as `"%d/%m/%Y"`, or `"number"` if they are not dates.
        sheet: The name of a sheet in a workbook.
        encoding: Of a text file.
    """
    keywords = dict(locals())
    from .reading import read

    return read(keywords.pop("source"), checked_options(**keywords))[0]
