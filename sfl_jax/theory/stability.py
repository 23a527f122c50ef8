"""Zero-stability: whether a stencil could be used to step forwards in time."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, floating
from .._regression.linear import expect
from .._stencils import AbstractStencil
from .._windows.operators import window_positions


class ZeroStability(NamedTuple):
    """Regression runs no recursion, so it works with unstable stencils too.

    Attributes:
        stable: Whether products of the companion matrices of `alpha` stay bounded.
        growth: The factor per step of the fastest spurious solution; 0 if there is none.
    """

    stable: bool
    growth: float


def zero_stability(stencil: AbstractStencil, ratios: ArrayLike = 1.0) -> ZeroStability:
    """Test a stencil at one step ratio, or on a sequence of ratios that repeats for ever."""
    expect(stencil, AbstractStencil, "stencil", "a stencil such as `sfl.BDF(2)`")
    ratios = np.atleast_1d(np.asarray(ratios, float))
    if ratios.ndim != 1 or not ratios.size or not np.all(np.isfinite(ratios) & (ratios > 0)):
        raise ValueError(f"`ratios` must be one positive number or a list of them, got {ratios}.")
    index = np.arange(len(ratios))[:, None] + np.arange(stencil.nodes - 2)
    alphas = np.asarray(_alphas(stencil, floating(ratios[index % len(ratios)])))
    tolerance = np.sqrt(np.finfo(alphas.dtype).eps)

    # The recursion for differences of states, which leaves out the root at 1.
    recursions = np.cumsum(alphas.astype(float), axis=1)[:, :-1]
    needed = np.flatnonzero(np.abs(recursions).max(axis=0) > tolerance)
    recursions = recursions[:, needed[0] : needed[-1] + 1]
    size = recursions.shape[1] - 1
    if size == 0:
        return ZeroStability(True, 0.0)
    period, log_scale = np.eye(size), 0.0
    for row in recursions:
        period = np.vstack([period[1:], -row[:-1] / row[-1] @ period])
        scale = max(float(np.linalg.norm(period)), 1e-300)
        period, log_scale = period / scale, log_scale + np.log(scale)
    roots, modes = np.linalg.eig(period)
    radius = np.abs(roots).max()
    growth = float(np.exp(log_scale / len(ratios)) * radius ** (1 / len(ratios)))
    # A root on the unit circle is harmless unless it is repeated without a mode of its own.
    marginal = modes[:, np.abs(roots) >= radius * (1 - 10 * tolerance)]
    simple = np.linalg.cond(marginal) < 0.01 / tolerance
    return ZeroStability(bool(growth < 1 + (tolerance if simple else -10 * tolerance)), growth)


@compiled
def _alphas(stencil: AbstractStencil, ratios: Array) -> Array:
    return jax.vmap(lambda window: stencil(window_positions(stencil, window)).alpha)(ratios)
