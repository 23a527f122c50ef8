"""Reading the models and tables that commands are given."""

from pathlib import Path
from typing import Any

from .._data import Trajectories
from .._io.storage import Contents, read_model
from .._io.tables import read_table
from .._io.tables.options import checked_options
from .._io.tables.reading import read
from .._laws import Symbolic
from .._models import Field
from .._symbolic import ODE
from .._symbolic.ode import BUILT_IN
from .._symbolic.system import MOST_CHARACTERS

_NO_INPUTS = {"inputs": None, "input_mode": None}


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
    """The columns that the model was fitted to. Of a stated model's, the table may lack some."""
    law, inputs, mode = model.law, model.input_names, model.input_mode
    if not (isinstance(law, Symbolic) and law.is_stated):
        measured = None if model.report is None else len(model.report.measurement_noise)
        states = model.state_names[:measured]
        return read_table(tables, states=states, inputs=inputs, input_mode=mode, **reading)
    # A held input is read like a measurement, so that a dose may be written only once.
    given = {"inputs": inputs, "input_mode": mode} if mode == "smooth" else _NO_INPUTS
    wanted = (*law.output_names, *inputs)
    return read(tables, checked_options(states=None, wanted=wanted, **given, **reading))[0]


def read_ode(path: Path) -> ODE:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            return ODE(file.read(MOST_CHARACTERS + 1))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def read_training(
    tables: list[Path], ode: ODE | None, keywords: dict[str, Any]
) -> tuple[Trajectories, dict[str, list[str]]]:
    """The data, and the role of each column and of each name in the equations."""
    if ode is None:
        return read(tables, checked_options(**keywords))
    system = ode.system
    names = [*system.rates, *system.definitions, *system.undefined()]
    wanted = [name for name in names if name not in (*ode.parameters, *BUILT_IN)]
    data, roles = read(
        tables, checked_options(wanted=() if keywords["states"] else (*wanted,), **keywords)
    )
    # With the ignored columns, a name that is nearly one of theirs is refused.
    ignored = [name for name in roles["Ignored"] if name not in names]
    outputs, inputs, parameters = ode.bind([*data.state_names, *data.input_names, *ignored])
    free = [name for name, parameter in parameters.items() if parameter.is_free]
    return data, roles | {"States": [*outputs], "Inputs": [*inputs], "Parameters": free}
