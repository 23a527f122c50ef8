from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data import Trajectories, seconds_since
from .._engine.replay import Run, runs_of
from .._models import Field
from .._models.following import matched
from .._models.forecast import Forecast
from .._numerics.trees import ArrayLike
from .canvas import MODEL, check_arguments, chosen_runs, dots, run_panels, shade

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def forecast(
    model: Field,
    history: Trajectories,
    ts: ArrayLike,
    us: Any = None,
    *,
    level: float = 0.9,
    runs: Sequence[int] | None = None,
) -> "Figure":
    """The measurements so far, and `model.forecast` with its band.

    Args:
        model: From `fit` or `solve`.
        history: With `ts`, `us` and `level`, as in `model.forecast`.
        runs: Which trajectories to show, counting from 0. By default, the first three.
    """
    check_arguments(model, history)
    numbers, whole = chosen_runs(history, runs), model.forecast(history, ts, us, level=level)
    shape = (len(history), *whole.mean.shape[-2:])
    times = np.broadcast_to(np.asarray(ts), shape[:2])
    mean, low, high = (z.reshape(shape) for z in (whole.mean, whole.low, whole.high))
    bands = [whole._replace(ts=times[k], mean=mean[k], low=low[k], high=high[k]) for k in numbers]
    recorded = runs_of(matched(model, history))
    return draw_forecasts([recorded[k] for k in numbers], bands)


def draw_forecasts(runs: list[Run], bands: list[Forecast]) -> "Figure":
    """One forecast for each run."""
    with run_panels(bands[0].names, runs) as (figure, columns):
        for run, band, (column, origin) in zip(runs, bands, columns, strict=True):
            seconds = seconds_since(band.ts, np.zeros((), band.ts.dtype))[1]
            ts = origin + (seconds - run.origin)
            for k, axes in enumerate(column):
                dots(axes, origin + run.elapsed, run.xs[:, k], label="measured")
                axes.plot(ts, band.mean[:, k], color=MODEL, label="forecast")
                shade(axes, ts, band.low[:, k], band.high[:, k], band.level)
    return figure
