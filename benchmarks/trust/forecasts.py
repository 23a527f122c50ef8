"""Forecasts of new runs, from fits to records with a laboratory's faults."""

import numpy as np

import sfl_jax as sfl

from ..accuracy.rollout import covered
from ..speed.common import header, row
from .records import RECORDS


def scores(record, seed):
    """The model's and the best baseline's error over the spread, and the share in the band."""
    train, stated, test, lead = record(np.random.default_rng(seed))
    model, hits = sfl.fit(train, **stated), []
    for k in range(len(test)):
        ts, xs = test.ts[k], test.xs[k]
        if test.us is None:
            history, us = sfl.Trajectories(ts[:lead], xs[:lead]), None
        else:
            history = sfl.Trajectories(ts[:lead], xs[:lead], test.us[k, :lead], input_mode="held")
            us = test.us[k, lead:]
        hits.append(covered(model, history, ts[lead:], np.asarray(xs[lead:]), us))
    score, spread = model.score(test, lead), np.nanstd(train.xs, axis=(0, 1))
    errors = (np.sqrt(np.nanmean((e / spread) ** 2)) for e in (score.rmse, score.baseline_rmse))
    return *errors, np.mean(np.concatenate(hits))


def run(options):
    header("Record", "Error", "Worst", "Best baseline", "In band", "Least")
    for record in RECORDS:
        seeds = range(options.seed, options.seed + options.draws)
        errors, baselines, shares = np.array([scores(record, seed) for seed in seeds]).T
        error, baseline = np.exp(np.mean(np.log([errors, baselines]), axis=1))
        bands = (f"{share:.0%}" for share in (shares.mean(), shares.min()))
        row(record.__name__, error, errors.max(), baseline, *bands)
