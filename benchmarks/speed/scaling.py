"""Warm time as the pendulum's samples grow tenfold, with defaults and a noise model."""

import numpy as np

import sfl_jax as sfl

from .common import NOISE, field_error, header, in_fresh_process, row, seconds, swings, verdict

SIZES = (10_000, 100_000, 1_000_000)


def solve(data):
    return sfl.solve(sfl.make_windows(data), sfl.RBF(), noise=sfl.Noise(NOISE, 0.01))


def timed(estimator, size):
    data, fields = swings(size), []
    first, warm = (seconds(lambda: fields.append(estimator(data))) for _ in range(2))
    return first, warm, field_error(fields[-1])


def run(shrink):
    header("Call", "Samples", "First call, s", "Warm, s", "Field error", "Growth", "Peak, GiB")
    growths = []
    for estimator in (solve, sfl.fit):
        earlier = None
        for size in SIZES:
            figures, peak = in_fresh_process(timed, estimator, size // shrink)
            growths += [figures[1] / earlier] if earlier else []
            row(estimator.__name__, size // shrink, *figures, growths[-1] if earlier else "-", peak)
            earlier = figures[1]
    verdict("at most 12 times the time", np.max(growths) <= 12)
