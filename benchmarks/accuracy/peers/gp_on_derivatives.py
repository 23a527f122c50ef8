"""scikit-learn's Gaussian process on estimated derivatives, one per component."""

import warnings
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from .derivatives import derivative_estimates

# Lowered in turn: from a cold start, the low floor makes the first step of the optimiser
# land on a singular matrix, and it then stops without having tuned anything.
NOISE_FLOORS = (1e-5, 1e-8)


def fit(kernel, noise_floor, states, rates):
    kernel = kernel.clone_with_theta(kernel.theta)
    kernel.set_params(k2__noise_level_bounds=(noise_floor, 10))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(states, rates)


def predict(processes, scale, states):
    return np.stack([process.predict(states / scale) for process in processes], axis=-1)


def candidates(ts, xs):
    size = xs.shape[-1]
    for name, states, rates in derivative_estimates(ts, xs):
        scale = states.std(axis=0)
        kernels = size * [ConstantKernel() * RBF(np.ones(size), (1e-2, 1e4)) + WhiteKernel(1e-2)]
        for noise_floor in NOISE_FLOORS:
            processes = [
                fit(kernel, noise_floor, states / scale, rate)
                for kernel, rate in zip(kernels, rates.T, strict=True)
            ]
            kernels = [process.kernel_ for process in processes]
            yield f"{name}, noise floor {noise_floor}", partial(predict, processes, scale)
