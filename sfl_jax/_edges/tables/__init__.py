"""Trajectories from tables. The other files here need pandas, so they load on first use."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..._data import InputMode, Trajectories

Names = str | Sequence[str] | None


def read_table(
    source: Any,
    *,
    time: str | None = None,
    states: Names = None,
    inputs: Names = None,
    input_mode: InputMode | None = None,
    trajectory: Names = None,
    step: float | None = None,
    merge: bool = False,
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
        source: A DataFrame, or the path of a CSV, TSV, Parquet or Excel file.
        time: The column of times. Dates count in seconds. By default, the one column with a name
            such as `t`, `time`, `date` or `year`.
        states: The measured columns. By default, all that have no other role.
        inputs: The columns of inputs.
        input_mode: Required with `inputs`: `"held"` or `"smooth"`, as in `Trajectories`.
        trajectory: The column, or columns, whose labels tell runs apart. Runs are sorted by them.
        step: In place of `time`: the constant time from one row to the next.
        merge: Take rows as one run even where they look like several.
        separator: Between the cells of a text file; `" "` is any white space.
        decimal: The decimal mark of numbers that are written as text.
        date_format: Of times that are written as text, such as `"%d/%m/%Y"`.
        sheet: The name of a sheet in a workbook.
        encoding: Of a text file.
    """
    from .columns import Roles
    from .runs import check_unused_labels, split_runs
    from .sources import read_cells
    from .values import measurements, times

    if bool(_listed(inputs)) != (input_mode is not None):
        raise ValueError(
            "`inputs=` and `input_mode=` go together. Pass `input_mode='held'` if each value "
            "applies until the next row, or `input_mode='smooth'` for samples of a smooth signal."
        )
    if step is not None and (time is not None or not 0 < step < float("inf")):
        raise ValueError("`step=` must be a positive number, and takes the place of `time=`.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal=` must be '.' or ',', got {decimal!r}.")

    roles = Roles(_listed(time), _listed(states), _listed(inputs), _listed(trajectory))
    cells, separator = read_cells(source, roles, separator, sheet, encoding)
    table = roles.select(cells, needs_time=step is None)
    if not merge:
        check_unused_labels(table)
    xs, us, mark = measurements(table, decimal, separator)
    ts = np.arange(len(xs)) if step else times(table.time.iloc[:, 0], mark, date_format)
    runs = split_runs(table, ts, xs, merge)
    ts_by_run = [step * np.arange(len(rows)) if step else ts[rows] for rows in runs]
    return Trajectories(
        ts_by_run,
        [xs[rows] for rows in runs],
        None if input_mode is None else [us[rows] for rows in runs],
        input_mode=input_mode,
        state_names=list(table.states),
        input_names=list(table.inputs),
    )


def _listed(names: Any) -> list[str]:
    if names is None:
        return []
    return [str(name).strip() for name in ([names] if isinstance(names, str | int) else names)]
