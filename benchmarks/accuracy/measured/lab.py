"""Small data sets of the kind that a lab measures. A `split` column marks the test rows."""

from functools import partial

import numpy as np
import pandas as pd

import sfl_jax as sfl

from ..case import SFL, Case, timed
from ..rollout import covered, rmse, simulate, trust
from .input_output import Record, free_run_errors, in_band

HEATER_GIVEN = 30
CHEMOSTAT_STRIDE, CHEMOSTAT_LEAD = 3, 7


def read(rows, states, **roles):
    runs = "run" if "run" in rows else None
    return sfl.read_table(rows, time="t", states=states, trajectory=runs, **roles)


def score_pendulum(train, test):
    data = read(train, "theta")
    model, seconds = timed(partial(sfl.fit, order=2), data)
    scores = {
        "rmse_rad": rmse(model.forecast(data, test.t).mean[:, 0], test.theta),
        "seconds": seconds,
    }
    return scores | trust(model, covered(model, data, test.t, test.theta))


def score_heater(train, test):
    data = read(train, "T1", inputs="Q1", input_mode="held")
    model, seconds = timed(partial(sfl.fit, hidden=1), data)
    scores, hits = {}, []
    for run, rows in test.groupby("run"):
        columns = (rows[names].to_numpy(float) for names in ("t", ["T1"], ["Q1"]))
        record = Record(*columns, "held")
        scores[f"{run}_rmse_C"] = rmse(free_run_errors(model, record, HEATER_GIVEN), 0)
        hits.append(in_band(model, record, HEATER_GIVEN))
    return scores | {"seconds": seconds} | trust(model, *hits)


def score_theophylline(train, test):
    model, seconds = timed(sfl.fit, read(train, ["gut", "conc"]))
    errors = [
        simulate(model, [rows.dose.iloc[0], 0.0], rows.t.to_numpy())[:, 1] - rows.conc
        for _, rows in test.groupby("run")
    ]
    hits = [
        covered(
            model,
            sfl.Trajectories([0.0], [[rows.dose.iloc[0], 0.0]]),
            rows.t[1:],
            rows[["gut", "conc"]][1:],
        )
        for _, rows in test.groupby("run")
    ]
    scores = {"rmse_mg_per_L": rmse(np.concatenate(errors), 0), "seconds": seconds}
    return scores | trust(model, *hits)


ABSORPTION = """
    dgut/dt = -ka*gut
    dblood/dt = ka*gut - ke*blood
    conc = blood/V
    gut(0) = dose
    blood(0) = 0
    ka = Parameter(1.0, low=0, per_run=True)
    ke = Parameter(0.1, low=0, per_run=True)
    V = Parameter(0.5, low=0, per_run=True)
"""


def score_stated_theophylline(train, test):
    """Each subject has its own parameters, and a new one is simulated from the dose alone."""
    model, seconds = timed(sfl.fit, read(train, ["dose", "conc"]), sfl.ODE(ABSORPTION))
    score = model.score(read(test, ["dose", "conc"]), lead=0)
    return {"rmse_mg_per_L": float(score.rmse[0]), "seconds": seconds}


def score_paramecia(train, test, species=("Pc", "Pa")):
    model, seconds = timed(partial(sfl.fit, positive=True), read(train, species))
    history = read(train[train.run == "Mixture"], species)
    path = model.forecast(history, test.t).mean
    scores = {f"{name}_rmse": rmse(path[:, k], test[name]) for k, name in enumerate(species)}
    return (
        scores
        | {"seconds": seconds}
        | trust(model, covered(model, history, test.t, test[list(species)]))
    )


def score_chemostat(train, test, species=("algae", "rotifers")):
    """Forecasts from measured samples. Those with a missing value are no start."""
    model, seconds = timed(partial(sfl.fit, positive=True), read(train, species))
    ts, xs = test.t.to_numpy(), test[list(species)].to_numpy()
    measured, predicted, hits = [], [], []
    for k in range(0, len(ts) - CHEMOSTAT_LEAD, CHEMOSTAT_STRIDE):
        if np.isfinite(xs[k]).all():
            predicted.append(simulate(model, xs[k], ts[k : k + CHEMOSTAT_LEAD + 1])[1:])
            measured.append(xs[k + 1 : k + CHEMOSTAT_LEAD + 1])
            history = sfl.Trajectories(ts[k, None], xs[k, None])
            hits.append(covered(model, history, ts[k + 1 : k + CHEMOSTAT_LEAD + 1], measured[-1]))
    columns = zip(species, np.vstack(predicted).T, np.vstack(measured).T, strict=True)
    scores = {f"{name}_rmse": rmse(got[x == x], x[x == x]) for name, got, x in columns}
    return scores | {"seconds": seconds} | trust(model, *hits)


SCORES = {
    "pendulum": score_pendulum,
    "heater": score_heater,
    "theophylline": score_theophylline,
    "theophylline_stated": score_stated_theophylline,
    "paramecia": score_paramecia,
    "chemostat": score_chemostat,
}


def score_sfl(folder, name):
    table = pd.read_csv(folder / "lab" / f"{name.split('_')[0]}.csv")
    return SCORES[name](table[table.split == "train"], table[table.split == "test"])


def cases(folder, seed):
    return [Case(f"lab_{name}", seed, {SFL: partial(score_sfl, folder, name)}) for name in SCORES]
