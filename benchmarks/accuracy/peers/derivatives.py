"""Derivative estimates for the peers that regress on them."""

import numpy as np
import pysindy
from scipy.interpolate import make_smoothing_spline


def differences(ts, xs):
    return xs, np.asarray(pysindy.FiniteDifference(order=4)(xs, ts))


def smoothing_spline(ts, xs):
    # In units of the mean step, because SciPy's search for the penalty has fixed bounds.
    step = np.diff(ts).mean()
    spline = make_smoothing_spline(ts / step, xs)
    return spline(ts / step), spline(ts / step, nu=1) / step


def derivative_estimates(ts, xs):
    """Yields (name, states, rates), with the trajectories joined."""
    for name, estimate in (("differences", differences), ("spline", smoothing_spline)):
        states, rates = zip(*map(estimate, ts, xs), strict=True)
        yield name, np.concatenate(states), np.concatenate(rates)
