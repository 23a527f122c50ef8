"""Filters and traces of a Gram matrix that is known only by its products."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._filters import AbstractFilter, NuMethod
from .._numerics.conjugate import Columns, Operator, converged_solve
from .._numerics.linalg import (
    PositiveDefinite,
    add_diagonal,
    inverse_cholesky,
    self_product,
)
from .spectral import Eigensystem, apply_filter, first_order_only, repeated_ridge

# In units of rounding in the matrix's trace. Below it, the preconditioner is no longer positive.
_LEAST_RIDGE = 16
# A smooth filter is a polynomial in the inverse of the matrix plus this many times its `lam`. For
# `GradientFlow`, each degree then gains a factor of 2.4.
_SHIFT, _DEGREE = 16, 26
_PROBES = 16
# The log determinant's quadrature is even in the logarithm of its argument, over this range.
_QUADRATURE_NODES, _QUADRATURE_RANGE = 10, 1000.0


class ImplicitGram(NamedTuple):
    """Attributes:
    times: The product with the matrix.
    root: `root @ root.T` is a Nyström approximation, which never exceeds the matrix.
    """

    times: Operator
    root: Float[Array, "groups size rank"]
    tolerance: float
    steps: int

    def ridge(self, lam: Array | float) -> Float[Array, ""]:
        trace = jnp.sum(lax.stop_gradient(self.root) ** 2, axis=(1, 2)).max()
        return jnp.maximum(lam, _LEAST_RIDGE * jnp.finfo(trace.dtype).eps * trace)

    def _approximate(self, columns: Columns) -> Columns:
        return self.root @ (self.root.mT @ columns)

    def _solver(self, times: Operator, ridge: Array) -> Operator:
        """For `times + ridge`, preconditioned by Woodbury's identity."""
        root, shift = lax.stop_gradient((self.root, ridge))
        span = root @ inverse_cholesky(add_diagonal(self_product(root), shift)).mT
        return lambda rhs: converged_solve(
            lambda v: times(v) + ridge * v,
            lambda v: (v - span @ (span.mT @ v)) / shift,
            rhs,
            self.tolerance,
            self.steps,
        )

    def inverse(self, lam: Array | float) -> Operator:
        return self._solver(self.times, self.ridge(lam))

    def filtered(self, filter: AbstractFilter, rhs: Columns) -> Columns:
        """`g(matrix) rhs`."""
        if filter.ridge_solves:
            lam = filter.strength()
            return repeated_ridge(self.inverse(lam), self.ridge(lam), rhs, filter.ridge_solves)
        if filter.lipschitz_exponent is None:
            raise ValueError(
                f"{type(filter).__name__} has a jump, so products alone cannot apply it. Use "
                "`GradientFlow` with `Iterative`, or this filter with `Exact` or `LowRank`."
            )
        bound = self.largest_eigenvalue()
        if isinstance(filter, NuMethod):
            return filter.iterate(lambda v: self.times(v) / bound, rhs) / bound
        return self._by_polynomial(filter, rhs, bound)

    def _by_polynomial(self, filter: AbstractFilter, rhs: Columns, bound: Array) -> Columns:
        """Chebyshev interpolation of `(s + shift) g(s)` in `shift / (s + shift)`."""
        shift = lax.stop_gradient(self.ridge(_SHIFT * filter.strength(bound)))
        # That variable runs from here to 1 as `s` falls from the bound to 0.
        least = shift / (lax.stop_gradient(bound) + shift)
        middle, radius = (1 + least) / 2, (1 - least) / 2
        angles = (np.pi * (np.arange(_DEGREE) + 0.5) / _DEGREE).astype(rhs.dtype)
        shifted = shift / (middle + radius * np.cos(angles))
        waves = np.cos(np.arange(_DEGREE, dtype=rhs.dtype)[:, None] * angles)
        series = jnp.matmul(waves, shifted * filter(shifted - shift, bound)) * (2 / _DEGREE)
        inverse = self.inverse(shift)

        def times(columns: Columns) -> Columns:
            return (shift * inverse(columns) - middle * columns) / radius

        def clenshaw(pair: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
            last, older = pair
            return (weight * rhs + 2 * times(last) - older, last), None

        (first, second), _ = lax.scan(clenshaw, (series[-1] * rhs, 0 * rhs), series[-2:0:-1])
        result = inverse(series[0] / 2 * rhs + times(first) - second)
        resolved = jnp.abs(series[-2:]).max() < 1e-4 * jnp.abs(series).max()
        return jnp.where(resolved, result, jnp.nan)

    def largest_eigenvalue(self) -> Float[Array, ""]:
        """By power iteration from the approximation's own leading vector."""
        root = lax.stop_gradient(self.root)

        def unit(vector: Array) -> Array:
            norm = jnp.linalg.norm(vector, axis=1, keepdims=True)
            return vector / jnp.where(norm > 0, norm, 1)

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            following = unit(lax.stop_gradient(self.times(state[0])))
            return following, jnp.linalg.norm(following - state[0], axis=1).max(), state[2] + 1

        start = unit(root @ Eigensystem.of(self_product(root)).vectors[..., -1:])
        vector, _, _ = lax.while_loop(
            lambda state: (state[1] > self.tolerance) & (state[2] < self.steps),
            advance,
            (start, jnp.ones((), root.dtype), jnp.zeros((), jnp.int32)),
        )
        return _stationary(jnp.sum(vector * self.times(vector), axis=1).max())

    def _probes(self, size: int, seed: int) -> Columns:
        shape = (len(self.root), size, _PROBES)
        return jax.random.rademacher(jax.random.key(seed), shape, jnp.int32).astype(self.root.dtype)

    def freedom(self, filter: AbstractFilter, rows: int) -> Float[Array, ""]:
        """The trace of `matrix g(matrix)` over its first rows.

        That of the approximation is exact. Fixed random probes estimate only the difference.
        """
        counted = (jnp.arange(self.root.shape[1]) < rows).astype(self.root.dtype)[None, :, None]
        probes = counted * self._probes(counted.shape[1], 0)
        small = self.root.mT @ probes
        rhs = jnp.concatenate([self_product(counted * self.root), small], axis=2)
        smoothed, _ = apply_filter(filter, self_product(self.root), rhs)
        difference = jnp.vdot(probes, self.times(self.filtered(filter, probes)))
        difference -= jnp.vdot(small, smoothed[..., -_PROBES:])
        return jnp.trace(smoothed, axis1=1, axis2=2).sum() + difference / _PROBES

    def log_determinant(self, lam: Array | float) -> Float[Array, ""]:
        """Of `I + matrix / lam`.

        That of the approximation `P` is exact. With `E` the rest of the matrix, fixed random
        probes estimate the difference, the integral of `trace(E (P + t E)⁻¹)` from 0 to 1.
        """
        root, ridge = self.root, self.ridge(lam)
        small = PositiveDefinite.factorise(add_diagonal(self_product(root) / ridge, ridge**0))
        probes = root @ self._probes(root.shape[2], 1)
        probes += jnp.sqrt(ridge) * self._probes(root.shape[1], 0)
        weighted = (probes - root @ small.solve(root.mT @ probes) / ridge) / ridge
        rest = self.times(weighted) - self._approximate(weighted)

        places, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
        grown = _QUADRATURE_RANGE ** ((places + 1) / 2) / (_QUADRATURE_RANGE - 1)
        shares, weights = (
            jnp.asarray(np.repeat(x, _PROBES), root.dtype)[None, None]
            for x in (grown - 1 / (_QUADRATURE_RANGE - 1), weights * grown)
        )
        blended = self._solver(
            lambda v: shares * self.times(v) + (1 - shares) * self._approximate(v), ridge
        )
        solved = blended(jnp.tile(probes, _QUADRATURE_NODES))
        difference = jnp.sum(weights * solved * jnp.tile(rest, _QUADRATURE_NODES)) / _PROBES
        return small.log_determinant() + difference * float(np.log(_QUADRATURE_RANGE)) / 2


@jax.custom_jvp
def _stationary(value: Array) -> Array:
    """A maximum, taken at a fixed argument: its first derivative is right, and its second not."""
    return value


@_stationary.defjvp
def _stationary_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return first_order_only(primals[0], primals[0]), tangents[0]
