"""Series too short to split: does the rollout follow the data, and stay bounded after it?"""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .. import results
from ..case import SFL, Case, timed
from ..rollout import rmse, simulate

SPANS = 3
BOUND = 3  # Times the largest measurement.


def fit_lynx_hare(ts, xs):
    import sfl_jax as sfl

    return sfl.fit(sfl.Trajectories(ts, xs), positive=True)


def fit_alpha_pinene(ts, xs):
    import sfl_jax as sfl

    return sfl.fit(sfl.Trajectories(ts, xs), positive=True, conserve=[[1] * 5])


def save_plot(name, table, ts, path):
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for column, simulated in zip(table, path.T, strict=True):
        (line,) = axes.plot(ts, simulated, label=column)
        axes.plot(table[column], "o", color=line.get_color())
    axes.set(xlabel="t", title=f"{name}: data (points) and rollout from the first sample (lines)")
    axes.legend()
    file = results.FOLDER / "measured" / f"{name}.png"
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)


def score_sfl(fit, folder, name):
    table = pd.read_csv(folder / f"{name}.csv", index_col="t")
    ts, xs = table.index.to_numpy(float), table.to_numpy(float)
    model, seconds = timed(fit, ts, xs)
    long_ts = ts[0] + np.linspace(0, SPANS * (ts[-1] - ts[0]), 600)
    long_path = simulate(model, xs[0], long_ts)
    save_plot(name, table, long_ts, long_path)
    return {
        "rmse": rmse(simulate(model, xs[0], ts), xs),
        "bounded": bool(np.abs(long_path).max() <= BOUND * np.abs(xs).max()),
        "seconds": seconds,
    }


def cases(folder, seed):
    fits = {"lynx_hare": fit_lynx_hare, "alpha_pinene": fit_alpha_pinene}
    return [
        Case(name, seed, {SFL: partial(score_sfl, fit, folder, name)}) for name, fit in fits.items()
    ]
