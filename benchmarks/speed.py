"""Gram assembly, solve, and evidence with gradient, beside GPJax on as many points.

Both run compiled, in float64, with an RBF kernel on two coordinates. sfl_jax also applies a
four-node stencil on both sides, uses the banded noise covariance, and fits two outputs where
GPJax fits one. The default device is used, so a GPU is if there is one.
"""

import argparse
import time

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np

import sfl_jax as sfl

RUN_WINDOWS = 250
NOISE = 0.02


def problem(size):
    data = sfl.reference.pendulum.sample(
        jax.random.key(0), runs=size // RUN_WINDOWS, samples=RUN_WINDOWS + 1, noise=NOISE
    )
    windows = sfl.make_windows(data)
    assert windows.count == size
    rows = np.asarray(windows.valid)
    return windows, gpx.Dataset(X=windows.nodes.x[rows], y=windows.labels[rows, 1:])


def our_work(windows, queries):
    solver = sfl.Exact()

    def evidence(parameters, windows):
        return sfl.neg_log_evidence(windows, *parameters, solver=solver)

    def predicted(parameters, windows):
        return sfl.solve(windows, parameters[0], noise=parameters[1], solver=solver)(queries)

    work = {
        "Gram": lambda parameters, windows: sfl.gram(windows, parameters[0]),
        "solve": predicted,
        "evidence and gradient": eqx.filter_value_and_grad(evidence),
    }
    return work, ((sfl.RBF([1.0, 1.0]), sfl.Noise(NOISE, 0.01)), windows)


def peer_work(dataset, queries):
    kernel = gpx.kernels.RBF(lengthscale=jax.numpy.ones(2))
    prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
    work = {
        "Gram": lambda model, data: model.prior.kernel.gram(data.X).as_matrix(),
        "solve": lambda model, data: model.condition(data)(queries).mean,
        "evidence and gradient": eqx.filter_value_and_grad(gpx.objectives.conjugate_mll),
    }
    return work, (prior * gpx.likelihoods.Gaussian(), dataset)


def seconds(fn, arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*arguments))
    elapsed = time.perf_counter() - start
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    return elapsed


def compare(contenders, task, budget):
    """First and median warm times, taken in turn so that both see the same machine."""
    calls = [(eqx.filter_jit(work[task]), arguments) for work, arguments in contenders]
    first = [seconds(*call) for call in calls]
    warm = []
    while len(warm) < 2 or (len(warm) < 50 and np.sum(warm) < budget):
        warm.append([seconds(*call) for call in calls])
    return first, np.median(warm, axis=0)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[500, 2000, 8000])
    parser.add_argument("--budget", type=float, default=4.0, help="seconds of warm calls per row")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    queries = jax.random.normal(jax.random.key(1), (16, 2))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, GPJax {gpx.__version__}\n")
    print("| Work | Windows | First call, s | GPJax | Warm, s | GPJax | Warm speed-up |")
    print("|---|---|---|---|---|---|---|")
    behind = False
    for size in options.sizes:
        windows, dataset = problem(size)
        contenders = our_work(windows, queries), peer_work(dataset, queries)
        for task in contenders[0][0]:
            first, warm = compare(contenders, task, options.budget)
            times = " | ".join(f"{value:.3g}" for value in (*first, *warm))
            print(f"| {task} | {size} | {times} | {warm[1] / warm[0]:.2f} |", flush=True)
            behind |= warm[0] >= warm[1]
    print(f"\nTarget, ahead warm in every row: {'missed' if behind else 'met'}.")


if __name__ == "__main__":
    main()
