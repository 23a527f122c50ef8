"""Random functions with a kernel's covariance, for the part of a prior that centres cannot hold.

Sections at centres fade away from the data, so samples made of them alone would all agree there.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, PRNGKeyArray

from .._numerics.trees import aligned, fixed, times
from .arrays import Features, Points, as_matrix
from .base import AbstractKernel, Product, Sum, add_grams, multiply_grams, per_output
from .constrained import AbstractConstrained
from .parts import Silent, map_parts, parts_of
from .stationary import RBF, Matern, Periodic
from .structure import ControlAffine
from .symmetry import Symmetrised

Normals = Callable[..., Array]


def normals_from(key: PRNGKeyArray, dtype: DTypeLike) -> Normals:
    """A source of independent `normals(*shape)`, the same in either precision."""
    calls = itertools.count()

    def normals(*shape: int) -> Array:
        fresh = jax.random.fold_in(key, next(calls))
        return jax.random.normal(fresh, shape, jnp.float32).astype(dtype)

    return normals


class _RandomFunctions(AbstractKernel):
    """Not a covariance: `gram(a, centres)` is one random function per centre, evaluated at `a`.

    Each has mean zero and the covariance of `kernel`. They take the place of its sections, so the
    `inner` of their features holds their inner products with those sections.
    """

    kernel: AbstractKernel
    frequencies: Float[Array, "centres d"] = fixed()
    phases: Float[Array, " centres"] = fixed()

    def features(self, points: Points, centres: Points) -> Features:
        """Scaled so that standard normal weights give a draw from the prior."""
        values, inner, _ = super().features(points, centres)
        return Features(values / math.sqrt(len(centres)), inner / math.sqrt(len(centres)))

    def gram(self, a: Points, b: Points) -> Array:
        kernel, states = self.kernel, a.x.shape[1]
        frequencies, phases = self.frequencies[: len(b)], self.phases[: len(b)]
        if isinstance(kernel, RBF | Matern | Periodic):
            z = kernel.embed(kernel.select(a) - kernel.select(b[:1]))
            waves = jnp.cos(jnp.add(*aligned(z @ frequencies[:, : z.shape[-1]].T, phases)))
            return times(per_output(jnp.sqrt(2 * kernel.variance)), waves)
        if isinstance(kernel, Sum | Product):
            return kernel.gram(a, b)
        if isinstance(kernel, Symmetrised):
            return kernel.applied(lambda a: as_matrix(kernel.kernel.gram(a, b), states), a)
        if isinstance(kernel, ControlAffine):
            drift, gain = (
                part.gram(a.without_inputs(), b.without_inputs())
                for part in (kernel.drift, kernel.gain)
            )
            inputs = kernel.standard_inputs(a)
            return add_grams([drift, multiply_grams(gain, _mixed(inputs, phases))])
        zeros = jnp.zeros_like(kernel.gram(a, b))
        if zeros.ndim == 4 or not kernel.is_finite(states, a.u.shape[1]):
            return zeros  # Its spectrum is unknown.
        return _mixed(kernel.features(a, b).values, phases).reshape(zeros.shape)


def _mixed(values: Float[Array, "*batch size"], phases: Array) -> Float[Array, "*batch centres"]:
    """Combinations with uncorrelated weights of unit variance: the harmonics of each phase."""
    harmonics = jnp.arange(1, values.shape[-1] + 1, dtype=phases.dtype)[:, None]
    return math.sqrt(2) * values @ jnp.cos(harmonics * phases[None])


def _random_functions(kernel: AbstractKernel, centres: Points, normals: Normals) -> AbstractKernel:
    if isinstance(kernel, Sum | Product | Symmetrised | ControlAffine):
        kernel = map_parts(lambda part: _random_functions(part, centres, normals), kernel)
    width = 2 * centres.joined.shape[1]  # A periodic coordinate takes two.
    freedom = round(2 * kernel.nu) if isinstance(kernel, Matern) else 0
    frequencies, pair, rest = jnp.split(
        normals(len(centres), width + 2 + freedom), [width, width + 2], axis=1
    )
    if freedom:  # The Matérn spectrum is a Student t.
        frequencies = frequencies / jnp.sqrt(jnp.mean(rest**2, axis=1, keepdims=True))
    return _RandomFunctions(kernel, frequencies, jnp.arctan2(*pair.T))


def _has_sections_as_features(kernel: AbstractKernel, centres: Points) -> bool:
    if isinstance(kernel, Symmetrised):
        return not kernel.is_finite(centres.x.shape[1], kernel.on_inputs.shape[1])
    return type(kernel).features is AbstractKernel.features


def beyond_centres(kernel: AbstractKernel, centres: Points, normals: Normals) -> AbstractKernel:
    """A kernel with the same layout of features: random functions for sections, else zeros."""
    if _has_sections_as_features(kernel, centres):
        return _random_functions(kernel, centres, normals)
    if isinstance(kernel, AbstractConstrained):
        centres = kernel.anchors(centres)
    if parts_of(kernel):
        return map_parts(lambda part: beyond_centres(part, centres, normals), kernel)
    return Silent(kernel)
