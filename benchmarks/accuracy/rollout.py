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


def covered(model, history, ts, measured, us=None):
    """Whether each later measurement lies in the 90% band. A forecast that fails holds none."""
    measured = np.reshape(measured, (len(ts), -1))
    try:
        band = model.forecast(history, np.asarray(ts), us)
    except RuntimeError:
        return np.zeros(measured.size, bool)
    return ((band.low <= measured) & (measured <= band.high))[~np.isnan(measured)]


def trust(model, *hits):
    return {"coverage": float(np.mean(np.concatenate(hits))), "verdict": model.report.verdict}
