"""The commands. Each imports what it needs, so that help and usage errors do not wait for JAX."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from .._interrupts import with_clean_up
from . import options
from .shell import check_outputs, check_plot, write


def _hidden(value: str) -> str:
    if not re.fullmatch("auto|[0-9]{1,9}", value):
        raise typer.BadParameter("it must be a whole number from 0 up, or auto.")
    return value


def fit(
    tables: options.Tables,
    ode: Annotated[
        Path | None, Option(help="A text file of your own equations, whose parameters are fitted.")
    ] = None,
    states: Annotated[
        list[str] | None, Option(help="The measured columns, as in x,y. By default, all others.")
    ] = None,
    inputs: Annotated[list[str] | None, Option(help="The columns of inputs.")] = None,
    input_mode: Annotated[
        Literal["held", "smooth"] | None,
        Option(help="Whether inputs are held until the next row, or vary smoothly."),
    ] = None,
    order: Annotated[int, Option(min=1, help="2 if only positions are measured.")] = 1,
    hidden: Annotated[
        str, Option(callback=_hidden, metavar="N|auto", help="How many unmeasured states to add.")
    ] = "0",
    equation: Annotated[bool, Option("--equation", help="Insist on an equation.")] = False,
    positive: Annotated[bool, Option("--positive", help="Keep the states positive.")] = False,
    affine: Annotated[bool, Option(help="Whether inputs enter as f(x) + g(x)u.")] = True,
    test: Annotated[
        list[Path] | None, Option(help="A table of other runs, on which the model is scored.")
    ] = None,
    lead: options.Lead = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The model file. By default, ./TABLE.sfl.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="A PNG, PDF or SVG file. By default, a PNG beside the model.")
    ] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Draw nothing.")] = False,
    force: options.Force = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Learn a model from tables: print a report, and write a model file and a plot."""
    from .. import _fit, _plots
    from .._io.storage import save
    from .files import read_for, read_ode, read_training
    from .output import description, save_plot, score_text

    out = out or Path(re.sub(r"(\.(csv|tsv|txt|dat))?\.[^.]*$", "", tables[0].name) + ".sfl")
    sources = [*tables, *(test or []), *filter(None, [ode])]
    check_outputs([out], sources, force)
    plot = None if no_plot else plot or out.with_suffix(".png")
    check_plot(plot, [*sources, out.resolve()], force)
    columns = {"states": options.names(states), "inputs": options.names(inputs)}
    stated = None if ode is None else read_ode(ode)
    data, roles = read_training(tables, stated, {"input_mode": input_mode} | columns | reading)
    if test:  # Before the fit, so that a mistake in it costs no time.
        reading |= {"skip_rows": []}  # Those rows are the training table's.
        read_training(test, stated, {"input_mode": input_mode, **columns, **reading})
    for role, names in roles.items():
        typer.echo(f"{role}: {', '.join(map(repr, names)) or 'none'}")
    typer.echo(f"Runs: {len(data.xs)}, with {data.present.sum()} samples in all\n")
    wishes = {"order": order, "equation": equation, "positive": positive, "affine": affine}
    model = _fit.fit(data, stated, hidden="auto" if hidden == "auto" else int(hidden), **wishes)
    with with_clean_up():
        save(out, model)  # First, so that nothing later can lose the fit.
    typer.echo(f"Saved the model to {out}.", err=True)
    typer.echo(description(model))
    if test:
        typer.echo(
            f"\nOn the test runs:\n{score_text(model.score(read_for(model, test, reading), lead))}"
        )
    save_plot(plot, lambda: _plots.rollouts(model, data))


def simulate(
    model: options.ModelFile,
    start: Annotated[str | None, Option(help="One value per state, as in 1.5,0.")] = None,
    until: Annotated[float | None, Option(help="The last time; the first is 0.")] = None,
    samples: Annotated[int, Option(min=2, max=10**7, help="Rows up to --until.")] = 201,
    input: options.Input = None,
    table: Annotated[
        list[Path] | None,
        Option(help="Take the times and inputs from this table and, without --start, the start."),
    ] = None,
    out: options.CsvFile = None,
    force: options.Force = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Simulate a saved model, and write the states as CSV."""
    from .files import read_whole
    from .simulate import constant_run, recorded_runs, values_for, write_rollouts

    check_outputs([out], [model, *(table or [])], force)
    field = read_whole(model)
    x0 = None if start is None else values_for(start, "--start", field.state_names)
    if table and until is None and input is None:
        runs = recorded_runs(field, table, x0 is not None, reading)
    elif not table and until is not None:
        runs = constant_run(field, until, samples, input)
    else:
        raise ValueError(
            "Give either `--start`, `--until` and any `--input`, or `--table`. "
            f"The states are: {', '.join(field.state_names)}."
        )
    write_rollouts(field, runs, x0, out)


def score(
    model: options.ModelFile,
    tables: options.Tables,
    lead: options.Lead = None,
    plot: options.Plot = None,
    force: options.Force = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Simulate the runs of some tables, and print the errors beside those of simple baselines."""
    from .._plots.score import draw_score
    from .files import read_for, read_whole
    from .output import save_plot, score_text

    check_plot(plot, [model, *tables], force)
    field = read_whole(model)
    result = field.score(read_for(field, tables, reading), lead)
    typer.echo(score_text(result))
    save_plot(plot, lambda: draw_score(result, range(len(result.data))[:3]))


def forecast(
    model: options.ModelFile,
    tables: options.Tables,
    ahead: Annotated[
        float | None,
        Option(
            help="How far past each run to look. By default, its last rows without measurements."
        ),
    ] = None,
    samples: Annotated[int, Option(min=1, max=10**5, help="Rows up to --ahead.")] = 100,
    input: options.Input = None,
    level: Annotated[float, Option(help="The share of new measurements in the band.")] = 0.9,
    out: options.CsvFile = None,
    plot: options.Plot = None,
    force: options.Force = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Continue the runs of some tables, and write the forecast and its band as CSV."""
    import numpy as np

    from .._plots.forecast import draw_forecasts
    from .files import read_for, read_whole
    from .forecast import forecast_table, forecasts
    from .output import save_plot

    check_outputs([out], [model, *tables], force)
    check_plot(plot, [model, *tables, *([out.resolve()] if out else [])], force)
    if ahead is not None and not 0 < ahead < math.inf:
        raise ValueError(f"`--ahead` must be a positive length of time, got {ahead}.")
    field = read_whole(model)
    times = None if ahead is None else np.linspace(0, ahead, samples + 1)[1:]
    runs, bands = forecasts(field, read_for(field, tables, reading), times, input, level)
    write(forecast_table(runs, bands), out)
    save_plot(plot, lambda: draw_forecasts(runs[:3], bands[:3]))


def show(model: options.ModelFile) -> None:
    """Print a saved model's states, inputs, report and equations."""
    from .files import read_field
    from .output import description

    typer.echo(description(*read_field(model)))


def export(
    model: options.ModelFile,
    to: Annotated[
        Literal["python", "latex", "text"],
        Option(help="A NumPy function, or the equations in LaTeX or as `--ode` reads them."),
    ] = "python",
    out: Annotated[
        Path | None, Option("--out", "-o", help="A file. By default, standard output.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Write a saved model in a form that other programs take."""
    from .files import read_whole

    check_outputs([out], [model], force)
    equations = read_whole(model).equations()
    text = str(equations) if to == "text" else getattr(equations, to)()
    write(text.rstrip() + "\n", out)


def demo() -> None:
    """Fit noisy, irregular samples of a Van der Pol oscillator, and compare with the truth."""
    from .demo import run_demo

    run_demo()
