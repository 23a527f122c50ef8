"""What the figures share."""

import contextlib
from collections.abc import Iterator, Sequence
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


def chosen_runs(data: Trajectories, runs: Sequence[int] | None) -> list[int]:
    numbers = list(range(len(data))[:3] if runs is None else np.atleast_1d(runs))
    if not numbers or not set(numbers) <= set(range(len(data))):
        raise ValueError(f"`runs` must list numbers from 0 to {len(data) - 1}, got {runs}.")
    return numbers


@contextlib.contextmanager
def run_panels(names: Sequence[str], runs: list[Run]) -> Iterator[tuple[Any, list[Any]]]:
    """A row for each name. Each run gets its column of axes, and the time at which it starts."""
    size = (7.0 if len(runs) == 1 else 3.8, 1.9)
    figure, grid = panels(len(names), len(runs), size, sharex="col")
    origins, time_label = time_axis(runs)
    for column, run in zip(grid.T, runs, strict=True):
        column[0].set_title(f"run {literal(run.label)}", fontsize="medium", wrap=True)
        column[-1].set_xlabel(time_label)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(literal(name), wrap=True)
    yield figure, list(zip(grid.T, origins, strict=True))
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)


def shade(axes: Any, ts: Any, low: Any, high: Any, level: float) -> None:
    label = f"{100 * level:.4g}% band"
    axes.fill_between(ts, low, high, color=MODEL, alpha=0.2, linewidth=0, label=label)


def keep_in_view(axes: Any, measured: np.ndarray, curve: np.ndarray) -> None:
    """A diverging rollout or band must not flatten the data."""
    values = measured if np.isfinite(measured).any() else curve
    if not (values := values[np.isfinite(values)]).size:
        return
    low, high = values.min(), values.max()
    reach = high - low or abs(high) or 1.0
    bottom, top = max(axes.dataLim.y0, low - reach / 2), min(axes.dataLim.y1, high + reach / 2)
    axes.set_ylim(bottom - reach / 20, top + reach / 20)


def check_arguments(model: Any, data: Any) -> None:
    expect(model, Field, "model", "a model from `sfl.fit` or `sfl.solve`")
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")


def completed(model: Field, data: Trajectories) -> Trajectories:
    """The data itself if it has every state at every time, or else its smoothed path."""
    measured = np.asarray(data.mask)[np.asarray(data.present)]
    is_complete = measured.shape[1] == len(model.state_names) and measured.all()
    return data if is_complete and model.law is None else best_path(model, data)
