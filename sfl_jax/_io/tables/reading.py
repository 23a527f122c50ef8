"""The steps from one or more tables to trajectories."""

import os
from typing import Any, NamedTuple

import numpy as np

from ..._data import Trajectories
from .cells import refuse
from .clocks import running_times
from .columns import Roles, select
from .labels import check_mistyped_labels, check_totals, check_unused_labels, run_label, run_numbers
from .layouts import replicate_values
from .names import folded, matches
from .options import Options
from .runs import check_weaving, split_runs
from .sources import read_cells
from .times import read_times
from .values import find_decimal, measurements


class Reading(NamedTuple):
    """What one table holds."""

    runs: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # Times, states and inputs.
    run_names: list[str]
    time_names: list[str]
    state_names: list[str]
    roles: Roles


def read(source: Any, options: Options) -> tuple[Trajectories, Roles]:
    """The trajectories, and the role that each column got."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of tables is empty.")
    readings: list[Reading] = []
    for number, one in enumerate(sources, 1):
        try:
            reading = _read_one(one, options)
            readings.append(_aligned(reading, readings[0]) if readings else reading)
        except ValueError as error:
            if len(sources) == 1:
                raise
            name = one if isinstance(one, str | os.PathLike) else f"table {number}"
            raise ValueError(f"In {name}: {error}") from error
    ts, xs, us = map(list, zip(*(run for each in readings for run in each.runs), strict=True))
    names = readings[0].state_names
    for name, values in zip(names, np.concatenate(xs).T, strict=True):
        if np.isnan(values).all():
            raise ValueError(f"The column {name!r} is empty. Leave it out of `states=`.")
    if all(len(times) < 2 or times[0] == times[-1] for times in ts):
        raise ValueError(
            "No run has more than one row with a time of its own. Check the table, `time=` and "
            "`trajectory=`."
        )
    data = Trajectories(
        ts,
        xs,
        us if options.inputs else None,
        input_mode=options.input_mode,
        state_names=names,
        input_names=options.inputs,
        run_names=_run_names(sources, readings),
    )
    roles = readings[0].roles
    ignored = dict.fromkeys(name for each in readings for name in each.roles["Ignored"])
    return data, roles | {"Ignored": list(ignored)}


def _read_one(source: Any, options: Options) -> Reading:
    cells, separator = read_cells(source, options)
    table, roles = select(cells, options)
    columns = [column for part in table[:3] for _, column in part.items()]
    decimal = options.decimal or find_decimal(columns, separator, options.missing)
    xs, us = (measurements(part, decimal, options.missing) for part in table[1:3])
    for (_, column), values in zip(table.inputs.items(), us.T, strict=True):
        problem = "leaves the input unknown. Fill it in, or pass `skip_rows={row}`."
        refuse(column, np.isnan(values), problem)

    written = np.arange(len(xs))
    times = None if options.step else read_times(table.time, decimal, options.date_format)
    ts = written if times is None else times.values
    run = run_numbers(table.labels, ts)
    check_totals(table, run, xs)
    check_mistyped_labels(table.labels, run, ts)
    if not (options.merge or (options.trajectory and (options.states or options.wanted))):
        check_unused_labels(table, run)
    if times is not None:
        ts = running_times(times, split_runs(run, written), options.rollover, options.time_zone)
    if not options.merge:
        check_weaving(table, run, ts, xs)

    names, runs, labels = list(table.states), [], []
    for rows in split_runs(run, ts):
        own = options.step * np.arange(len(rows)) if options.step else ts[rows]
        copies = replicate_values(names, xs[rows], share=options.replicates == "runs")
        if options.replicates == "measurements":
            again = np.repeat(np.arange(len(rows)), len(copies))
            runs.append((own[again], np.stack(copies, 1).reshape(len(again), -1), us[rows[again]]))
        else:
            runs += [(own, copy, us[rows]) for copy in copies]
        label, added = run_label(table.labels, rows), len(runs) - len(labels)
        labels += [_joined(label, f"replicate {k + 1}" * (added > 1)) for k in range(added)]
    return Reading(runs, labels, list(table.time), list(dict.fromkeys(names)), roles)


def _run_names(sources: list[Any], readings: list[Reading]) -> list[str]:
    """The labels in the tables, after the file's name where they do not tell the runs apart."""
    paths = [str(one) if isinstance(one, str | os.PathLike) else "" for one in sources]
    numbers = [f"table {k + 1}" * (len(sources) > 1) for k in range(len(sources))]
    names: list[str] = []
    for prefixes in ([""] * len(paths), map(os.path.basename, paths), paths, numbers):
        pairs = zip(prefixes, readings, strict=True)
        names = [_joined(prefix, label) for prefix, each in pairs for label in each.run_names]
        if all(names) and len(set(names)) == len(names):
            break
    return names


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _aligned(reading: Reading, first: Reading) -> Reading:
    """With its states in the order of the first table's."""
    own, wanted = (
        [*each.time_names, *sorted(each.state_names, key=folded)] for each in (reading, first)
    )
    if list(map(folded, own)) != list(map(folded, wanted)):
        raise ValueError(
            f"The columns are {own}, but the first table has {wanted}. Give them the same names "
            "and units, or choose the shared ones with `time=` and `states=`."
        )
    kinds = {each.runs[0][0].dtype.kind for each in (reading, first)}
    if len(kinds) > 1 and kinds & set("mM"):
        raise ValueError("The times are not written as in the first table. Use one form in all.")
    order = [matches(name, reading.state_names)[0] for name in first.state_names]
    return reading._replace(runs=[(ts, xs[:, order], us) for ts, xs, us in reading.runs])
