"""Small data sets of few shapes, and dense NumPy versions of the linear problem."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl

J = np.array([[0.0, 1.0], [-1.0, 0.0]])
R = np.diag([0.0, 0.15])
FLIP = np.stack([np.eye(2), -np.eye(2)])
NOISE = 0.01
SOLVERS = {"exact": sfl.Exact(), "low_rank": sfl.LowRank(48)}

_rng = np.random.default_rng(0)
FRESH = _rng.uniform([-1.5, -0.8], [1.5, 0.8], (24, 2))
FRESH_INPUTS = _rng.uniform(-1, 1, (24, 1))


def pendulum(x, u=None, damping=0.15):
    force = -np.sin(x[..., 0]) - damping * x[..., 1] + (0 if u is None else 0.5 * u[..., 0])
    return np.stack([x[..., 1], force], axis=-1)


def trajectories(rates, starts, samples=16, step=0.3, inputs=False, noise=NOISE):
    """Runge-Kutta in NumPy, on jittered times. Inputs are held: random, or `inputs(x)`."""
    rng = np.random.default_rng(1)
    steps = step * rng.uniform(0.6, 1.4, (len(starts), samples - 1, 1))
    us = rng.uniform(-1, 1, (len(starts), samples, 1))
    xs = [np.array(starts, float)]
    for k in range(samples - 1):
        if callable(inputs):
            us[:, k] = inputs(xs[-1])
        x, h, held = xs[-1], steps[:, k] / 8, (us[:, k],) if inputs else ()
        for _ in range(8):
            k1 = rates(x, *held)
            k2 = rates(x + h / 2 * k1, *held)
            k3 = rates(x + h / 2 * k2, *held)
            x = x + h * (k1 + 2 * k2 + 2 * k3 + rates(x + h * k3, *held)) / 6
        xs.append(x)
    xs = np.stack(xs, axis=1)
    us = inputs(xs) if callable(inputs) else us
    ts = np.pad(np.cumsum(steps[..., 0], axis=1), ((0, 0), (1, 0)))
    driven = {"us": us, "input_mode": "held"} if inputs else {}
    return sfl.Trajectories(ts, xs + noise * rng.standard_normal(xs.shape), **driven)


STARTS = [[2.0, 0.0], [-1.2, 0.6], [0.4, -0.5], [-1.9, -0.3]]


def pendulum_data(inputs=False, damping=0.15, **options):
    return trajectories(lambda *z: pendulum(*z, damping=damping), STARTS, inputs=inputs, **options)


@cache
def pendulum_windows(inputs=False, damping=0.15):
    return sfl.make_windows(pendulum_data(inputs, damping))


def divergence(f, x):
    return jnp.trace(jax.jacfwd(f)(x))


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def rbf(a, b, lengthscale):
    return np.exp(-np.sum((a[:, None] - b) ** 2, axis=-1) / (2 * lengthscale**2))


def dense_rows(windows):
    """The nodes, and `A`, `B` and the labels on the valid rows; outputs run fastest."""
    valid, index = np.asarray(windows.valid), np.asarray(windows.index)
    nodes = np.asarray(windows.nodes.x)
    operators = np.zeros((2, len(valid), len(nodes)))
    for operator, weights in zip(operators, (windows.a, windows.b), strict=True):
        np.add.at(operator, (np.arange(len(valid))[:, None], index), np.asarray(weights))
    a, b = (np.kron(operator[valid], np.eye(nodes.shape[1])) for operator in operators)
    return nodes, a, b, np.asarray(windows.labels)[valid].ravel()
