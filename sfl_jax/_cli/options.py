"""Arguments that several commands take."""

import csv
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

ModelFile = Annotated[Path, Argument(help="A model file from `sfl fit` or `sfl.save`.")]
Tables = Annotated[
    list[Path], Argument(help="CSV, TSV, Parquet or Excel files, each with its own runs.")
]
CsvFile = Annotated[
    Path | None, Option("--out", "-o", help="A CSV file. By default, standard output.")
]
Lead = Annotated[
    int | None, Option(min=0, help="How many samples of each test run are given, to start from.")
]
Plot = Annotated[Path | None, Option(help="Draw the first three runs, in a PNG, PDF or SVG file.")]
Input = Annotated[str | None, Option(help="One constant value per input.")]
Force = Annotated[bool, Option("--force", help="Replace output files that exist.")]


def _option(name: str, kind: Any, text: str, default: Any = None, **more: Any) -> inspect.Parameter:
    flags = [f"--{name.replace('_', '-')}"] if kind is bool else []
    annotation = Annotated[kind, Option(*flags, help=text, **more)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


_Names, _Text = list[str] | None, str | None

NO_CACHE = _option("no_cache", bool, "Keep no compiled programs.", False, envvar="SFL_NO_CACHE")

# The keywords of `read_table`, for every command that has a `reading` argument.
READING = (
    _option("time", _Names, "The column of times, or several, as in date,time."),
    _option("trajectory", _Names, "The column that tells runs apart."),
    _option("variable", _Text, "In long form, the column that names the quantity."),
    _option("value", _Text, "In long form, the column of measurements."),
    _option(
        "replicates", Literal["runs", "measurements"] | None, "What columns that share a name are."
    ),
    _option("missing", _Names, "A code for a missing value, such as -999. Repeat it for more."),
    _option("skip_rows", _Names, "Rows to leave out, as in 2,40."),
    _option("step", float | None, "The time between rows, if no column gives times."),
    _option("merge", bool, "Take rows as one run, though they look like more.", False),
    _option("rollover", bool | None, "Whether a clock time that goes back is on the next day."),
    _option("time_zone", _Text, "Of dates that give none, such as Europe/Berlin."),
    _option("separator", _Text, "Between cells, if it is not found by itself."),
    _option("decimal", Literal[".", ","] | None, "The decimal mark, if it is ambiguous."),
    _option("date_format", _Text, "Such as %d/%m/%Y, if it is ambiguous."),
    _option("sheet", _Text, "The sheet of a workbook."),
    _option("encoding", str, "Of a text file.", "utf-8-sig"),
)


def table_options(given: dict[str, Any]) -> dict[str, Any]:
    """The values of `READING`, as `read_table` takes them."""
    listed = {name: names(given[name]) for name in ("time", "trajectory")}
    return given | listed | {"skip_rows": [int(row) for row in names(given["skip_rows"])]}


def names(values: Sequence[str] | None) -> list[str]:
    """From a repeated option or a list with commas, in which a name may be quoted."""
    return [name for row in csv.reader(values or [], skipinitialspace=True) for name in row]
