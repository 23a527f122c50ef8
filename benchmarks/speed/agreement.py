"""The default device beside the CPU: the largest relative gap in predictions or gradients."""

import equinox as eqx
import jax
import numpy as np

import sfl_jax as sfl

from .common import NOISE, header, row, swings, verdict

QUERIES = np.random.default_rng(0).uniform(-1, 1, (64, 2))
# `fit` stops when its steps gain little, so rounding moves it by a share of its own error.
TOLERANCES = {"float64": 1e-6, "float32": 1e-2, "fit": 1e-3}


def solved(data, solver):
    def prediction(kernel, windows):
        rates = sfl.solve(windows, kernel, noise=sfl.Noise(NOISE, 0.05), solver=solver)(QUERIES)
        return rates.sum(), rates

    gradient, rates = eqx.filter_grad(prediction, has_aux=True)(sfl.RBF(), sfl.make_windows(data))
    return rates, gradient.log_lengthscale


def gap(fn, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(fn(*arguments))
    pairs = zip(jax.device_get(fn(*arguments)), expected, strict=True)
    return max(np.abs(actual - true).max() / np.abs(true).max() for actual, true in pairs)


def run(shrink):
    header("Call", "Precision", "Gap")
    agrees = True
    for solver, size in ((sfl.Exact(), 1000), (sfl.Iterative(), 1000), (sfl.LowRank(64), 50_000)):
        for dtype in ("float64", "float32"):
            value = gap(solved, swings(size // shrink, dtype), solver)
            row(f"solve, {type(solver).__name__}", dtype, value)
            agrees &= value < TOLERANCES[dtype]
    value = gap(lambda data: [sfl.fit(data)(QUERIES)], swings(500))
    row("fit", "float64", value)
    verdict("agreement with the CPU", agrees and value < TOLERANCES["fit"])
