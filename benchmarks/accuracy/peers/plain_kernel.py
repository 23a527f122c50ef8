"""Kernel ridge on unweighted multistep windows, as in occupation-kernel methods."""

from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

WINDOW_NODES = (2, 4)
WIDTHS = (0.5, 1, 2, 4, 8, 16)  # In standard deviations of the states.
RIDGES = np.logspace(-14, -1, 27)  # Relative to the largest eigenvalue.


def averaging_matrix(ts, nodes):
    """Each row averages a function over one interval, from the nearest `nodes` samples."""
    matrix = np.zeros((len(ts) - 1, len(ts)))
    for interval, step in enumerate(np.diff(ts)):
        first = np.clip(interval + 1 - nodes // 2, 0, len(ts) - nodes)
        window = slice(first, first + nodes)
        vandermonde = np.vander((ts[window] - ts[interval]) / step, increasing=True)
        matrix[interval, window] = np.linalg.solve(vandermonde.T, 1 / np.arange(1, nodes + 1))
    return matrix


def gaussian_kernel(left, right, width):
    return np.exp(-0.5 * cdist(left / width, right / width, "sqeuclidean"))


def expansion(centres, width, weights, states):
    return gaussian_kernel(states, centres, width) @ weights


def linear_problems(ts, xs):
    """Yields (name, forcing, labels). Increments suit noisy data, and slopes clean data."""
    steps = np.diff(ts, axis=1).reshape(-1, 1)
    increments = np.concatenate(np.diff(xs, axis=1))
    for nodes in WINDOW_NODES:
        average = block_diag(*(averaging_matrix(t, nodes) for t in ts))
        yield f"increments, {nodes} nodes", steps * average, increments
        yield f"slopes, {nodes} nodes", average, increments / steps


def candidates(ts, xs):
    states = np.concatenate(xs)
    for name, forcing, labels in linear_problems(ts, xs):
        for relative_width in WIDTHS:
            width = relative_width * states.std(axis=0)
            gram = forcing @ gaussian_kernel(states, states, width) @ forcing.T
            spectrum, basis = np.linalg.eigh(gram)
            to_weights, rotated_labels = forcing.T @ basis, basis.T @ labels
            for ridge in RIDGES:
                weights = to_weights @ (rotated_labels / (spectrum + ridge * spectrum[-1])[:, None])
                setting = f"{name}, width {relative_width}, ridge {ridge:.0e}"
                yield setting, partial(expansion, states, width, weights)
