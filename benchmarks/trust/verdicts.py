"""Seeded fits, half of them on data that no field of the measured states explains."""

import numpy as np
from scipy.integrate import solve_ivp

import sfl_jax as sfl

from ..speed.common import header, row

RUNS, SAMPLES, DURATION = 3, 50, 12.0


def _runs(rates, rng, states=2):
    ts = np.linspace(0, DURATION, SAMPLES)
    options = {"t_eval": ts, "rtol": 1e-8, "max_step": 0.1}
    paths = [
        solve_ivp(rates, (0, DURATION), rng.uniform(0.5, 2, states), **options) for _ in range(RUNS)
    ]
    return np.stack([path.y.T[:, :2] for path in paths])


def _spring(rng, force=lambda t, x: 0):
    k, c = rng.uniform(0.7, 1.5), rng.uniform(0.1, 0.3)
    return lambda t, x: [x[1], -k * x[0] - c * x[1] + force(t, x)]


def _kicked(rng):
    kicks = rng.standard_normal(10_000)
    return np.stack(
        [
            _runs(
                _spring(np.random.default_rng(0), lambda t, x, k=k: kicks[100 * k + int(4 * t)]),
                rng,
            )[0]
            for k in range(RUNS)
        ]
    )


def _forced(rng):
    forces = [lambda t, x, p=p: 0.5 * np.sin(2.2 * t + p) for p in rng.uniform(0, 6, RUNS)]
    return np.stack([_runs(_spring(np.random.default_rng(0), force), rng)[0] for force in forces])


def _clipped(rng):
    xs = _runs(_spring(rng), rng)
    return xs, np.quantile(xs[..., 0], 0.85)


RIGHT = {
    "spring": lambda rng: _runs(_spring(rng), rng),
    "Duffing": lambda rng: _runs(_spring(rng, lambda t, x: -0.4 * x[0] ** 3), rng),
    "pendulum": lambda rng: _runs(lambda t, x: [x[1], -2 * np.sin(x[0]) - 0.3 * x[1]], rng),
    "predator and prey": lambda rng: _runs(lambda t, x: x * [1 - x[1], 0.7 * x[0] - 0.8], rng),
    "outside the library": lambda rng: _runs(
        _spring(rng, lambda t, x: np.exp(-((x[0] - x[1]) ** 2))), rng
    ),
}
WRONG = {
    "random walk": lambda rng: np.cumsum(rng.standard_normal((RUNS, SAMPLES, 2)), axis=1),
    "random kicks": _kicked,
    "unmeasured forcing": _forced,
    "change half-way": lambda rng: _runs(
        _spring(rng, lambda t, x: -1.0 * (t > DURATION / 2) * x[0]), rng
    ),
    "clipped sensor": _clipped,
}


def run(options):
    header("Data", "A field explains it", "Good", "Approximate", "Poor")
    for name, make in (RIGHT | WRONG).items():
        verdicts = []
        for seed in range(options.seed, options.seed + options.draws):
            rng = np.random.default_rng(seed)
            xs, ceiling = made if isinstance(made := make(rng), tuple) else (made, np.inf)
            ys = xs + rng.choice([0.01, 0.03, 0.06]) * xs.std(axis=(0, 1)) * rng.standard_normal(
                xs.shape
            )
            ys[..., 0] = np.minimum(ys[..., 0], ceiling)
            verdicts.append(
                sfl.fit(sfl.Trajectories(np.linspace(0, DURATION, SAMPLES), ys)).report.verdict
            )
        counts = (verdicts.count(verdict) for verdict in ("good", "approximate", "poor"))
        row(name, "yes" if name in RIGHT else "no", *counts)
