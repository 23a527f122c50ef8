"""A field and an observation that are Python code."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._kernels import Points
from .._numerics.trees import accepts, fixed
from .._shooting.law import AbstractLaw, Scalar, Vector
from .network import Network


class Coded(AbstractLaw):
    """The sum of whichever parts are given.

    Attributes:
        held: Learned parts of a finished model, which take `Points` and are not estimated again.
        limit: Keeps states positive.
        measured: How many outputs there are. Without `observe`, they are the leading states.
    """

    known: Callable[..., Any] | None
    observe: Callable[..., Any] | None
    measured: int = eqx.field(static=True)
    correction: Network | None = None
    held: tuple[Any, ...] = fixed(default=())
    limit: Any = fixed(default=None)

    def rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        point = Points(x[None], u[None])
        rates = jnp.zeros_like(point.x) if self.known is None else point.evaluate(self.known)
        rates = sum((part(point) for part in self.held), rates)
        rates = rates if self.correction is None else rates + self.correction.rates(t, x, u)[None]
        return (rates if self.limit is None else self.limit(point.x, rates))[0]

    def outputs(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        if self.observe is None:
            return x[: self.measured]
        u = u if accepts(self.observe, 2) else u[:0]
        return Points(x[None], u[None]).evaluate(self.observe, self.measured)[0]

    @property
    def measured_states(self) -> tuple[int, ...]:
        return tuple(range(self.measured)) if self.observe is None else (-1,) * self.measured
