"""What the figures share."""

from typing import Any

import numpy as np

from .._data import Trajectories
from .._engine.replay import Run, best_path
from .._models import Field
from .._regression.linear import expect

DATA, MODEL, MUTED = "#222222", "#0072b2", "#999999"


def panels(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    """A figure and its grid of axes, each of about `size` inches."""
    import matplotlib.pyplot as plt

    figsize = (size[0] * columns + 0.6, size[1] * rows + 0.8)
    figure, grid = plt.subplots(
        rows, columns, figsize=figsize, squeeze=False, layout="constrained", **options
    )
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def literal(name: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return name.replace("$", r"\$")


def dots(axes: Any, x: Any, y: Any, **options: Any) -> None:
    many = np.size(y) > 1000
    style = {"color": DATA, "markersize": 1 if many else 4, "rasterized": many}
    axes.plot(x, y, ".", **style | options)


def time_axis(runs: list[Run]) -> tuple[list[float], str]:
    """What to add to each run's elapsed times, and a label. Epoch stamps are unreadable."""
    if all(abs(run.origin) < 1e6 for run in runs):
        return [run.origin for run in runs], "time"
    return [0.0] * len(runs), "time since the start"


def check_arguments(model: Any, data: Any) -> None:
    expect(model, Field, "model", "a model from `sfl.fit` or `sfl.solve`")
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")


def completed(model: Field, data: Trajectories) -> Trajectories:
    """The data itself if it has every state at every time, or else its smoothed path."""
    measured = np.asarray(data.mask)[np.asarray(data.present)]
    is_complete = measured.shape[1] == len(model.state_names) and measured.all()
    return data if is_complete else best_path(model, data)
