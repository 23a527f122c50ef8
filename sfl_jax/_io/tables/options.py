"""What the user said about a table."""

import zoneinfo
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._data import InputMode


class Options(NamedTuple):
    """The keywords of `read_table`, with a list wherever it takes one item or several."""

    time: list[str]
    states: list[str]
    inputs: list[str]
    input_mode: InputMode | None
    trajectory: list[str]
    variable: list[str]
    value: list[str]
    replicates: str | None
    missing: list[str]
    skip_rows: list[int]
    step: float | int | None
    merge: bool
    rollover: bool | None
    time_zone: str | None
    separator: str | None
    decimal: str | None
    date_format: str | None
    sheet: str | None
    encoding: str
    # In place of `states`: the names in some equations, of which the table may have any.
    wanted: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        """Every column that is asked for by name."""
        return self.time + self.states + self.inputs + self.trajectory + self.variable + self.value


def checked_options(**keywords: Any) -> Options:
    for name in ("time", "states", "inputs", "trajectory", "variable", "value", "missing"):
        keywords[name] = [str(item).strip() for item in _listed(keywords[name])]
    keywords["skip_rows"] = [int(row) for row in _listed(keywords["skip_rows"])]
    options = Options(**keywords)
    if bool(options.inputs) != (options.input_mode is not None):
        raise ValueError(
            "`inputs=` and `input_mode=` go together. Pass `input_mode='held'` if each value "
            "applies until the next row, or `input_mode='smooth'` for samples of a smooth signal."
        )
    if options.step is not None and (options.time or not 0 < options.step < float("inf")):
        raise ValueError("`step=` must be a positive number, and takes the place of `time=`.")
    for name, choices in (("decimal", (".", ",")), ("replicates", ("runs", "measurements"))):
        if keywords[name] not in (None, *choices):
            raise ValueError(f"`{name}=` must be one of {choices}, got {keywords[name]!r}.")
    if options.time_zone and options.time_zone not in zoneinfo.available_timezones():
        raise ValueError(
            f"`time_zone=` must be a name such as 'Europe/Berlin', got {options.time_zone!r}."
        )
    return options


def _listed(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]
