"""The field error after one more experiment, with a designed input and with random ones.

A pilot run with a weak input gives the first model. The second run has the same start, length and
noise, and is fitted together with the pilot. The error is taken over a box of states and inputs.
"""

from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl
from sfl_jax.reference import System

SAMPLES, NOISE, PILOT_SHARE, REPEATS = 120, 0.01, 0.3, 3
HOLDS = (2, 4, 8, 16, 32)
RANDOM = {"uniform": lambda levels: levels, "binary": np.sign}
COLUMNS = ("System", "Pilot", "Uniform", "Binary", "Designed", "With region", "Gain", "Over binary")


class Case(NamedTuple):
    system: System  # Its box is the region, and its inputs range from -1 to 1.
    x0: tuple[float, ...]
    lengthscale: float


def pendulum(a, w, u):
    return w, -jnp.sin(a) - 0.15 * w + 0.3 * u


def duffing(q, p, u):
    return p, -q - 0.5 * q**3 - 0.1 * p + 0.4 * u


CASES = {
    "pendulum": Case(System(pendulum, (-2, -1.5), (2, 1.5), 30, 1), (0, 0), 2.0),
    "duffing": Case(System(duffing, (-1.5, -2), (1.5, 2), 30, 1), (0, 0), 2.0),
}


def errors(case, seed):
    system, rng = case.system, np.random.default_rng(seed)
    ts = np.linspace(0, system.duration, SAMPLES)
    test = rng.uniform(system.low, system.high, (500, len(case.x0))), rng.uniform(-1, 1, (500, 1))
    kernel = sfl.ControlAffine(sfl.RBF(case.lengthscale, 4.0))

    def held(hold):
        return rng.uniform(-1, 1, (SAMPLES, 1))[np.arange(SAMPLES) // hold]

    def run(us):
        xs = np.asarray(sfl.reference.sample(system, case.x0, ts, us).xs[0])
        return xs + NOISE * rng.standard_normal(xs.shape), us

    def learned(*runs):
        xs, us = map(np.stack, zip(*runs, strict=True))
        windows = sfl.make_windows(sfl.Trajectories(ts, xs, us, input_mode="held"))
        return sfl.solve(windows, kernel, noise=sfl.Noise(NOISE), solver=sfl.LowRank(64))

    def error(model):
        found, true = np.asarray(model(*test)), np.asarray(system(*test))
        return np.sqrt(np.mean(np.mean((found - true) ** 2, 0) / np.mean(true**2, 0)))

    pilot = run(PILOT_SHARE * held(8))
    first = learned(pilot)
    inputs = {
        (kind, hold): [RANDOM[kind](held(hold)) for _ in range(REPEATS)]
        for kind, hold in product(RANDOM, HOLDS)
    }
    for name, region in (("designed", None), ("region", (system.low, system.high))):
        options = {"region": region, "key": jax.random.key(seed)}
        inputs[name] = [sfl.design_input(first, case.x0, ts, -1, 1, **options)]
    results = {key: [error(learned(pilot, run(us))) for us in each] for key, each in inputs.items()}
    return results | {"pilot": [error(first)]}


def rows(seeds):
    """Geometric means. Each kind of random input gets the hold that is best in hindsight."""
    for name, case in CASES.items():
        draws = [errors(case, seed) for seed in seeds]
        means = {key: np.exp(np.mean(np.log([draw[key] for draw in draws]))) for key in draws[0]}
        best = [min((means[kind, hold], hold) for hold in HOLDS) for kind in RANDOM]
        yield (
            name,
            f"{means['pilot']:.3f}",
            *(f"{error:.3f} (hold {hold})" for error, hold in best),
            *(f"{means[key]:.3f}" for key in ("designed", "region")),
            *(f"{error / means['designed']:.1f}x" for error, _ in best),
        )
