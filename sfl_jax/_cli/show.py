from pathlib import Path

import typer

from .._io.storage import Contents, read_model
from .._models import Field
from . import options


def show(model: options.ModelFile) -> None:
    """Print a saved model's states, inputs, report and equations."""
    typer.echo(description(*read_field(model)))


def read_field(path: Path) -> Contents:
    contents = read_model(path, {})
    if not isinstance(contents.model, Field):
        raise ValueError(f"{path} holds a flow. In Python, save its `lift()` instead.")
    return contents


def description(model: Field, missing: list[str] | None = None) -> str:
    heading = f"States: {', '.join(model.state_names)}"
    if model.input_names:
        heading += f"\nInputs ({model.input_mode}): {', '.join(model.input_names)}"
    report = [] if model.report is None else [repr(model.report)]
    if missing:
        ending = f"The equations need your own code. Pass `sfl.load` {', '.join(missing)}."
    else:
        ending = model.equations()
    return "\n\n".join([heading, *report, ending])
