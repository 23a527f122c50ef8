"""Lemma 2: what a stencil leaves over on a true field."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._kernels import Points
from .._numerics.compiling import compiled
from .._numerics.status import raise_on_failure
from .._numerics.trees import as_module
from .._regression.linear import expect
from .._stencils import BDF, AdamsBashforth, AdamsMoulton, CentredAdams
from .._windows import Windows, residual
from .._windows.operators import node_lags

Derivative = float | Mapping[int, float] | None

# Their Peano kernels keep one sign, so the leading error constant is a bound, on any grid.
_SHARP = AdamsBashforth | AdamsMoulton | BDF | CentredAdams
_TRAPEZOID_ORDER = 2


class Truncation(NamedTuple):
    """One entry per valid window, in rate form.

    Attributes:
        residual: The measured `|labels - B field|`. On noisy data it includes the noise.
        bound: `K h^p max|x^(p+1)|`, with the maximum over the window.
        estimated: Whether that maximum came from the field, and not from the caller.
    """

    residual: Float[np.ndarray, " windows"]
    bound: Float[np.ndarray, " windows"]
    estimated: bool

    @property
    def residual_rms(self) -> float:
        return root_mean_square(self.residual)

    @property
    def bound_rms(self) -> float:
        return root_mean_square(self.bound)


def root_mean_square(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def truncation(
    windows: Windows, field: Callable[..., Any], derivative: Derivative = None
) -> Truncation:
    """The residual of a field on each window, beside the bound of Lemma 2.

    Args:
        windows: From `make_windows`, on samples of the field's own trajectories.
        field: `field(x)`, or `field(x, u)`.
        derivative: A bound on `|x^(p+1)|`, where `p` is the stencil's order. If some windows fell
            back to the trapezoid, a mapping such as `{5: ..., 3: ...}`. By default it is
            estimated, by differentiating `field` along itself at the nodes and between them.
    """
    bound = defect_bounds(windows, derivative, field)
    measured = np.linalg.norm(residual(windows, field), axis=1)[np.asarray(windows.valid)]
    if not np.isfinite(measured).all():
        raise ValueError("`field` is not finite at every sample. Check its domain and its units.")
    return Truncation(measured, bound, derivative is None)


def defect_bounds(
    windows: Windows, derivative: Derivative, field: Callable[..., Any] | None
) -> Float[np.ndarray, " windows"]:
    """Lemma 2 on each valid window. `field` is needed only without `derivative`."""
    expect(windows, Windows, "windows", "`sfl.make_windows(data)`")
    raise_on_failure(windows.status)
    valid, order = np.asarray(windows.valid), windows.stencil.order
    if derivative is None and windows.input_mode == "smooth":
        raise ValueError(
            "With smooth inputs, the derivatives of the state depend on those of the input, which "
            f"the samples do not give. Pass `derivative=`, a bound on `|x^({order + 1})|`."
        )
    lags, a, b = (np.asarray(z, float) for z in (_node_lags(windows), windows.a, windows.b))
    lowered, bounds = np.asarray(windows.lowered), np.zeros(len(valid))
    kinds = (valid & ~lowered, order, isinstance(windows.stencil, _SHARP))
    for rows, p, sharp in (kinds, (lowered, _TRAPEZOID_ORDER, True)):
        if not rows.any():
            continue
        terms = np.hstack([a * lags ** (p + 1) / (p + 1), -b * lags**p]) / math.factorial(p)
        constant = np.abs(terms.sum(axis=1)) if sharp else np.abs(terms).sum(axis=1)
        if derivative is None:
            largest = np.asarray(_largest_derivative(windows, as_module(field), p))
        else:
            largest = _given(derivative, order + 1, p + 1)
        bounds[rows] = (constant * largest)[rows]
    if not np.isfinite(bounds).all():
        raise ValueError("The field's derivatives are not finite on the data. Pass `derivative=`.")
    return bounds[valid]


_node_lags = compiled(node_lags)


def _given(derivative: float | Mapping[int, float], main: int, wanted: int) -> float:
    table = derivative if isinstance(derivative, Mapping) else {main: derivative}
    if wanted not in table:
        raise ValueError(
            f"Some windows need a bound on `|x^({wanted})|`. Pass `derivative={{{main}: ..., "
            f"{_TRAPEZOID_ORDER + 1}: ...}}`, or make the windows with `fallback=False`."
        )
    if not 0 <= table[wanted] < math.inf:
        raise ValueError(f"`derivative` must be finite and at least 0, got {table[wanted]}.")
    return table[wanted]


@compiled
def _largest_derivative(windows: Windows, field: Any, order: int) -> Float[Array, " rows"]:
    """The largest `|x^(order + 1)|` at each row's nodes and at the midpoints between them."""
    nodes, index = windows.nodes, windows.index
    xs, us, rates = nodes.x[index], nodes.u[index], nodes.evaluate(field)[index]
    gaps = jnp.diff(node_lags(windows), axis=1)[..., None]
    middles = (xs[:, 1:] + xs[:, :-1]) / 2 - gaps * jnp.diff(rates, axis=1) / 8  # Cubic Hermite.
    xs, us = jnp.hstack([xs, middles]), jnp.hstack([us, us[:, 1:]])
    states, inputs = (z.reshape(xs.shape[0] * xs.shape[1], z.shape[2]) for z in (xs, us))

    def rate(x: Array) -> Array:
        return Points(x, inputs).evaluate(field)

    def along_flow(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda x: jax.jvp(fn, (x,), (rate(x),))[1]

    derivative = rate
    for _ in range(order):
        derivative = along_flow(derivative)
    return jnp.linalg.norm(derivative(states).reshape(xs.shape), axis=2).max(axis=1)
