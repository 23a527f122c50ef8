"""Small data sets of the kind that a lab measures. A `split` column marks the test rows."""

from functools import partial

import numpy as np
import pandas as pd

import sfl_jax as sfl

from ..case import SFL, Case, timed
from ..rollout import rmse, simulate
from .input_output import Record, free_run_errors

HEATER_GIVEN = 30
CHEMOSTAT_STRIDE, CHEMOSTAT_LEAD = 3, 7


def read(rows, states, **roles):
    runs = "run" if "run" in rows else None
    return sfl.read_table(rows, time="t", states=states, trajectory=runs, **roles)


def continued(model, history, ts):
    """The rollout over `ts` from the estimated state at the end of `history`."""
    start = sfl.smooth(model, history).xs[0, -1]
    return simulate(model, start, np.append(history.ts[0, -1], ts))[1:]


def score_pendulum(train, test):
    data = read(train, "theta")
    model, seconds = timed(partial(sfl.fit, order=2), data)
    return {"rmse_rad": rmse(continued(model, data, test.t)[:, 0], test.theta), "seconds": seconds}


def score_heater(train, test):
    data = read(train, "T1", inputs="Q1", input_mode="held")
    model, seconds = timed(partial(sfl.fit, hidden=1), data)
    scores = {}
    for run, rows in test.groupby("run"):
        columns = (rows[names].to_numpy(float) for names in ("t", ["T1"], ["Q1"]))
        errors = free_run_errors(model, Record(*columns, "held"), HEATER_GIVEN)
        scores[f"{run}_rmse_C"] = rmse(errors, 0)
    return scores | {"seconds": seconds}


def score_theophylline(train, test):
    model, seconds = timed(sfl.fit, read(train, ["gut", "conc"]))
    errors = [
        simulate(model, [rows.dose.iloc[0], 0.0], rows.t.to_numpy())[:, 1] - rows.conc
        for _, rows in test.groupby("run")
    ]
    return {"rmse_mg_per_L": rmse(np.concatenate(errors), 0), "seconds": seconds}


def score_paramecia(train, test, species=("Pc", "Pa")):
    model, seconds = timed(partial(sfl.fit, positive=True), read(train, species))
    path = continued(model, read(train[train.run == "Mixture"], species), test.t)
    scores = {f"{name}_rmse": rmse(path[:, k], test[name]) for k, name in enumerate(species)}
    return scores | {"seconds": seconds}


def score_chemostat(train, test, species=("algae", "rotifers")):
    """Forecasts from measured samples. Those with a missing value are no start."""
    model, seconds = timed(partial(sfl.fit, positive=True), read(train, species))
    ts, xs = test.t.to_numpy(), test[list(species)].to_numpy()
    measured, predicted = [], []
    for k in range(0, len(ts) - CHEMOSTAT_LEAD, CHEMOSTAT_STRIDE):
        if np.isfinite(xs[k]).all():
            predicted.append(simulate(model, xs[k], ts[k : k + CHEMOSTAT_LEAD + 1])[1:])
            measured.append(xs[k + 1 : k + CHEMOSTAT_LEAD + 1])
    columns = zip(species, np.vstack(predicted).T, np.vstack(measured).T, strict=True)
    scores = {f"{name}_rmse": rmse(got[x == x], x[x == x]) for name, got, x in columns}
    return scores | {"seconds": seconds}


SCORES = {
    "pendulum": score_pendulum,
    "heater": score_heater,
    "theophylline": score_theophylline,
    "paramecia": score_paramecia,
    "chemostat": score_chemostat,
}


def score_sfl(folder, name):
    table = pd.read_csv(folder / "lab" / f"{name}.csv")
    return SCORES[name](table[table.split == "train"], table[table.split == "test"])


def cases(folder, seed):
    return [Case(f"lab_{name}", seed, {SFL: partial(score_sfl, folder, name)}) for name in SCORES]
