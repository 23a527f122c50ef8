"""Simulated records with the faults of a laboratory's: drift, unlike runs, and few samples.

Each function returns the training runs, what is stated to `fit`, the test runs, and how many
samples of each test run are given.
"""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import sfl_jax as sfl


def _path(rates, start, ts):
    return solve_ivp(rates, ts[[0, -1]], start, t_eval=ts, rtol=1e-8, atol=1e-10).y.T


def _driven(rates, start, us, step, parts=5):
    """By the midpoint rule, with each input held for one step."""
    xs, h = [np.asarray(start, float)], step / parts
    for u in us[:-1]:
        x = xs[-1]
        for _ in range(parts):
            x = x + h * rates(x + h / 2 * rates(x, u), u)
        xs.append(x)
    return np.array(xs)


def _wander(rng, count, memory):
    """Slow noise of unit variance that starts at zero."""
    keep = np.exp(-1 / memory)
    return lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.standard_normal(count))


def _steps(rng, count, hold, low, high):
    return np.repeat(rng.uniform(low, high, count // hold + 1), hold)[:count]


def _held(step, ys, us):
    ts = step * np.arange(len(ys[0]))
    return sfl.Trajectories(ts, np.array(ys)[..., None], np.array(us)[..., None], input_mode="held")


def oven(rng, count=300, step=3.0):
    """A slow sensor on a radiating block, in a room whose temperature drifts."""
    loss, lag, power = np.array([1 / 180, 1 / 20, 0.004]) * rng.uniform(0.7, 1.4, 3)

    def rates(x, u):
        return np.array([power * u - loss * x[0] * (1 + x[0] / 400), lag * (x[0] - x[1])])

    def measured(us):
        room = rng.normal(22, 1) + 0.6 * _wander(rng, count, 80) + rng.normal(0, 0.1, count)
        return room + _driven(rates, [0, 0], us, step)[:, 1]

    ts = np.arange(count)
    known = [np.full(count, 50.0), 50 + 40 * np.sin(ts / rng.uniform(12, 20))]
    new = [_steps(rng, count, hold, 0, 90) for hold in (20, 40, 75)]
    train, test = (_held(step, [measured(us) for us in each], each) for each in (known, new))
    return train, {"hidden": 1}, test, 30


def tanks(rng, count=1000):
    """One tank drains into another, and the first can overflow."""
    first, second = 0.12 * rng.uniform(0.8, 1.25, 2)

    def rates(x, u):
        flow = np.array([first, second]) * np.sqrt(np.maximum(x, 0))
        return np.array([0.1 * u - flow[0] - max(x[0] - 9, 0), flow[0] - flow[1]])

    def run():
        us = np.clip(2.7 + 1.2 * _wander(rng, count, 30), 0.2, 6)
        return _held(
            1.0, [_driven(rates, [5, 5], us, 1.0)[:, 1] + rng.normal(0, 0.03, count)], [us]
        )

    return run(), {"hidden": 1}, run(), 50


def gauge(rng, count=600):
    """A resonance, read by a gauge that saturates."""
    damping, knee = rng.uniform(0.3, 0.8), rng.uniform(0.8, 1.5)

    def run():
        us = _steps(rng, count, 8, -1.5, 1.5)
        xs = _driven(lambda x, u: np.array([x[1], u - x[0] - damping * x[1]]), [0, 0], us, 0.4)
        return _held(0.4, [np.tanh(xs[:, 0] / knee) + rng.normal(0, 0.01, count)], [us])

    return run(), {"hidden": 1}, run(), 30


def reactor(rng, count=600):
    """The intermediate product of a stirred reactor, whose flow is the input."""
    a, b, c = np.array([0.83, 1.67, 0.17]) * rng.uniform(0.8, 1.25, 3)

    def rates(x, u):
        return np.array([u * (10 - x[0]) - (a + c * x[0]) * x[0], a * x[0] - (b + u) * x[1]])

    def run():
        us = _steps(rng, count, 15, 0.1, 2.5)
        return _held(
            0.1, [_driven(rates, [3, 1], us, 0.1)[:, 1] + rng.normal(0, 0.005, count)], [us]
        )

    return run(), {"hidden": 1}, run(), 30


def cell(rng, count=500):
    """A battery's voltage: a charge that integrates the current, a lag, and a resistance."""
    lag = rng.uniform(0.03, 0.08)

    def run():
        us = _steps(rng, count, 20, -1, 2)
        xs = _driven(lambda x, u: np.array([-u / 600, lag * (u - x[1])]), [0.9, 0], us, 1.0)
        volts = 3.3 + 0.7 * xs[:, 0] + 0.2 * xs[:, 0] ** 2 - 0.03 * xs[:, 1] - 0.04 * us
        return _held(1.0, [volts + rng.normal(0, 0.002, count)], [us])

    return run(), {"hidden": "auto"}, run(), 30


def house(rng, count=480):
    """A room and its walls, with a heater, the outside air, and sunshine that was not recorded."""
    hours, leak = np.arange(count) / 2, rng.uniform(0.02, 0.04)

    def rates(x, u):
        air = 1.5 * u[0] + u[2] + 0.4 * (x[1] - x[0]) + leak * (u[1] - x[0])
        return np.array([air, 0.05 * (x[0] - x[1]) + 0.01 * (u[1] - x[1])])

    def run():
        day = np.sin(2 * np.pi * hours / 24)
        outside = 5 + 4 * day + 3 * _wander(rng, count, 100)
        sun = 0.2 * np.maximum(day, 0) * _steps(rng, count, 48, 0, 1)
        us = np.column_stack([_steps(rng, count, 10, 0, 1) > 0.3, outside, sun])
        ys = _driven(rates, [18, 16], us, 0.5)[:, :1] + rng.normal(0, 0.05, (count, 1))
        return sfl.Trajectories(hours, ys, us[:, :2], input_mode="held")

    return run(), {"hidden": "auto"}, run(), 48


def motor(rng, count=400):
    """A speed, with dry friction and a load that wanders. Nothing is stated."""
    dry = rng.uniform(0.2, 0.5)

    def rates(x, u):
        return 3 * u[0] - 1.5 * x - dry * np.tanh(x / 0.1) - 0.08 * u[1]

    def run():
        us = np.column_stack([_steps(rng, count, 25, -2, 2), _wander(rng, count, 60)])
        return _held(
            0.05, [_driven(rates, [0], us, 0.05)[:, 0] + rng.normal(0, 0.03, count)], [us[:, 0]]
        )

    return run(), {}, run(), 20


def _unlike_runs(run, ts, known, new):
    return (sfl.Trajectories(ts, np.array([run() for _ in range(n)])) for n in (known, new))


def drug(rng):
    """Each subject absorbs and clears at its own rates, and only the dose in the gut is known."""
    ts = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])

    def run():
        a, e, volume = np.array([1.2, 0.1, 0.5]) * rng.lognormal(0, [0.5, 0.2, 0.15])
        dose = rng.uniform(3, 6)
        level = dose / volume * a / (a - e) * (np.exp(-e * ts) - np.exp(-a * ts))
        noise = rng.normal(0, 0.4, len(ts)) * (ts > 0)
        return np.column_stack([np.where(ts > 0, np.nan, dose), level + noise])

    train, test = _unlike_runs(run, ts, 8, 12)
    return train, {}, test, 1


def ferment(rng):
    """Cells grow on a substrate, a little differently in each batch."""
    ts = np.linspace(0, 16, 17)

    def run():
        rate, gain = np.array([0.45, 0.5]) * rng.lognormal(0, 0.06, 2)

        def rates(t, x):
            return np.array([1, -1 / gain]) * rate * x[0] * x[1] / (2 + abs(x[1])) - [
                0.02 * x[0],
                0,
            ]

        xs = _path(rates, [rng.uniform(0.2, 0.6), rng.uniform(10, 20)], ts)
        return np.abs(xs * rng.lognormal(0, 0.04, xs.shape) + rng.normal(0, 0.03, xs.shape))

    train, test = _unlike_runs(run, ts, 5, 8)
    return train, {"positive": True}, test, 3


def cooling(rng):
    """Cups cool at their own rates, in rooms of their own temperatures."""
    ts = np.linspace(0, 60, 31)

    def run():
        rate, room = 0.035 * rng.lognormal(0, 0.08), rng.normal(21, 1)
        xs = _path(lambda t, x: -rate * x * (1 + x / 150), [rng.uniform(40, 70)], ts)
        return room + xs + rng.normal(0, 0.2, xs.shape)

    train, test = _unlike_runs(run, ts, 4, 8)
    return train, {}, test, 4


def rivals(rng):
    """Two species, alone and together, counted roughly once a day; the mixture then goes on."""
    ts = np.arange(25.0)
    growth, capacity = rng.uniform(0.6, 1.1, 2), rng.uniform(150, 250, 2)
    harm = np.eye(2) + np.diag(rng.uniform([0.9, 0.3], [1.4, 0.8]))[::-1].T

    def run(start):
        xs = [np.array(start, float)]
        for _ in ts[1:]:
            day = _path(lambda t, x: growth * x * (1 - harm @ x / capacity), xs[-1], ts[:2])
            xs.append(day[-1] * rng.lognormal(0, 0.04, 2))
        return np.array(xs) * rng.lognormal(0, 0.1, (len(ts), 2))

    runs = np.array([run(start) for start in ([4, 0], [0, 4], [4, 4])])
    train = sfl.Trajectories(ts[:15], runs[:, :15])
    return train, {"positive": True}, sfl.Trajectories(ts, runs[2]), 15


def swing(rng):
    """One release of a pendulum with dry and viscous friction, which then goes on."""
    ts, dry = np.arange(500) * 0.04, rng.uniform(0.02, 0.06)

    def rates(t, x):
        return [x[1], -12 * np.sin(x[0]) - 0.05 * x[1] - dry * np.tanh(x[1] / 0.02)]

    angles = _path(rates, [rng.uniform(1, 2), 0], ts)[:, :1]
    angles += 0.004 * (rng.standard_normal(angles.shape) + _wander(rng, len(ts), 10)[:, None])
    return sfl.Trajectories(ts[:330], angles[:330]), {"order": 2}, sfl.Trajectories(ts, angles), 330


RECORDS = (oven, tanks, gauge, reactor, cell, house, motor, drug, ferment, cooling, rivals, swing)
