from typing import TYPE_CHECKING

import numpy as np

from .._data import Trajectories
from .._engine.replay import best_path, is_stated, replayed, runs_of
from .._models import Field
from .._models.following import matched
from .canvas import MODEL, MUTED, check_arguments, dots, literal, panels, time_axis

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def residuals(model: Field, data: Trajectories) -> "Figure":
    """The measurements minus their `smooth` path: against time, against the path, and counted.

    Under a good model they look like noise. A pattern points to a missing state, input or term.
    """
    check_arguments(model, data)
    data = data if model.law is None else matched(model, data)
    runs, measured = runs_of(data), data.xs.shape[-1]
    if is_stated(model):
        names, places, curves = replayed(model, data, is_free=False)
        names, paths = [names[k] for k in places], np.concatenate(curves)[:, places]
    else:
        names, smoothed = model.state_names, runs_of(best_path(model, data))
        paths = np.concatenate([run.xs[:, :measured] for run in smoothed])
    gaps = np.concatenate([run.xs for run in runs]) - paths
    origins, time_label = time_axis(runs)
    ts = np.concatenate([t + run.elapsed for t, run in zip(origins, runs, strict=True)])

    figure, grid = panels(measured, 3, (3.3, 2.0), sharey="row", width_ratios=(3, 2, 1))
    for row, name, path, gap in zip(grid, names, paths.T, gaps.T, strict=False):
        for axes, against in zip(row, (ts, path), strict=False):
            axes.axhline(0, color=MODEL, linewidth=1)
            dots(axes, against, gap)
        row[0].set_ylabel(literal(f"residual of {name}"), wrap=True)
        row[1].set_xlabel(literal(f"smoothed {name}"))
        if (found := gap[np.isfinite(gap)]).size:
            row[2].hist(found, bins="sturges", orientation="horizontal", color=MUTED)
            row[2].set_title(f"RMS {np.sqrt(np.mean(found**2)):.2g}", fontsize="medium")
    grid[-1, 0].set_xlabel(time_label)
    grid[-1, 2].set_xlabel("count")
    return figure
