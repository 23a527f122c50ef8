"""Truth from NumPy and SciPy alone, for the library to be checked against."""

from functools import cache

import numpy as np
from scipy.integrate import solve_ivp


def pendulum(x, u=0.0):
    x = np.asarray(x)
    return np.stack([x[..., 1], -np.sin(x[..., 0]) - 0.15 * x[..., 1] + 0.5 * u], axis=-1)


def van_der_pol(x):
    x = np.asarray(x)
    return np.stack([x[..., 1], 1.5 * (1 - x[..., 0] ** 2) * x[..., 1] - x[..., 0]], axis=-1)


def flow(field, x0, ts, held=None):
    """States at `ts`. `held` gives the input on each interval."""
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-13}
    if held is None:
        return solve_ivp(lambda _, x: field(x), ts[[0, -1]], x0, t_eval=ts, **options).y.T
    xs = [np.asarray(x0, float)]
    for k in range(len(ts) - 1):
        solution = solve_ivp(lambda _, x, k=k: field(x, held[k]), ts[k : k + 2], xs[-1], **options)
        xs.append(solution.y[:, -1])
    return np.array(xs)


def irregular_times(rng, samples, duration):
    ts = np.append(0, np.cumsum(rng.gamma(4, size=samples - 1)))
    return ts * duration / ts[-1]


@cache
def runs(field=pendulum, count=2, samples=16, duration=4.0, noise=0.0, seed=0):
    """A stack `ts, xs` from starts in [-2, 2]²."""
    rng = np.random.default_rng(seed)
    ts = np.array([irregular_times(rng, samples, duration) for _ in range(count)])
    starts = rng.uniform([-2, -1], [2, 1], (count, 2))
    xs = np.array([flow(field, x0, t) for x0, t in zip(starts, ts, strict=True)])
    xs = xs + noise * rng.standard_normal(xs.shape)
    ts.flags.writeable = xs.flags.writeable = False
    return ts, xs


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def rbf(a, b, lengthscale=1.0):
    return np.exp(-np.sum(((a[:, None] - b) / lengthscale) ** 2, axis=-1) / 2)


def dense_operators(windows):
    """A, B and the nodes, with only the valid rows, for data without held inputs."""
    valid, index = np.asarray(windows.valid), np.asarray(windows.index)
    matrices = np.zeros((2, len(index), len(windows.nodes)))
    for matrix, weights in zip(matrices, (windows.a, windows.b), strict=True):
        np.add.at(matrix, (np.arange(len(index))[:, None], index), np.asarray(weights))
    return matrices[0, valid], matrices[1, valid], np.asarray(windows.nodes.x, float)


def central_difference(fn, step=1e-4):
    """The slope at zero, to fourth order."""
    return (8 * (fn(step) - fn(-step)) - (fn(2 * step) - fn(-2 * step))) / (12 * step)


def tolerance(dtype, wide=1e-9, narrow=1e-4):
    return wide if dtype == np.float64 else narrow
