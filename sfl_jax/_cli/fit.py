import io
import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from .. import _fit
from .._data import Trajectories
from .._interrupts import interruptible
from .._io.atomic import replacing
from .._io.storage import save
from .._io.tables.options import checked_options
from .._models import Field
from .._plots import rollouts
from . import options
from .shell import check_outputs
from .show import description

_PLOT_FORMATS = (".png", ".pdf", ".svg")


def fit(
    context: typer.Context,
    tables: Annotated[
        list[Path], Argument(help="CSV, TSV, Parquet or Excel files, each with its own runs.")
    ],
    time: options.Time = None,
    states: Annotated[
        list[str] | None, Option(help="The measured columns, as in x,y. By default, all others.")
    ] = None,
    inputs: Annotated[list[str] | None, Option(help="The columns of inputs.")] = None,
    input_mode: Annotated[
        Literal["held", "smooth"] | None,
        Option(help="Whether inputs are held until the next row, or vary smoothly."),
    ] = None,
    trajectory: options.Trajectory = None,
    order: Annotated[int, Option(min=1, help="2 if only positions are measured.")] = 1,
    hidden: Annotated[int, Option(min=0, help="How many unmeasured states to add.")] = 0,
    positive: Annotated[bool, Option("--positive", help="Keep the states positive.")] = False,
    affine: Annotated[bool, Option(help="Whether inputs enter as f(x) + g(x)u.")] = True,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The model file. By default, ./TABLE.sfl.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="A PNG, PDF or SVG file. By default, a PNG beside the model.")
    ] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Draw nothing.")] = False,
    force: options.Force = False,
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
    """Learn a model from tables: print a report, and write a model file and a plot."""
    from .._io.tables.reading import read  # Not at start-up, which would wait for pandas.

    out = out or Path(re.sub(r"(\.(csv|tsv|txt|dat))?\.[^.]*$", "", tables[0].name) + ".sfl")
    check_outputs([out], tables, force)
    plot = None if no_plot else plot or out.with_suffix(".png")
    check_outputs([plot], [*tables, out.resolve()], force)
    if plot is not None and plot.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"`--plot` must end in one of {', '.join(_PLOT_FORMATS)}, got {plot}.")
    with interruptible():
        keywords = checked_options(
            states=options.names(states),
            inputs=options.names(inputs),
            input_mode=input_mode,
            **options.table_options(context.params),
        )
        data, roles = read(tables, keywords)
        for role, columns in roles.items():
            typer.echo(f"{role}: {', '.join(map(repr, columns)) or 'none'}")
        typer.echo(f"Runs: {len(data.xs)}, with {data.present.sum()} samples in all\n")
        model = _fit.fit(data, order=order, hidden=hidden, positive=positive, affine=affine)
    save(out, model)  # First, so that nothing later can lose the fit.
    typer.echo(f"Saved the model to {out}.", err=True)
    typer.echo(description(model))
    if plot is not None:
        _save_plot(plot, model, data)
        typer.echo(f"Saved the plot to {plot}.", err=True)


def _save_plot(path: Path, model: Field, data: Trajectories) -> None:
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")  # No window, whatever the desktop offers.
    picture = io.BytesIO()
    with interruptible():
        figure = rollouts(model, data)
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
        plt.close(figure)
    with replacing(path) as file:
        file.write(picture.getvalue())
