"""Spectral filters: regularised stand-ins for 1/s on the spectrum of `Gram / windows`."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ._numerics.hyperparameters import AbstractTunable
from ._numerics.trees import ArrayLike, floating, is_traced, log_positive, require_count

Spectrum = Float[Array, "*shape"]


class AbstractFilter(AbstractTunable):
    """A function `g(s)` of the spectrum. A new one needs `on_spectrum`, `strength` and
    `qualification`.

    Attributes:
        qualification: The largest source exponent `r` from which the filter still gains.
        lipschitz_exponent: `mu` such that the slope of `s g(s)` is of order `lam^-mu`; `None`
            if it has a jump.
    """

    @property
    @abc.abstractmethod
    def qualification(self) -> float: ...

    @property
    def lipschitz_exponent(self) -> float | None:
        return 1.0

    @property
    def ridge_solves(self) -> int:
        """How many ridge solves make up the filter; 0 if it is not a rational one."""
        return 0

    @abc.abstractmethod
    def strength(self, bound: Array | float = 1.0) -> Float[Array, ""]:
        """The filter's `lam`: the eigenvalue below which it stops inverting."""

    @abc.abstractmethod
    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        """`g` at each eigenvalue. It and its slope must be finite from 0 to `bound`."""

    def __call__(self, spectrum: ArrayLike, bound: Array | float = 1.0) -> Spectrum:
        """`g(spectrum)`. `bound` is the largest eigenvalue; it sets an iterative filter's step."""
        return self.on_spectrum(floating(spectrum), bound)


class _AbstractThreshold(AbstractFilter):
    log_lam: Float[Array, ""]

    @property
    def lam(self) -> Float[Array, ""]:
        return jnp.exp(self.log_lam)

    def strength(self, bound: Array | float = 1.0) -> Float[Array, ""]:
        return self.lam


class Tikhonov(_AbstractThreshold):
    """Ridge regression, `1 / (s + lam)`: the only filter with a Gaussian posterior."""

    def __init__(self, lam: ArrayLike):
        self.log_lam = log_positive(lam, "lam")

    @property
    def qualification(self) -> float:
        return 1.0

    @property
    def ridge_solves(self) -> int:
        return 1

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        return 1 / (spectrum + self.lam)


class IteratedTikhonov(_AbstractThreshold):
    """Ridge regression repeated on its own residual. `iterations` has no gradient."""

    iterations: int = eqx.field(static=True)

    def __init__(self, lam: ArrayLike, iterations: int):
        require_count(iterations, "iterations")
        self.log_lam = log_positive(lam, "lam")
        self.iterations = iterations

    @property
    def qualification(self) -> float:
        return float(self.iterations)

    @property
    def ridge_solves(self) -> int:
        return self.iterations

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        scaled = spectrum / self.lam
        return _one_minus_power(-scaled / (1 + scaled), self.iterations) / (spectrum + self.lam)


class GradientFlow(_AbstractThreshold):
    """Gradient descent in continuous time, stopped at `1 / lam`."""

    def __init__(self, lam: ArrayLike):
        self.log_lam = log_positive(lam, "lam")

    @property
    def qualification(self) -> float:
        return math.inf

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        return _expm1_ratio(-spectrum / self.lam) / self.lam


class SpectralCutoff(_AbstractThreshold):
    """Invert the eigenvalues from `lam` up and drop the rest.

    Args:
        lam: Where the edge is.
        softness: The width of the edge in `log s`, up to 0.5: an eigenvalue is kept by the share
            `sigmoid(log(s / lam) / softness)`. A hard edge has a gradient of zero in `lam`; 0.25
            is a good value for tuning it.
    """

    softness: float = eqx.field(static=True)

    def __init__(self, lam: ArrayLike, softness: float = 0.0):
        if not 0 <= softness <= 0.5:
            raise ValueError(f"`softness` must lie between 0 and 0.5, got {softness}.")
        self.log_lam = log_positive(lam, "lam")
        self.softness = float(softness)

    @property
    def qualification(self) -> float:
        return 1 / self.softness if self.softness else math.inf

    @property
    def lipschitz_exponent(self) -> float | None:
        return 1.0 if self.softness else None

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        kept = spectrum >= self.lam
        above = jnp.where(kept, spectrum, self.lam)
        if not self.softness:
            return jnp.where(kept, 1 / above, 0)
        # Each side raises a ratio below one to the power, so that neither overflows.
        power, below = 1 / self.softness, jnp.where(kept, 1, spectrum / self.lam)
        falling = 1 / above / (1 + (self.lam / above) ** power)
        return jnp.where(kept, falling, below ** (power - 1) / (1 + below**power) / self.lam)


class Landweber(AbstractFilter):
    """Gradient descent with step `1 / bound`: `(1 - (1 - s / bound)^iterations) / s`.

    `iterations` is any real number from 1 up, and has a gradient.
    """

    log_iterations: Float[Array, "*filters"]

    def __init__(self, iterations: ArrayLike):
        self.log_iterations = self._logarithm(iterations, "iterations")

    def _logarithm(self, value: Any, name: str) -> Array:
        if not is_traced(value) and not np.all(np.asarray(value) >= 1):
            raise ValueError(f"`iterations` must be at least 1, got {value}.")
        return log_positive(value, name)

    @property
    def iterations(self) -> Float[Array, "*filters"]:
        return jnp.exp(self.log_iterations)

    @property
    def qualification(self) -> float:
        return math.inf

    def strength(self, bound: Array | float = 1.0) -> Float[Array, "*filters"]:
        return bound / self.iterations

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        return _one_minus_power(-spectrum / bound, self.iterations) / bound


class NuMethod(AbstractFilter):
    """Accelerated descent: `t` steps do the work of `t²` of Landweber's.

    `nu` is the qualification, and has a gradient. `iterations` has none.
    """

    iterations: int = eqx.field(static=True)
    log_nu: Float[Array, ""]

    def __init__(self, iterations: int, nu: ArrayLike = 1.0):
        require_count(iterations, "iterations")
        self.iterations = iterations
        self.log_nu = log_positive(nu, "nu")

    @property
    def nu(self) -> Float[Array, ""]:
        return jnp.exp(self.log_nu)

    @property
    def qualification(self) -> float:
        return float(f"{float(self.nu):.6g}")  # Undo the rounding of the stored logarithm.

    def strength(self, bound: Array | float = 1.0) -> Float[Array, ""]:
        return floating(bound) / self.iterations**2

    def on_spectrum(self, spectrum: Spectrum, bound: Array | float) -> Spectrum:
        return self.iterate(lambda g: spectrum / bound * g, jnp.ones_like(spectrum)) / bound

    def iterate(self, times: Callable[[Array], Array], rhs: Array) -> Array:
        """The filter applied to `rhs`, for an operator `times` with its spectrum in [0, 1]."""
        nu = self.nu.astype(rhs.dtype)

        def advance(pair: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
            older, last = pair
            shared = (2 * i + 2 * nu - 1) / ((i + 2 * nu - 1) * (2 * i + 4 * nu - 1))
            momentum = shared * (i - 1) * (2 * i - 3) / (2 * i + 2 * nu - 3)
            step = shared * 4 * (i + nu - 1)
            return (last, last + momentum * (last - older) + step * (rhs - times(last))), None

        start = (jnp.zeros_like(rhs), rhs * (4 * nu + 2) / (4 * nu + 1))
        return lax.scan(advance, start, jnp.arange(2, self.iterations + 1, dtype=rhs.dtype))[0][1]


def _near_zero(x: Array) -> Array:
    """Where four terms of a series beat a ratio whose derivative cancels."""
    return jnp.abs(x) < jnp.finfo(x.dtype).eps ** 0.25


def _expm1_ratio(x: Array) -> Array:
    """`expm1(x) / x`, smooth through zero."""
    small = _near_zero(x)
    tiny, rest = jnp.where(small, x, 0), jnp.where(small, 1, x)
    return jnp.where(small, 1 + tiny * (1 / 2 + tiny * (1 / 6 + tiny / 24)), jnp.expm1(rest) / rest)


def _one_minus_power(x: Array, count: int | Array) -> Array:
    """`((1 + x)^count - 1) / x` on [-1, 0], smooth through both ends."""
    small, far = _near_zero(x), x < -0.5
    inner = jnp.where(small | far, -0.5, x)
    log_ratio = jnp.where(small, 1 - x * (1 / 2 - x * (1 / 3 - x / 4)), jnp.log1p(inner) / inner)
    near = count * log_ratio * _expm1_ratio(count * log_ratio * x)
    outer = jnp.where(far, x, -1)
    # A real power has no slope at zero, so the base stays a rounding error above it.
    base = 1 + outer + lax.stop_gradient(jnp.maximum(jnp.finfo(x.dtype).eps / 2 - (1 + outer), 0))
    return jnp.where(far, (base**count - 1) / outer, near)
