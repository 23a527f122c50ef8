"""The evidence and its gradient beside GPyTorch, both by Cholesky and at equal precision."""

import equinox as eqx
import gpytorch
import jax
import numpy as np
import torch

import sfl_jax as sfl

from .common import NOISE, header, in_turn, row, swings, verdict

SIZES = (4096, 16384)


class Regression(gpytorch.models.ExactGP):
    def __init__(self, states, labels):
        super().__init__(states, labels, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2))

    def forward(self, states):
        mean = torch.zeros_like(states[:, 0])
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(states))


def peer(windows):
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    states, labels = (
        torch.tensor(np.asarray(x), device=device) for x in (windows.nodes.x, windows.labels[:, 1])
    )
    model = Regression(states, labels).to(device, states.dtype)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def call():
        model.zero_grad()
        with gpytorch.settings.fast_computations(False, False, False):
            evidence(model(states), labels).backward()
        return float(model.kernel.raw_outputscale.grad)  # Waits for the device.

    return call


def ours(windows):
    def evidence(parameters, windows):
        return sfl.neg_log_evidence(windows, *parameters, solver=sfl.Exact())

    both, parameters = (
        eqx.filter_jit(eqx.filter_value_and_grad(evidence)),
        (
            sfl.RBF([1.0, 1.0]),
            sfl.Noise(NOISE, 0.1),
        ),
    )
    assert np.isfinite(both(parameters, windows)[0])
    return lambda: both(parameters, windows)


def run(shrink):
    header("Precision", "Rows", "Warm, s", "GPyTorch", "Speed-up")
    speed_ups = []
    for dtype in ("float32", "float64"):
        for size in SIZES:
            data = swings(size // shrink + 250, dtype)
            kept = np.arange(data.present.size).reshape(data.present.shape) < size // shrink
            windows = sfl.make_windows(sfl.Trajectories(data.ts, data.xs, mask=kept))
            _, warm = in_turn([ours(windows), peer(windows)])
            speed_ups.append(warm[1] / warm[0])
            row(dtype, len(windows.labels), *warm, speed_ups[-1])
    verdict("2 times", min(speed_ups) >= 2)
