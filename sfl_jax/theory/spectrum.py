"""What the spectrum of a regression says about it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import AbstractKernel
from .._numerics.trees import ArrayLike
from .._regression.linear import Regression
from .._solvers import Noise
from .._windows import Windows
from .._windows.laws import design_law
from .dense import DenseProblem, largest_eigenvalue, linear_regression, require_between

# A block of eigenvectors counts as signal if its energy is this many times the noise's.
_LEAST_SIGNAL = 3
_LEAST_BLOCKS = 3


def effective_dimension(
    windows: Windows, kernel: AbstractKernel, lam: ArrayLike, *, noise: Noise | None = None
) -> Any:
    """`Σ s / (s + lam)` over the spectrum and the outputs: the parameters that `lam` leaves free.

    `lam` may be an array. `noise` whitens the rows, as in `solve`.
    """
    lam = np.asarray(lam, float)
    dense = DenseProblem.of(linear_regression(windows, kernel, noise=noise))
    for value in lam.ravel():
        dense.require_resolved(require_between(value, "lam"))
    spectrum = dense.spectrum.ravel()
    return dense.shared * np.sum(spectrum / (spectrum + lam[..., None]), axis=-1)


def regularised_observability(windows: Windows, kernel: AbstractKernel, lam: float) -> float:
    """The largest `c` with `c² |v|² ≤ |B v|² + lam |v|²_kernel` on the kernel's whole space.

    The norms are those of `sfl.observability`, whose constant is 0 on a space this large. This
    one is always positive, and grows with `lam`.
    """
    lam = require_between(lam, "lam")
    return observed_share(*on_design(linear_regression(windows, kernel)), lam)


def on_design(regression: Regression) -> tuple[DenseProblem, np.ndarray]:
    """The problem with the design law's points as its queries, and their weights."""
    law = design_law(regression.windows)
    return DenseProblem.of(regression, law.points), np.asarray(law.weights, float)


def observed_share(dense: DenseProblem, weights: np.ndarray, lam: float) -> float:
    dense.require_resolved(lam)
    roots = np.repeat(np.sqrt(weights), dense.coupled)
    unseen = largest_eigenvalue(
        roots[:, None] * dense.unexplained(1 / (dense.spectrum + lam)) * roots
    )
    return math.sqrt(lam / max(unseen, dense.rounding))


def estimate_source(
    windows: Windows,
    kernel: AbstractKernel,
    *,
    noise: Noise | None = None,
    known: Callable[..., Any] | None = None,
) -> float | None:
    """The source exponent `r`, from how the labels' energy falls along the spectrum.

    It is `None` if fewer than three blocks of eigenvectors stand above the noise. It is a
    diagnostic, and never an input to a guarantee. `noise=None` takes the labels to be exact.
    """
    dense = DenseProblem.of(linear_regression(windows, kernel, known, noise))
    order = np.argsort(-dense.spectrum.ravel(), kind="stable")
    spectrum = dense.spectrum.ravel()[order]
    floor = 0 if noise is None else dense.shared  # Whitened noise has unit variance.
    energies = np.sum(dense.labels**2, axis=2).ravel()[order] - floor
    # The sample's lower eigenvalues no longer follow the population's.
    usable = min(np.count_nonzero(spectrum > 10 * dense.rounding), len(spectrum) // 8)

    blocks, size = [], 2
    while 2 * size - 2 <= usable:
        block = np.s_[size - 2 : 2 * size - 2]
        if energies[block].sum() <= _LEAST_SIGNAL * size * floor:
            break
        blocks.append((np.log(spectrum[block]).mean(), np.log(energies[block].sum())))
        size *= 2
    if len(blocks) < _LEAST_BLOCKS:
        return None
    log_eigenvalues, log_energies = np.transpose(blocks)
    return float(np.polyfit(log_eigenvalues, log_energies, 1)[0] / 2)
