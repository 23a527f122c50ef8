"""Source conditions: `target = L^r v` with `|v| ≤ radius`, for the integral operator `L`."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._filters import AbstractFilter
from .._kernels import AbstractKernel, Points, sections
from .._models.field import with_channels
from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, aligned, as_dtype, floating
from .._regression.linear import expect
from .._solvers import Expansion
from .dense import require_between


class SourceTarget(eqx.Module):
    """A field with a known source condition. Call it as `target(x)` or `target(x, u)`.

    Attributes:
        kernel_norm: Its norm in the kernel's space: its radius at `r = 1/2`.
    """

    expansion: Expansion
    kernel_norm: Float[Array, ""]

    def __call__(self, x: ArrayLike, u: ArrayLike | None = None) -> Float[Array, "*batch n"]:
        states, inputs = self.expansion.centres.x.shape[1], self.expansion.centres.u.shape[1]
        u = with_channels(floating(np.zeros(0) if u is None else u), inputs, "u", "inputs")
        return _evaluate(self.expansion, with_channels(floating(x), states, "x", "states"), u)


@compiled
def _evaluate(expansion: Expansion, x: Array, u: Array) -> Array:
    def at_point(x: Array, u: Array) -> Array:
        return expansion(Points(x[None], u[None]))[0]

    return jnp.vectorize(at_point, signature="(n),(m)->(n)")(*aligned(x, u))


def source_target(
    kernel: AbstractKernel,
    x: ArrayLike,
    u: ArrayLike | None = None,
    *,
    r: float,
    radius: float = 1.0,
    key: PRNGKeyArray,
) -> SourceTarget:
    """A random field of source exponent `r` exactly, under the uniform law on the given points.

    The i-th eigenfunction gets weight `± s_i^r / sqrt(i)`, so no larger `r` holds as the points
    fill in. That needs eigenvalues that fall as a power, as those of `Matern` do.

    Args:
        kernel: Defines the operator, together with the points.
        x: The states, one per row.
        u: Their inputs, one per row.
        r: The exponent.
        radius: The norm of `v`.
        key: Chooses the signs.
    """
    expect(kernel, AbstractKernel, "kernel", "a kernel such as `sfl.Matern()`")
    r, radius = require_between(r, "r"), require_between(radius, "radius")
    x = floating(x).reshape(len(np.atleast_1d(x)), -1)
    if u is not None and np.shape(u)[:1] != (len(x),):
        raise ValueError(f"`u` needs a row for each of the {len(x)} states; got {np.shape(u)}.")
    points = Points(x, x[:, :0] if u is None else floating(u).reshape(len(x), -1))
    kernel = as_dtype(kernel, x.dtype)
    kernel.check_outputs(points)
    gram = np.asarray(_gram(kernel, points), float)
    if not np.isfinite(gram).all() or not gram.any():
        raise ValueError("The kernel must be finite on the points, and not zero. Check them.")

    values, vectors = (z[..., ::-1] for z in np.linalg.eigh(gram / len(x)))
    groups, size = values.shape
    kept = values > size * np.finfo(x.dtype).eps * values.max()
    values = np.where(kept, values, 1)[..., None]
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    signs = rng.choice([-1, 1], (groups, size, x.size // (groups * size)))
    source = signs * (kept / np.sqrt(1 + np.arange(size)))[..., None]
    source *= radius / np.linalg.norm(source)
    coefficients = vectors @ (values ** (r - 1) * source) / math.sqrt(len(x))
    norm = np.linalg.norm(values ** (r - 0.5) * source)
    coefficients, norm = (floating(z.astype(x.dtype)) for z in (coefficients, norm))
    return SourceTarget(Expansion(kernel, points, coefficients, False), norm)


@compiled
def _gram(kernel: AbstractKernel, points: Points) -> Float[Array, "groups size size"]:
    gram = sections(kernel.gram(points, points))
    return gram.reshape(-1, gram.shape[-1], gram.shape[-1])


def schedule(
    count: ArrayLike,
    r: float = 0.5,
    *,
    filter: AbstractFilter | None = None,
    beta: float = 1.0,
    scale: float = 1.0,
) -> Any:
    """`lam = scale * count^(-1 / (2r + beta))`, for a squared error of `count^(-2r / (2r + beta))`.

    It is a worst-case device: on real data, choose `lam` by validation or with `solve_path`.

    Args:
        count: The number of windows, or an array of them.
        r: The source exponent.
        filter: If given, `r` is capped at its qualification.
        beta: 1 is what `flow_bound` proves for `r ≥ 1/2`; 2 is the preprint's slower schedule.
        scale: The size of the kernel, `max k(z, z)`, which gives `lam` its units.
    """
    expect(filter, AbstractFilter | None, "filter", "a filter such as `sfl.Tikhonov(1.0)`")
    r, beta, scale = map(require_between, (r, beta, scale), ("r", "beta", "scale"))
    count = np.asarray(count, float)
    if not np.all(np.isfinite(count) & (count >= 1)):
        raise ValueError(f"`count` is a number of windows, so it must be at least 1; got {count}.")
    return scale * count ** (-1 / (2 * min(r, filter.qualification if filter else r) + beta))
