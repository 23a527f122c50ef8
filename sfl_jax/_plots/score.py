from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._data import Trajectories
from .._engine.replay import runs_of
from .._models import Field
from .._models.score import Score
from .canvas import MODEL, MUTED, check_arguments, chosen_runs, dots, keep_in_view, run_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def score(
    model: Field, data: Trajectories, *, lead: int | None = None, runs: Sequence[int] | None = None
) -> "Figure":
    """The simulations that `model.score` judges, with each run's error.

    Args:
        model: From `fit` or `solve`.
        data: Runs that it was not fitted on, if there are any.
        lead: How many samples of each run are given, as in `model.score`. They are shaded.
        runs: Which trajectories to show, counting from 0. By default, the first three.
    """
    check_arguments(model, data)
    return draw_score(model.score(data, lead), chosen_runs(data, runs))


def draw_score(result: Score, numbers: Sequence[int]) -> "Figure":
    recorded = runs_of(result.data)
    runs = [recorded[k] for k in numbers]
    with run_panels(result.data.state_names, runs) as (figure, columns):
        for k, run, (column, origin) in zip(numbers, runs, columns, strict=True):
            ts, lead = origin + run.elapsed, int(result.lead[k])
            curves = result.predicted[k, np.asarray(result.data.present[k])].T
            for axes, measured, curve, error in zip(
                column, run.xs.T, curves, result.run_rmse[k], strict=True
            ):
                given = {"color": MUTED, "alpha": 0.2, "linewidth": 0, "label": "given"}
                axes.axvspan(ts[0], ts[max(lead - 1, 0)], **given)
                dots(axes, ts, measured, label="measured")
                axes.plot(ts, curve, color=MODEL, label="simulated")
                axes.set_title(f"RMSE {error:.3g}", loc="right", fontsize="small")
                keep_in_view(axes, measured, curve)
    return figure
