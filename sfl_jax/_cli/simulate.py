import csv
import io
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

from .._engine.replay import Run, runs_of, starts
from .._interrupts import interruptible
from .._io.atomic import replacing
from .._io.tables import read_table
from .._models import Field, Rollout
from .._numerics.trees import replace
from . import options
from .shell import check_outputs
from .show import read_field


def simulate(
    context: typer.Context,
    model: options.ModelFile,
    start: Annotated[str | None, Option(help="One value per state, as in 1.5,0.")] = None,
    until: Annotated[float | None, Option(help="The last time; the first is 0.")] = None,
    samples: Annotated[int, Option(min=2, max=10**7, help="Rows up to --until.")] = 201,
    input: Annotated[str | None, Option(help="One constant value per input.")] = None,
    table: Annotated[
        list[Path] | None,
        Option(help="Take the times and inputs from this table and, without --start, the start."),
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="A CSV file. By default, standard output.")
    ] = None,
    force: options.Force = False,
    time: options.Time = None,
    trajectory: options.Trajectory = None,
    variable: options.Variable = None,
    value: options.Value = None,
    replicates: options.Replicates = None,
    missing: options.Missing = None,
    skip_rows: options.SkipRows = None,
    step: options.Step = None,
    merge: options.Merge = False,
    rollover: options.Rollover = None,
    time_zone: options.TimeZone = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    date_format: options.DateFormat = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8-sig",
) -> None:
    """Simulate a saved model, and write the states as CSV."""
    check_outputs([out], [model, *(table or [])], force)
    field, code = read_field(model)
    if code:
        raise ValueError(
            f"{model} uses your own code, so simulate it in Python. Pass `sfl.load` "
            f"{', '.join(code)}."
        )
    x0 = None if start is None else _values(start, "--start", field.state_names)
    with interruptible():
        if table and until is None and input is None:
            runs = _recorded_runs(
                field, table, x0 is not None, options.table_options(context.params)
            )
        elif not table and x0 is not None and until is not None and 0 < until < np.inf:
            us = np.tile(_values(input, "--input", field.input_names), (samples, 1))
            ts = np.linspace(0, until, samples)
            runs = [Run(0.0, ts, np.zeros((samples, 0)), us if us.size else None)]
        else:
            raise ValueError(
                "Give either `--start`, a positive `--until` and any `--input`, or `--table`. "
                f"The states are: {', '.join(field.state_names)}."
            )
        rollouts = _rollouts(field, runs, starts(field, runs) if x0 is None else [x0] * len(runs))
        text = _as_csv(field.state_names, rollouts)
    if out is None:
        typer.echo(text, nl=False)
    else:
        with replacing(out) as file:
            file.write(text.encode())
    for number, rollout in enumerate(rollouts):
        if not rollout.ok:
            raise RuntimeError(f"Run {number} is written only in part. {rollout.message}")


def _values(text: str | None, option: str, names: tuple[str, ...]) -> np.ndarray:
    try:
        values = np.array(text.split(",") if text else [], float)
    except ValueError:
        values = np.array([np.nan])
    if len(values) != len(names) or not np.isfinite(values).all():
        raise ValueError(
            f"`{option}` needs {len(names)} finite numbers with commas between them, for: "
            f"{', '.join(names)}. Got {text or 'none'}."
            if names
            else f"This model has no inputs. Leave out `{option}`."
        )
    return values


def _recorded_runs(field: Field, table: list[Path], has_start: bool, keywords: Any) -> list[Run]:
    if has_start and field.input_names:  # A planned experiment has inputs, but no measurements.
        runs = runs_of(read_table(table, states=field.input_names, **keywords))
        if any(np.isnan(run.xs).any() for run in runs):
            raise ValueError("Some inputs in the table are empty. Fill them in.")
        return [run._replace(us=run.xs) for run in runs]
    measured = None if field.report is None else len(field.report.measurement_noise)
    columns = {"states": field.state_names[:measured], "inputs": field.input_names}
    return runs_of(read_table(table, input_mode=field.input_mode, **columns, **keywords))


def _rollouts(field: Field, runs: list[Run], x0s: Any) -> list[Rollout]:
    longest, rollouts = max(len(run.elapsed) for run in runs), []
    for run, x0 in zip(runs, x0s, strict=True):
        padded = run.padded(longest)
        rollout = field.simulate(x0, padded.elapsed, padded.us)
        xs = np.asarray(rollout.xs)[: len(run.elapsed)]
        rollouts.append(replace(rollout, ts=run.origin + run.elapsed, xs=xs))
    return rollouts


def _as_csv(names: tuple[str, ...], rollouts: list[Rollout]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    first = int(len(rollouts) == 1)  # One run needs no column of labels.
    own = [name + "_" * (name in names) for name in ("run", "t")]
    writer.writerow([*own, *map(_as_text, names)][first:])
    for number, rollout in enumerate(rollouts):
        rows = np.column_stack([rollout.ts, rollout.xs])
        writer.writerows([number, *row][first:] for row in rows[~np.isnan(rows[:, 1])].tolist())
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
