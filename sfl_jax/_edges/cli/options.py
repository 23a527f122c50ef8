"""Arguments that several commands take."""

import csv
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

ModelFile = Annotated[Path, Argument(help="A model file from `sfl fit` or `sfl.save`.")]
Force = Annotated[bool, Option("--force", help="Replace output files that exist.")]

Time = Annotated[str | None, Option(help="The column of times. Found if named t, time, date...")]
Step = Annotated[float | None, Option(help="The time between rows, if no column gives times.")]
Trajectory = Annotated[list[str] | None, Option(help="The column that tells runs apart.")]
Merge = Annotated[bool, Option("--merge", help="Take rows as one run, though they look like more.")]
Separator = Annotated[str | None, Option(help="Between cells, if it is not found by itself.")]
Decimal = Annotated[Literal[".", ","] | None, Option(help="The decimal mark, if it is ambiguous.")]
DateFormat = Annotated[str | None, Option(help="Such as %d/%m/%Y, if it is ambiguous.")]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook.")]
Encoding = Annotated[str, Option(help="Of a text file.")]

_TABLE_OPTIONS = (
    "time",
    "step",
    "merge",
    "separator",
    "decimal",
    "date_format",
    "sheet",
    "encoding",
)


def table_options(arguments: dict) -> dict:
    """The keywords of `read_table` that `sfl fit` and `sfl simulate` share."""
    shared = {name: arguments[name] for name in _TABLE_OPTIONS}
    return shared | {"trajectory": names(arguments["trajectory"])}


def names(values: list[str] | None) -> list[str]:
    """From a repeated option or a list with commas, in which a name may be quoted."""
    return [name for row in csv.reader(values or [], skipinitialspace=True) for name in row]
