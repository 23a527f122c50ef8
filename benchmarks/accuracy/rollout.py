"""Simulation and its error, with a failed rollout scored as infinitely wrong."""

import numpy as np


def simulate(model, x0, ts, *us):
    rollout = model.simulate(x0, ts, *us)
    return np.where(rollout.ok, np.asarray(rollout.xs), np.nan)


def mse(predicted, measured):
    error = float(np.mean((np.asarray(predicted) - np.asarray(measured)) ** 2))
    return error if np.isfinite(error) else np.inf


def rmse(predicted, measured):
    return mse(predicted, measured) ** 0.5
