"""Arguments that several commands take."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from .._io.tables.options import Options

ModelFile = Annotated[Path, Argument(help="A model file from `sfl fit` or `sfl.save`.")]
Force = Annotated[bool, Option("--force", help="Replace output files that exist.")]

Time = Annotated[list[str] | None, Option(help="The column of times, or several, as in date,time.")]
Step = Annotated[float | None, Option(help="The time between rows, if no column gives times.")]
Trajectory = Annotated[list[str] | None, Option(help="The column that tells runs apart.")]
Merge = Annotated[bool, Option("--merge", help="Take rows as one run, though they look like more.")]
Variable = Annotated[str | None, Option(help="In long form, the column that names the quantity.")]
Value = Annotated[str | None, Option(help="In long form, the column of measurements.")]
Replicates = Annotated[
    Literal["runs", "measurements"] | None, Option(help="What columns that share a name are.")
]
Missing = Annotated[
    list[str] | None, Option(help="A code for a missing value, such as -999. Repeat it for more.")
]
SkipRows = Annotated[list[str] | None, Option(help="Rows to leave out, as in 2,40.")]
Rollover = Annotated[
    bool | None, Option(help="Whether a clock time that goes back is on the next day.")
]
TimeZone = Annotated[str | None, Option(help="Of dates that give none, such as Europe/Berlin.")]
Separator = Annotated[str | None, Option(help="Between cells, if it is not found by itself.")]
Decimal = Annotated[Literal[".", ","] | None, Option(help="The decimal mark, if it is ambiguous.")]
DateFormat = Annotated[str | None, Option(help="Such as %d/%m/%Y, if it is ambiguous.")]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook.")]
Encoding = Annotated[str, Option(help="Of a text file.")]


def table_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `read_table` that `sfl fit` and `sfl simulate` share."""
    own = ("states", "inputs", "input_mode")
    shared = {name: arguments[name] for name in Options._fields if name not in own}
    listed = {name: names(shared[name]) for name in ("time", "trajectory")}
    return shared | listed | {"skip_rows": [int(row) for row in names(shared["skip_rows"])]}


def names(values: Sequence[str] | None) -> list[str]:
    """From a repeated option or a list with commas, in which a name may be quoted."""
    return [name for row in csv.reader(values or [], skipinitialspace=True) for name in row]
