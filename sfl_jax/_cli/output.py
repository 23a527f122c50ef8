"""Results as text, as CSV and as pictures."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer

from .._models import Field
from .._models.score import Score
from .shell import write


def description(model: Field, missing: list[str] | None = None) -> str:
    heading = f"States: {', '.join(model.state_names)}"
    if model.input_names:
        heading += f"\nInputs ({model.input_mode}): {', '.join(model.input_names)}"
    report = [] if model.report is None else repr(model.report).split("\n\n", 1)
    if missing:
        ending = f"The equations need your own code. Pass `sfl.load` {', '.join(missing)}."
    else:
        ending = model.equations()
    is_named = model.estimate is not None and model.estimate.names and not missing
    table = [repr(model.parameters)] if is_named else []
    return "\n\n".join([*report[:1], heading, *report[1:], ending, *table])  # The verdict first.


def score_text(score: Score) -> str:
    """The table of errors, and with several runs a line for each."""
    if len(score.data) == 1:
        return repr(score)
    names, rows = score.data.state_names, score.run_rmse
    table = pd.DataFrame(rows, pd.Index(score.data.run_names), pd.Index(names, name="RMSE by run"))
    return f"{score!r}\n\n{table.to_string(float_format='{:.4g}'.format, na_rep='-')}"


def as_csv(names: Sequence[str], labels: Sequence[str], blocks: Sequence[np.ndarray]) -> str:
    """Each block holds one run: a column of times, then one for each name."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    first = int(len(blocks) == 1)  # One run needs no column of labels.
    own = [name + "_" * (name in names) for name in ("run", "t")]
    writer.writerow([*own, *map(_as_text, names)][first:])
    for label, rows in zip(map(_as_text, labels), blocks, strict=True):
        writer.writerows([label, *row][first:] for row in rows.tolist())
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless it is a number."""
    name = name.replace("\r", "\n")  # The writer quotes only its own kind of line break.
    is_formula = name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula and not re.fullmatch(r"-[0-9]+\.?[0-9]*", name) else name


def save_plot(path: Path | None, draw: Callable[[], Any]) -> None:
    if path is None:
        return
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")  # No window, whatever the desktop offers.
    picture, figure = io.BytesIO(), draw()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    plt.close(figure)
    write(picture.getvalue(), path)
    typer.echo(f"Saved the plot to {path}.", err=True)
