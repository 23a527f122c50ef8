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


def fit(
    tables: options.Tables,
    states: Annotated[
        list[str] | None, Option(help="The measured columns, as in x,y. By default, all others.")
    ] = None,
    inputs: Annotated[list[str] | None, Option(help="The columns of inputs.")] = None,
    input_mode: Annotated[
        Literal["held", "smooth"] | None,
        Option(help="Whether inputs are held until the next row, or vary smoothly."),
    ] = None,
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
    *,
    reading: dict[str, Any],
) -> None:
    """Learn a model from tables: print a report, and write a model file and a plot."""
    from .. import _fit, _plots
    from .._io.storage import save
    from .._io.tables.options import checked_options
    from .._io.tables.reading import read
    from .output import description, save_plot

    out = out or Path(re.sub(r"(\.(csv|tsv|txt|dat))?\.[^.]*$", "", tables[0].name) + ".sfl")
    check_outputs([out], tables, force)
    plot = None if no_plot else plot or out.with_suffix(".png")
    check_plot(plot, [*tables, out.resolve()], force)
    columns = {"states": options.names(states), "inputs": options.names(inputs)}
    data, roles = read(tables, checked_options(input_mode=input_mode, **columns, **reading))
    for role, names in roles.items():
        typer.echo(f"{role}: {', '.join(map(repr, names)) or 'none'}")
    typer.echo(f"Runs: {len(data.xs)}, with {data.present.sum()} samples in all\n")
    model = _fit.fit(data, order=order, hidden=hidden, positive=positive, affine=affine)
    with with_clean_up():
        save(out, model)  # First, so that nothing later can lose the fit.
    typer.echo(f"Saved the model to {out}.", err=True)
    typer.echo(description(model))
    save_plot(plot, lambda: _plots.rollouts(model, data))


def simulate(
    model: options.ModelFile,
    start: Annotated[str | None, Option(help="One value per state, as in 1.5,0.")] = None,
    until: Annotated[float | None, Option(help="The last time; the first is 0.")] = None,
    samples: Annotated[int, Option(min=2, max=10**7, help="Rows up to --until.")] = 201,
    input: Annotated[str | None, Option(help="One constant value per input.")] = None,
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
    elif not table and x0 is not None and until is not None and 0 < until < math.inf:
        runs = [constant_run(field, until, samples, input)]
    else:
        raise ValueError(
            "Give either `--start`, a positive `--until` and any `--input`, or `--table`. "
            f"The states are: {', '.join(field.state_names)}."
        )
    write_rollouts(field, runs, x0, out)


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
