"""Which column plays which role."""

from typing import NamedTuple

import pandas as pd

from .cells import is_blank
from .defaults import state_columns, time_columns
from .header import split_units
from .layouts import check_replicates, long_form_columns, replicate_names, widened
from .names import among, listing, matches, position
from .options import Options

Roles = dict[str, list[str]]  # The names of the columns, as the table has them.


class Table(NamedTuple):
    """Unparsed cells by role. The index holds each row's number in its file."""

    time: pd.DataFrame
    states: pd.DataFrame  # Replicates share a name.
    inputs: pd.DataFrame
    labels: pd.DataFrame
    unclaimed: pd.DataFrame  # Columns that the user did not name, other than the times.


def select(cells: pd.DataFrame, options: Options) -> tuple[Table, Roles]:
    cells, units = split_units(cells, options)
    filled = ~is_blank(cells).all(axis=1)
    if not filled.any():
        raise ValueError("The table has column names, but no data under them.")
    written = list(cells.columns)
    header = replicate_names(written) if options.replicates else written
    cells = cells.set_axis(header, axis=1)

    labels = [position(name, header) for name in options.trajectory]
    time = [position(name, header) for name in options.time]
    long = long_form_columns(header, options)
    if not time and options.step is None:
        named = {k for name in options.columns for k in matches(name, header)}
        free = [k for k in range(len(header)) if k not in named]
        time = time_columns(cells.loc[filled], units, free)
    offered = range(len(header))
    if long:
        cells = widened(cells, time + labels, *long)
        offered, header = range(len(header), cells.shape[1]), list(cells.columns)
        written = written + header[offered.start :]

    inputs = [position(name, header) for name in options.inputs]
    if options.wanted:
        free = [header[k] for k in offered if k not in time + inputs + labels + long]
        if not (found := among(options.wanted, free)):
            names = ", ".join(options.wanted[:40])
            raise ValueError(f"No column has a name from the equations: {names}. {listing(header)}")
        options = options._replace(states=found)
    groups = [_replicates(name, header) for name in options.states]
    states = [k for group in groups for k in group]
    claimed = time + states + inputs + labels + long
    for k in claimed:
        if claimed.count(k) > 1:
            raise ValueError(f"The column {header[k]!r} is named twice. Give it one role.")
    rest = [k for k in range(len(header)) if k not in claimed]
    if not states:
        states = state_columns(cells, [k for k in rest if k in offered], time)
    if not states:
        raise ValueError(
            f"No column is left for the states. List them in `states=`. {listing(header)}"
        )
    state_names = [name for name, group in zip(options.states, groups, strict=True) for _ in group]
    if not options.replicates:
        check_replicates(state_names or [header[k] for k in states], bool(options.states))

    parts = [
        cells.iloc[:, group].set_axis(names or [header[k] for k in group], axis=1)
        for group, names in zip(
            (time, states, inputs, labels, rest),
            (options.time, state_names, options.inputs, options.trajectory, []),
            strict=True,
        )
    ]
    rows = _data_rows(*parts[:3])
    if not rows.any():
        raise ValueError("The table has no data in the columns that are asked for.")
    roles = {"Time": time, "States": states, "Inputs": inputs, "Run labels": labels}
    roles |= {"Names and values": long} if long else {}
    roles |= {"Ignored": [k for k in rest if k not in states]}
    table = Table(*(part.loc[rows] for part in parts))
    return table, {role: [written[k] for k in group] for role, group in roles.items()}


def _replicates(name: str, header: list[str]) -> list[int]:
    """The columns of one state. If there are several, they have the very same name."""
    found = matches(name, header)
    return found if len({header[k] for k in found}) == 1 else [position(name, header)]


def _data_rows(time: pd.DataFrame, states: pd.DataFrame, inputs: pd.DataFrame) -> pd.Series:
    """All but empty rows. Without times, an empty row between others is still a step."""
    filled = ~is_blank(pd.concat([time, states, inputs], axis=1)).all(axis=1)
    return filled if len(time.columns) else filled.cummax() & filled[::-1].cummax()[::-1]
