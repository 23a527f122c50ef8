"""Fields that are linear in the gradients of scalar potentials."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.compiling import compiled
from .._numerics.trees import replace
from .arrays import Features, Points, Scales
from .base import AbstractKernel
from .constrained import AbstractConstrained, kernel_or_default
from .parts import walk, with_more_variance_in_parts
from .stationary import Matern

# Entry `[j, p, a, i]` is what the slope of potential `p` along `x_j` adds to `F_i` at point `a`.
Coupling = Float[Array, "n potentials #points n"]


def _slopes(fn: Callable[[Points], Array], points: Points) -> Float[Array, "n ..."]:
    """Along each state, of values that each depend on one point only."""

    def along(direction: Array) -> Array:
        shift = jnp.broadcast_to(direction, points.x.shape)
        return jax.jvp(lambda x: fn(Points(x, points.u)), (points.x,), (shift,))[1]

    return jax.vmap(along)(jnp.eye(points.x.shape[1], dtype=points.x.dtype))


class Gradients(AbstractKernel):
    """`F = Σ coupling · ∇potential`, for independent potentials with `kernel` as their prior."""

    kernel: AbstractKernel
    coupling: Callable[[Points], Coupling]

    def __check_init__(self):
        if any(isinstance(part, Matern) and part.nu < 1 for part in walk(self.kernel)):
            raise ValueError(
                "`kernel` is the prior of a potential, which must have a gradient. Use a "
                "`Matern` with `nu` of at least 1.5."
            )

    def _potentials(self, points: Points) -> int:
        potentials = jax.eval_shape(lambda: self.coupling(points[:1])).shape[1]
        shape = jax.eval_shape(lambda: self.kernel.gram(points[:1], points[:1])).shape
        if shape[:-2] not in ((), (1,), (potentials,)):
            raise ValueError(
                f"`kernel` is the prior of {potentials} scalar potential(s), not of the field. "
                "Give it a single `variance`, and at most one `lengthscale` per state."
            )
        return potentials

    def potential_gram(self, a: Points, b: Points) -> Float[Array, "potentials a b n"]:
        """The covariance of the potentials at `a` with the field at `b`."""
        self._potentials(a)
        slopes = _slopes(lambda b: self.kernel.gram(a, b).reshape(-1, len(a), len(b)), b)
        return jnp.sum(slopes[..., None] * self.coupling(b)[:, :, None], axis=0)

    def potential_features(self, points: Points, centres: Points) -> Features:
        return self.kernel.features(points, centres)

    def applied(self, fn: Callable[[Points], Array], points: Points) -> Float[Array, "points n _"]:
        """The fields of potentials that `fn` lays out as `(points, potentials, fields)`."""
        coupling = self.coupling(points).swapaxes(1, 2)
        return jnp.sum(coupling[..., None] * _slopes(fn, points)[:, :, :, None], axis=(0, 2))

    _with_more_variance = with_more_variance_in_parts

    def gram(self, a: Points, b: Points) -> Array:
        slopes = _slopes(lambda a: self.potential_gram(a, b), a)
        return jnp.sum(self.coupling(a)[..., None, None] * slopes[:, :, :, None], axis=(0, 1))

    def features(self, points: Points, centres: Points) -> Features:
        """The gradients of a scalar basis: one function per centre, not one per output too."""
        inner = self.kernel.features(points[:1], centres).coupled(self._potentials(points)).inner
        slopes = _slopes(lambda points: self.kernel.features(points, centres).values, points)
        values = jnp.moveaxis(jnp.sum(self.coupling(points)[..., None] * slopes, axis=0), 0, 2)
        return Features(values.reshape(1, *points.x.shape, -1), inner)

    def is_finite(self, states: int, inputs: int) -> bool:
        return self.kernel.is_finite(states, inputs)

    def input_degree(self, states: int, inputs: int) -> float:
        return 0

    def scaled_to(self, scales: Scales) -> Self:
        heights = potential_heights(self.coupling, scales.sample, scales.spread, scales.amplitude)
        return replace(self, kernel=self.kernel.scaled_to(scales._replace(amplitude=heights)))


@compiled
def potential_heights(
    coupling: Callable[[Points], Coupling], sample: Points, spread: Any, amplitude: Any
) -> Float[Array, "*potentials"]:
    """How much each potential must vary to give the rows that it feeds this amplitude."""
    # A potential changes by its height over about two spreads.
    squares = jnp.mean(coupling(sample) ** 2, axis=2) / (2 * spread[:, None, None]) ** 2
    reach = jnp.sqrt(squares.sum(axis=0))
    fed = reach > 0
    logs = jnp.where(fed, jnp.log(jnp.reshape(amplitude, (1, -1)) / jnp.where(fed, reach, 1)), 0)
    return jnp.exp(logs.sum(axis=1) / jnp.maximum(fed.sum(axis=1, dtype=logs.dtype), 1)).squeeze()


class _Identity(eqx.Module):
    def __call__(self, points: Points) -> Coupling:
        return jnp.eye(points.x.shape[1], dtype=points.x.dtype)[:, None, None]


class _PlaneRotations(eqx.Module):
    """A stream function for each pair of states."""

    def __call__(self, points: Points) -> Coupling:
        states = points.x.shape[1]
        if states < 2:
            raise ValueError(
                "`DivergenceFree` needs at least two states: with one, it only holds constants. "
                "Use `sfl.Polynomial(0)` for those."
            )
        pairs = list(itertools.combinations(range(states), 2))
        coupling = np.zeros((states, len(pairs), 1, states))
        for potential, (i, j) in enumerate(pairs):
            coupling[j, potential, 0, i], coupling[i, potential, 0, j] = 1, -1
        return jnp.asarray(coupling, points.x.dtype)


class CurlFree(AbstractConstrained):
    """Gradient fields, `F = ∇φ`.

    Args:
        kernel: The prior of `φ`; `RBF()` by default.
        gain: With inputs, the kernel of each column of `g`. By default they are gradients too.
    """

    def __init__(self, kernel: AbstractKernel | None = None, *, gain: AbstractKernel | None = None):
        drift = Gradients(kernel_or_default(kernel, "kernel"), _Identity())
        super().__init__(drift, kernel_or_default(gain or drift, "gain"), kernel is not None)


class DivergenceFree(AbstractConstrained):
    """Fields that preserve volume, `∇ · F = 0`.

    Args:
        kernel: The prior of the stream functions, one per pair of states; `RBF()` by default.
        gain: With inputs, the kernel of each column of `g`. By default they preserve volume too.
    """

    def __init__(self, kernel: AbstractKernel | None = None, *, gain: AbstractKernel | None = None):
        drift = Gradients(kernel_or_default(kernel, "kernel"), _PlaneRotations())
        super().__init__(drift, kernel_or_default(gain or drift, "gain"), kernel is not None)
