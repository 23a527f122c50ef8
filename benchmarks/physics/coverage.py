"""How often the 95% bands of `fit` hold the true field, on fresh trajectories."""

from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np

import sfl_jax as sfl

from .draws import states_of, training_and_fresh

NOISE_LEVELS = (0.01, 0.05)
COLUMNS = ("Cases", "Models chosen", "Coverage", "Worst fit", "Least widening")


class Result(NamedTuple):
    choice: str
    coverage: float
    widening: float  # The band three times as far from the data's mean, over the band on the data.


def measure(name, system, noise, seed, kernel):
    data, fresh = training_and_fresh(f"{name} {noise}", system, seed, noise=noise)
    model, xs = sfl.fit(data, kernel=kernel), states_of(fresh)
    std, far = (np.asarray(model.std(z)) for z in (xs, 3 * xs - 2 * xs.mean(axis=0)))
    covered = np.abs(np.asarray(model(xs) - system(xs))) <= 1.96 * std
    widening = np.sqrt(np.mean(np.mean(far**2, axis=0) / np.mean(std**2, axis=0)))
    return Result(model.report.choice, covered.mean(), widening)


def summary(label, results):
    choices, coverage, widening = zip(*results, strict=True)
    chosen = ", ".join(f"{count} {name}" for name, count in Counter(choices).most_common())
    return (
        label,
        chosen,
        f"{np.mean(coverage):.1%}",
        f"{min(coverage):.0%}",
        f"{min(widening):.1f}x",
    )


def rows(seeds, kernel=None):
    everything = []
    for name, system in sfl.reference.FIELD_SUITE.items():
        results = [measure(name, system, *case, kernel) for case in product(NOISE_LEVELS, seeds)]
        everything += results
        yield summary(name, results)
    choices = sorted({result.choice for result in everything})
    for choice in choices if len(choices) > 1 else ():
        yield summary(f"all {choice}", [result for result in everything if result.choice == choice])
    yield summary("all", everything)


def smooth_rows(seeds):
    """By default the sparse model nearly always wins here, which leaves the smooth one untested."""
    return rows(seeds, sfl.RBF() + sfl.Polynomial(1) + sfl.Polynomial(2))
