"""Which column plays which role."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

_TIME_NAMES = {"t", "time", "timestamp", "date", "datetime", "year", "day", "days"}
_UNIT = re.compile(r"\s*[(\[][^()\[\]]*[)\]]$")


class Table(NamedTuple):
    """Unparsed cells by role. The index holds each row's number in its file."""

    time: pd.DataFrame
    states: pd.DataFrame
    inputs: pd.DataFrame
    labels: pd.DataFrame
    unclaimed: pd.DataFrame  # Columns that the user did not name.


class Roles(NamedTuple):
    """The names that the user gave."""

    time: list[str]
    states: list[str]
    inputs: list[str]
    labels: list[str]

    def found_in(self, header: Sequence[str]) -> int:
        """How many of the wanted columns a row would name, were it the header."""
        named = sum(bool(_matches(name, header)) for names in self for name in names)
        return named + (not self.time and any(bare(name) in _TIME_NAMES for name in header))

    def select(self, cells: pd.DataFrame, needs_time: bool) -> Table:
        header = list(cells.columns)
        places = [[_position(name, header) for name in names] for names in self]
        claimed = [k for group in places for k in group]
        for k in claimed:
            if claimed.count(k) > 1:
                raise ValueError(f"The column {header[k]!r} is named twice. Give it one role.")
        rest = [k for k, name in enumerate(header) if name and k not in claimed]
        if needs_time and not self.time:
            places[0] = [_time_position(header, rest)]
            rest.remove(places[0][0])
        if not self.states:
            places[1] = [_position(header[k], header) for k in rest]
        if not places[1]:
            raise ValueError(f"No column is left for the states. {_listing(header)}")

        parts = [
            cells.iloc[:, group].set_axis(names or [header[k] for k in group], axis=1)
            for group, names in zip([*places, rest], [*self, []], strict=True)
        ]
        rows = _data_rows(*parts[:3])
        if not rows.any():
            raise ValueError("The table has column names, but no data under them.")
        return Table(*(part.loc[rows] for part in parts))


def bare(name: str) -> str:
    """A name without its case and its unit."""
    return _UNIT.sub("", _folded(name))


def is_blank(cells: Any) -> Any:
    return cells.isna() | cells.isin([""])


def _folded(name: str) -> str:
    # A leading apostrophe only tells a spreadsheet that the cell is text.
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removeprefix("'").split())


def _matches(name: str, header: Sequence[str]) -> list[int]:
    """The columns that match under the strictest comparison that finds any."""
    for form, wanted in ((str, name), (_folded, _folded(name)), (bare, _folded(name))):
        if found := [k for k, column in enumerate(header) if form(column) == wanted]:
            return found
    return []


def _position(name: str, header: list[str]) -> int:
    found = _matches(name, header)
    if not found:
        raise ValueError(f"There is no column {name!r}. {_listing(header)}")
    if len(found) > 1:
        raise ValueError(
            f"Several columns match {name!r}: {[header[k] for k in found]}. Give the full name, "
            "or rename those that share it."
        )
    return found[0]


def _time_position(header: list[str], free: list[int]) -> int:
    found = [k for k in free if bare(header[k]) in _TIME_NAMES]
    if len(found) != 1:
        raise ValueError(
            "Name the column of times with `time=` or, if there is none, give the time between "
            f"rows as `step=`. {_listing(header)}"
        )
    return found[0]


def _listing(header: list[str]) -> str:
    names = [name for name in header if name]
    text = f"The columns are: {', '.join(map(repr, names[:40]))}{', ...' * (len(names) > 40)}."
    if not any(name[0].isalpha() for name in names):
        return f"{text} If these are data, add a row of names above them."
    return f"{text} If those are split wrongly, pass `separator=`." if len(names) < 2 else text


def _data_rows(time: pd.DataFrame, states: pd.DataFrame, inputs: pd.DataFrame) -> Any:
    """All but a row of units and empty rows. Without times, an empty row may still be a step."""
    cells = pd.concat([time, states, inputs], axis=1)
    filled = ~is_blank(cells).all(axis=1)
    if len(filled) > 1 and _are_units(cells.iloc[0], has_time=len(time.columns) > 0):
        filled.iloc[0] = False
    return filled if len(time.columns) else filled.cummax() & filled[::-1].cummax()[::-1]


def _are_units(row: pd.Series, has_time: bool) -> bool:
    cells = row[~is_blank(row)]
    pattern = r"[^\d]*|[(\[].*[)\]]|(1/|[^\W\d])[^\s]*"
    words = all(isinstance(cell, str) and re.fullmatch(pattern, cell) for cell in cells)
    return words and not (has_time and re.search(r"\d", str(row.iloc[0])))
