"""Soft constraints, as extra rows of the linear problem."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._kernels import AbstractKernel, Points, as_matrix
from .._numerics.compiling import compiled
from .._numerics.trees import (
    ArrayLike,
    Function,
    Stored,
    as_dtype,
    as_module,
    fixed,
    floating,
    is_traced,
    log_positive,
    replace,
    require_count,
)
from .centres import farthest_points

Rates = Callable[[Points], Float[Array, "points n"]]


def given_points(points: ArrayLike, inputs: ArrayLike | None) -> Points:
    """A user's `points=` and `inputs=`. A single channel may come without its axis."""
    x = floating(points)
    u = floating(np.zeros((*x.shape[:1], 0)) if inputs is None else inputs)
    x, u = (z[:, None] if z.ndim == 1 else z for z in (x, u))
    if x.ndim != 2 or u.ndim != 2 or len(x) != len(u) or not len(x):
        raise ValueError(
            "`points` must have one row of states for each point, and `inputs` one row of inputs; "
            f"got shapes {x.shape} and {u.shape}."
        )
    if not is_traced((x, u)) and not (np.isfinite(x).all() and np.isfinite(u).all()):
        raise ValueError("`points` and `inputs` must be finite. Drop the rows that are not.")
    return Points(x, u)


def check_channels(points: Points, states: int, inputs: int) -> None:
    if (points.x.shape[1], points.u.shape[1]) != (states, inputs):
        raise ValueError(
            f"`points` and `inputs` have {points.x.shape[1]} and {points.u.shape[1]} columns, but "
            f"the field has {states} states and {inputs} inputs."
        )


class Penalty(eqx.Module):
    """Adds `weight * mean |operator(f, x)|²` over some points to the mean squared residual.

    Like a kernel, it constrains the learned part of the field and not `known`. The constraint
    is approximate: measure it at fresh points.

    Args:
        operator: `operator(f, x)` gives a number or an array, linear in the function `f` apart
            from a constant: `lambda f, x: jnp.trace(jax.jacfwd(f)(x))` is the divergence. Any
            input is held at the point's own; `operator(f, x, u)` gets `f(x, u)` instead.
        weight: Relative to the residuals, after any whitening by `noise`.
        points: The states at which it applies, or how many to pick from the data.
        inputs: The inputs at those states.
    """

    operator: Callable[..., Any]
    log_weight: Float[Array, ""]
    count: int = eqx.field(static=True)
    points: Points | None = fixed()

    def __init__(
        self,
        operator: Callable[..., Any],
        weight: ArrayLike = 1.0,
        points: ArrayLike = 128,
        inputs: ArrayLike | None = None,
    ):
        if not callable(operator):
            raise TypeError(
                "`operator` must be a function such as `lambda f, x: jnp.trace(jax.jacfwd(f)(x))`."
            )
        self.operator = as_module(operator)
        self.log_weight = log_positive(weight, "weight")
        if self.log_weight.ndim:
            raise ValueError("`weight` must be one number. Weight its entries inside `operator`.")
        if isinstance(points, int | np.integer) and inputs is None:
            require_count(points, "points")
            self.points, self.count = None, int(points)
        else:
            self.points = given_points(points, inputs)
            self.count = len(self.points)

    @property
    def weight(self) -> Float[Array, ""]:
        return jnp.exp(self.log_weight)

    def placed(self, nodes: Points, used: Bool[Stored, " nodes"]) -> "Penalty":
        """With points, and in the dtype of the nodes."""
        points = farthest_points(nodes, used, self.count) if self.points is None else self.points
        check_channels(points, nodes.x.shape[1], nodes.u.shape[1])
        return as_dtype(replace(self, points=points), nodes.x.dtype)

    def summed_over(self, rows: Array) -> "Penalty":
        """Weighted against the sum over this many rows, rather than their mean."""
        return replace(self, log_weight=self.log_weight + jnp.log(rows))

    def check_linear(self, nodes: Points) -> None:
        """Only the operator's slope at zero is used, so a nonlinear one would pass unnoticed."""
        bend = _bend(self, nodes[:: len(nodes) // 4096 + 1])
        if not is_traced(bend) and not bend < 1e-3:
            raise ValueError(
                "The penalty's `operator` must be finite, and linear in `f` apart from a constant. "
                "Return the quantity that should vanish, without squaring it or taking its size."
            )

    def _at_point(self, rates: Rates, x: Array, u: Array) -> Float[Array, " entries"]:
        def field(x: Array, u: Array = u) -> Array:
            return rates(Points(jnp.asarray(x)[None], jnp.asarray(u)[None]))[0]

        arguments = (x, u) if _takes_inputs(self.operator) else (x,)
        return jnp.asarray(self.operator(field, *arguments), x.dtype).ravel()

    def _rows(self, at_point: Callable[[Array, Array], Array]) -> Array:
        assert self.points is not None
        rows = jax.vmap(at_point)(self.points.x, self.points.u)
        return jnp.sqrt(self.weight / len(rows)) * rows.reshape(-1, *rows.shape[2:])

    def residuals(self, rates: Rates) -> Float[Array, " rows"]:
        """Their squares sum to the penalty of this field."""
        return self._rows(lambda x, u: self._at_point(rates, x, u))

    def labels(self) -> Float[Array, " rows"]:
        return -self.residuals(lambda points: jnp.zeros_like(points.x))

    def design(self, field: Callable[[Array], Rates], *shape: int) -> Float[Array, "rows *shape"]:
        """The slope of `residuals`, for a field that is linear in weights of this shape."""

        def at_point(x: Array, u: Array) -> Array:
            return jax.jacrev(lambda w: self._at_point(field(w), x, u))(jnp.zeros(shape, x.dtype))

        return self._rows(at_point)

    def sections(self, kernel: AbstractKernel, points: Points) -> Float[Array, "rows points n"]:
        """The covariance of each row with the field at `points`."""

        def field(weights: Array) -> Rates:
            states = points.x.shape[1]
            return lambda at: jnp.tensordot(weights, as_matrix(kernel.gram(points, at), states))

        return self.design(field, *points.x.shape)


class PenaltyExpansion(eqx.Module):
    """A weighted sum of a penalty's `sections`."""

    kernel: AbstractKernel
    coefficients: Float[Array, " rows"]
    penalty: Penalty = fixed()

    def __call__(self, points: Points) -> Float[Array, "points n"]:
        return jnp.tensordot(self.coefficients, self.penalty.sections(self.kernel, points), 1)

    def map_kernels(self, fn: Callable[[AbstractKernel], AbstractKernel]) -> "PenaltyExpansion":
        return replace(self, kernel=fn(self.kernel))


def _takes_inputs(operator: Callable[..., Any]) -> bool:
    try:
        inspect.signature(operator.fn if isinstance(operator, Function) else operator).bind(0, 0)
    except TypeError:
        return True
    return False


@compiled
def _bend(penalty: Penalty, nodes: Points) -> Float[Array, ""]:
    """How far the operator's slope varies along a line of test fields, relative to its size."""
    z = nodes.joined
    centre, spread = z.mean(axis=0), jnp.where(z.std(axis=0) > 0, z.std(axis=0), 1)
    waves = np.random.default_rng(0).normal(size=(z.shape[1], nodes.x.shape[1]))
    penalty = replace(penalty, count=4).placed(nodes, jnp.ones(len(nodes), bool))

    def residuals(size: Array) -> Array:
        return penalty.residuals(
            lambda at: (
                size
                * jnp.sin((at.joined - centre[None]) / spread[None] @ waves.astype(z.dtype) + 1)
            )
        )

    slopes = jax.vmap(jax.jacfwd(residuals))(jnp.array([1, 0, -2], z.dtype))
    return jnp.abs(slopes - slopes[:1]).max() / (jnp.abs(slopes).max() + jnp.finfo(z.dtype).tiny)
