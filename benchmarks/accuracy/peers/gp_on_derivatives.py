"""scikit-learn's Gaussian process on estimated derivatives, one per component."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from .derivatives import derivative_estimates


def fit(states, rates):
    mean, scale = states.mean(axis=0), states.std(axis=0)
    kernel = ConstantKernel() * RBF(np.ones(len(mean))) + WhiteKernel(1e-2, (1e-10, 10))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        processes = [
            GaussianProcessRegressor(kernel, normalize_y=True).fit((states - mean) / scale, rate)
            for rate in rates.T
        ]
    return lambda x: np.stack([gp.predict((x - mean) / scale) for gp in processes], axis=-1)


def candidates(ts, xs):
    for name, states, rates in derivative_estimates(ts, xs):
        yield name, fit(states, rates)
