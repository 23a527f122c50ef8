"""Single steps of `dx/dt = rate(t, x)`. Stages run in a loop, so that `rate` is compiled once."""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.guard import uses
from .._numerics.one_step import Rate, combination

Scalar = Float[Array, ""]
Vector = Float[Array, " n"]
Matrix = Float[Array, "n n"]

TSIT5_STAGES = 7
TSIT5_ERROR_ORDER = 5
# Code that forward mode cannot see into.
_OPAQUE = {"custom_vjp_call", "pure_callback", "io_callback", "ffi_call"}


class Step(NamedTuple):
    """An adaptive step.

    Attributes:
        x: The state at the end.
        slopes: Those of Tsit5's stages. The last is the rate at the end, also if implicit.
        error: An estimate for each state.
        radius: An estimate of the Jacobian's spectral radius, or NaN if the step shows none.
    """

    x: Array
    slopes: Array
    error: Array
    radius: Array


def tsit5_step(
    rate: Rate, t: Scalar, x: Vector, h: Scalar, slope: Vector | None, tolerance: Vector
) -> Step:
    """Tsitouras' explicit step. `slope` is the rate at the start, if that is known."""
    tableau, stages = diffrax.Tsit5.tableau, np.arange(TSIT5_STAGES)
    a = np.array([np.pad(row, (0, len(stages) - len(row))) for row in ([], *tableau.a_lower)])
    c = np.append(0, tableau.c)

    def stage(slopes: Array, row: Any) -> tuple[Array, None]:
        weights, share, is_this = row
        new = rate(t + share * h, x + h * combination(weights, slopes))
        return jnp.where(is_this[:, None], new[None], slopes), None

    rows = (a.astype(x.dtype), c.astype(x.dtype), stages[:, None] == stages)
    slopes = jnp.zeros((len(stages), len(x)), x.dtype)
    if slope is not None:
        slopes, rows = slopes.at[0].set(slope), tuple(row[1:] for row in rows)
    slopes, _ = lax.scan(stage, slopes, rows)
    # The last two stages share a time, so they give a difference quotient in the state alone.
    rise, run = slopes[-1] - slopes[-2], h * combination(a[-1] - a[-2], slopes)
    rounding = 4 * float(jnp.finfo(x.dtype).eps) * (jnp.abs(x) + jnp.abs(h * slopes[0]))
    rise, run, rounding = (jnp.max(jnp.abs(z) / tolerance) for z in (rise, run, rounding))
    radius = jnp.where(run > rounding, rise / run, jnp.nan)
    error = h * combination(tableau.b_error, slopes)
    return Step(x + h * combination(a[-1], slopes), slopes, error, radius)


def tsit5_interpolate(x: Vector, h: Scalar, slopes: Array, fraction: Scalar) -> Vector:
    """The state at `fraction` of the way through a step from `x`."""
    interpolant = diffrax.Tsit5.interpolation_cls(t0=0.0, t1=1.0, y0=x, y1=None, k=h * slopes)
    return interpolant.evaluate(fraction)


def implicit_order(dtype: Any) -> int:
    """Extrapolation amplifies rounding errors, more so at a higher order."""
    return 6 if dtype == np.float64 else 4


def implicit_step(
    rate: Rate, t: Scalar, x: Vector, h: Scalar, tolerance: Vector, jitter: Scalar
) -> Step:
    """Linearly implicit Euler in 1, 2, 3, ... substeps, extrapolated to substeps of no length.

    See Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.9. The order
    holds for any matrix in place of the Jacobian, so derivatives need not pass through it.
    `jitter` is the rounding error of the time that `rate` sees.
    """
    counts = np.arange(1, implicit_order(x.dtype) + 1)
    weights, lower = _extrapolation(counts), np.append(0, _extrapolation(counts[1:]))
    jacobian = _jacobian(rate, t, x, tolerance)
    scaled = lax.stop_gradient(h) * jacobian
    identity, divisors = jnp.eye(len(x), dtype=x.dtype), counts.astype(x.dtype)
    inverses = jax.vmap(lambda count: _inverse(count * identity - scaled))(divisors)

    # One evaluation at the start, one for each substep, and one at the extrapolated end.
    sequence = np.repeat(counts - 1, counts)
    own = np.pad(np.eye(len(counts))[sequence], ((1, 1), (0, 0)))
    shares = np.concatenate([[0], *(np.arange(1, k + 1) / k for k in counts), [1]])
    rows = [row.astype(x.dtype) for row in (np.vstack([own[:-1], weights]), own, shares)]

    def substep(changes: Array, row: Any) -> tuple[Array, Array]:
        source, target, share, index = row
        slope = rate(t + share * h, x + combination(source, changes))
        return changes + target[:, None] * (inverses[index] @ (h * slope))[None], slope

    changes = jnp.zeros((len(counts), len(x)), x.dtype)
    changes, slopes = lax.scan(substep, changes, (*rows, np.pad(sequence, 1)))

    # No substep sees a jump of the rate close to either end, so compare with the rates there.
    last = np.cumsum(counts)
    errors = [jnp.abs(combination(weights - lower, changes))]
    for near, end in ((last - counts + 1, 0), (last, -1)):
        jump = combination(weights, slopes[near] - slopes[end][None])
        errors.append(jnp.abs(inverses[-1] @ (h * jump)))
    # Fast states follow the input at once, and with it the rounding of its time.
    change = combination(weights, changes)
    fast = change - len(counts) * (inverses[-1] @ change)
    noise = float(np.abs(weights).sum()) / 2 * jitter * jnp.abs(fast) / jnp.where(h > 0, h, 1)
    square = jacobian @ jacobian
    return Step(
        x + change,
        jnp.broadcast_to(slopes[-1], (TSIT5_STAGES, len(x))),
        jnp.maximum(jnp.max(jnp.stack(errors), axis=0) - noise, 0),
        jnp.max(jnp.abs(square * square.T).sum(axis=1)) ** 0.25,
    )


def _extrapolation(counts: np.ndarray) -> np.ndarray:
    """The weights that take a polynomial in `1 / counts` to zero."""
    return np.array([np.prod(k / (k - counts[counts != k])) for k in counts])


def _jacobian(rate: Rate, t: Scalar, x: Vector, tolerance: Vector) -> Matrix:
    """In the state, as a constant. Entries that are not finite are left out."""
    closure = eqx.filter_closure_convert(lambda x: rate(t, x), x)
    arrays, rest = eqx.partition(closure, eqx.is_inexact_array)
    arrays, x, tolerance = lax.stop_gradient((arrays, x, tolerance))
    fn = eqx.combine(arrays, rest)
    if uses(_OPAQUE, fn, x):
        shifts = float(jnp.finfo(x.dtype).eps) ** 0.5 * jnp.abs(x) + tolerance
        jacobian = jax.vmap(lambda shift: (fn(x + shift) - fn(x)) / shift.sum())(jnp.diag(shifts)).T
    else:
        jacobian = jax.jacfwd(fn)(x)
    return jnp.where(jnp.isfinite(jacobian), jacobian, 0)


def _inverse(matrix: Matrix) -> Matrix:
    """By Gauss-Jordan elimination with partial pivoting: batched LAPACK calls can deadlock."""
    size = len(matrix)
    index = jnp.arange(size)

    def eliminate(rows: Array, k: Array) -> tuple[Array, None]:
        best = jnp.argmax(jnp.where(index >= k, jnp.abs(rows[:, k]), -1))
        is_best, is_current = (index == best)[:, None], (index == k)[:, None]
        pivot = jnp.sum(jnp.where(is_best, rows, 0), axis=0, keepdims=True)
        pivot /= pivot[0, k]
        rows = jnp.where(is_best, rows[k][None], rows)
        return jnp.where(is_current, pivot, rows - rows[:, k][:, None] * pivot), None

    rows = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.scan(eliminate, rows, index)[0][:, size:]
