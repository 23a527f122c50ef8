"""The field inside the objective: a given part, plus a basis with standard normal weights."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import AbstractKernel, Points, Weights
from .._models import Baseline, Field
from .._numerics.linalg import diagonal
from .._numerics.trees import replace
from .._solvers import Expansion
from .._solvers.basis import Basis
from .._solvers.spectral import ridged

Rates = Callable[[Points], Float[Array, "points n"]]
Jacobians = Float[Array, "points n n"]


class Given(eqx.Module):
    """The part of a field that has no weights to estimate. Each summand is optional.

    Attributes:
        known: A user's `f(x)` or `f(x, u)`.
        expansion: A learned field that is held as it is.
    """

    known: Callable[..., Any] | None = None
    baseline: Baseline | None = None
    expansion: Expansion | None = None

    @classmethod
    def of(cls, field: Field) -> "Given":
        """Without the limit that keeps states positive, which acts only away from the data."""
        return cls(field.known, field.baseline, field.expansion)

    def __call__(self, points: Points) -> Float[Array, "points n"]:
        rates = jnp.zeros_like(points.x) if self.baseline is None else self.baseline(points.x)
        rates = rates if self.known is None else rates + points.evaluate(self.known)
        return rates if self.expansion is None else rates + self.expansion(points)


class Dynamics(eqx.Module):
    """Without a kernel, the field is `given` alone and only the states are estimated.

    Attributes:
        ridge: What the kernel is divided by.
    """

    given: Given
    kernel: AbstractKernel | None = None
    centres: Points | None = None
    ridge: Float[Array, ""] | None = None

    @property
    def learned(self) -> tuple[AbstractKernel, Points]:
        assert self.kernel is not None and self.centres is not None
        return self.kernel, self.centres

    def basis(self, coupled: bool) -> Basis | None:
        if self.kernel is None or self.centres is None:
            return None
        basis = Basis.of(self.kernel, self.centres, coupled)
        if self.ridge is None:
            return basis
        return replace(basis, transform=basis.transform / jnp.sqrt(self.ridge))

    def field(self, basis: Basis | None, weights: Weights | None) -> Given:
        if basis is None or weights is None:
            return self.given
        return Given(self.given.known, self.given.baseline, basis.expansion(weights))


def jacobians(rates: Rates, points: Points) -> Jacobians:
    """`∂F/∂x` at each point."""
    return jax.jacfwd(lambda shift: rates(Points(points.x + shift, points.u)))(
        jnp.zeros_like(points.x[:1])
    )[:, :, 0]


def nearest_weights(basis: Basis, field: Expansion, points: Points) -> Weights:
    """The weights of a coupled basis that best repeat a field from another basis at `points`."""
    design = basis.design(points)
    # Each output counts relative to its own size, whatever its units.
    sizes = jnp.sqrt(jnp.mean(design.reshape(*points.x.shape, -1) ** 2, axis=(0, 2)))
    sizes = jnp.tile(jnp.where(sizes > 0, sizes, 1), len(points))[None, :, None]
    design, labels = design / sizes, field(points).reshape(1, -1, 1) / sizes
    normal = design.mT @ design
    ridge = float(jnp.finfo(normal.dtype).eps) ** 0.75 * diagonal(normal).max()
    return ridged(normal, ridge)[0].solve(design.mT @ labels)
