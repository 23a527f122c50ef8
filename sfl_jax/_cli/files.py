"""Reading the models and tables that commands are given."""

from pathlib import Path
from typing import Any

from .._data import Trajectories
from .._io.storage import Contents, read_model
from .._io.tables import read_table
from .._models import Field


def read_field(path: Path) -> Contents:
    contents = read_model(path, {})
    if not isinstance(contents.model, Field):
        raise ValueError(f"{path} holds a flow. In Python, save its `lift()` instead.")
    return contents


def read_whole(path: Path) -> Any:
    """A model that needs none of the user's code."""
    model, code = read_field(path)
    if code:
        raise ValueError(
            f"{path} uses your own code, so it works only in Python. Pass `sfl.load` "
            f"{', '.join(code)}."
        )
    return model


def read_for(model: Field, tables: list[Path], reading: dict[str, Any]) -> Trajectories:
    """The columns that the model was fitted to."""
    measured = None if model.report is None else len(model.report.measurement_noise)
    columns: Any = {"states": model.state_names[:measured], "inputs": model.input_names}
    return read_table(tables, input_mode=model.input_mode, **columns, **reading)
