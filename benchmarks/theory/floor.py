"""Both terms together: more samples help until the step size sets a floor."""

from typing import NamedTuple

import equinox as eqx
import numpy as np

import sfl_jax as sfl

from .common import CUBIC, SYSTEM, grid, rms, short_runs, slope, table

STEPS = (0.02, 0.04, 0.08)
COUNTS = 32 * 4 ** np.arange(6)
NOISE = 0.0005


class Result(NamedTuple):
    """`errors` has a row per step. `floors` are the errors with all the samples and no noise."""

    counts: np.ndarray
    errors: np.ndarray
    floors: np.ndarray


def measure(counts=COUNTS, draws=8):
    """The trapezoid on independent pairs of samples, both of them noisy."""
    rng, errors, floors = np.random.default_rng(0), [], []
    for step in STEPS:
        data = short_runs(rng, max(counts), 2, step)
        ts, xs = np.asarray(data.ts), np.asarray(data.xs)

        def error(count, noise, ts=ts, xs=xs):
            # Unused pairs are missing, so that every count reuses the compiled solve.
            kept = rng.permutation(len(xs))[:, None, None] < count
            noisy = np.where(kept, xs + noise * rng.standard_normal(xs.shape), np.nan)
            return rms(_misfit(sfl.Trajectories(ts, noisy), grid()))

        errors.append([np.mean([error(count, NOISE) for _ in range(draws)]) for count in counts])
        floors.append(error(max(counts), 0.0))
    return Result(np.array(counts), np.array(errors), np.array(floors))


@eqx.filter_jit
def _misfit(data, queries):
    windows = sfl.make_windows(data, sfl.AdamsMoulton(1))
    return sfl.solve(windows, CUBIC, sfl.Tikhonov(1e-9))(queries) - SYSTEM(queries)


def report(result):
    header = ["step", *(f"{count} pairs" for count in result.counts), "no noise"]
    rows = [[h, *e, f] for h, e, f in zip(STEPS, result.errors, result.floors, strict=True)]
    return f"{table(header, rows)}\n\nSlope of the floor: {slope(STEPS, result.floors):.2f}"


def plot(result, figure):
    axes = figure.subplots()
    for k, step in enumerate(STEPS):
        axes.loglog(result.counts, result.errors[k], f"C{k}o-", label=f"step {step}")
        axes.axhline(result.floors[k], color=f"C{k}", linestyle=":")
    axes.set(xlabel="pairs of samples", ylabel="field error", title="Dotted: without noise")
    axes.legend()
