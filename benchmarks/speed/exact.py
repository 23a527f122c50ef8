"""The exact solver beside GPJax on as many points, both compiled, with an RBF kernel.

sfl_jax also applies a four-node stencil on both sides, uses the banded noise covariance, and fits
two outputs where GPJax fits one.
"""

from functools import partial

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np

import sfl_jax as sfl

from .common import NOISE, header, in_turn, row, swings, verdict

SIZES = (500, 2000, 8000)
GRADIENT = "evidence and gradient"


def our_work(windows, queries):
    solver = sfl.Exact()

    def evidence(parameters, windows):
        return sfl.neg_log_evidence(windows, *parameters, solver=solver)

    def predicted(parameters, windows):
        return sfl.solve(windows, parameters[0], noise=parameters[1], solver=solver)(queries)

    work = {
        "Gram": lambda parameters, windows: sfl.gram(windows, parameters[0]),
        "solve": predicted,
        GRADIENT: eqx.filter_value_and_grad(evidence),
    }
    return work, ((sfl.RBF([1.0, 1.0]), sfl.Noise(NOISE, 0.01)), windows)


def peer_work(dataset, queries):
    kernel = gpx.kernels.RBF(lengthscale=jax.numpy.ones(2))
    prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
    work = {
        "Gram": lambda model, data: model.prior.kernel.gram(data.X).as_matrix(),
        "solve": lambda model, data: model.condition(data)(queries).mean,
        GRADIENT: eqx.filter_value_and_grad(gpx.objectives.conjugate_mll),
    }
    return work, (prior * gpx.likelihoods.Gaussian(), dataset)


def run(shrink):
    queries, speed_ups = jax.random.normal(jax.random.key(1), (16, 2)), []
    header("Work", "Windows", "First call, s", "GPJax", "Warm, s", "GPJax", "Warm speed-up")
    for size in SIZES:
        windows = sfl.make_windows(swings(size // shrink))
        rows = np.asarray(windows.valid)
        dataset = gpx.Dataset(X=windows.nodes.x[rows], y=windows.labels[rows, 1:])
        contenders = our_work(windows, queries), peer_work(dataset, queries)
        for task in contenders[0][0]:
            calls = [partial(eqx.filter_jit(work[task]), *given) for work, given in contenders]
            first, warm = in_turn(calls, least=1 if size == SIZES[-1] else 2)
            row(task, int(windows.count), *first, *warm, warm[1] / warm[0])
            speed_ups += [warm[1] / warm[0]] * (task == GRADIENT and size != SIZES[0])
    verdict("3 times for the evidence and gradient at the two larger sizes", min(speed_ups) >= 3)
