"""Kernels that say how inputs enter, and which directions the field may point in."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.trees import ArrayLike, aligned, fixed, floating, log_positive, replace, times
from .arrays import Features, Points, Rates, Scales, Weights, as_matrix, concatenate
from .base import AbstractKernel, add_grams, multiply_grams
from .parts import with_more_variance_in_parts
from .stationary import RBF


class ControlAffine(AbstractKernel):
    """`F(x, u) = f(x) + g(x) u`. Both kernels see the states only.

    Args:
        drift: The kernel of `f`; `RBF()` by default.
        gain: The kernel of each column of `g`; by default, a copy of `drift`.
        input_scale: The typical size of the inputs: one for all, or one each.
        input_centre: The input at which the prior on the field is `drift` alone.
    """

    drift: AbstractKernel
    gain: AbstractKernel
    log_input_scale: Float[Array, "..."]
    input_centre: Float[Array, "..."] = fixed()

    def __init__(
        self,
        drift: AbstractKernel | None = None,
        gain: AbstractKernel | None = None,
        *,
        input_scale: ArrayLike = 1.0,
        input_centre: ArrayLike = 0.0,
    ):
        self.drift = RBF() if drift is None else drift
        self.gain = self.drift if gain is None else gain
        self.log_input_scale = log_positive(input_scale, "input_scale")
        self.input_centre = floating(input_centre)

    _with_more_variance = with_more_variance_in_parts

    def standard_inputs(self, points: Points) -> Float[Array, "points m"]:
        if points.u.shape[1] == 0:
            raise ValueError("`ControlAffine` needs inputs. Pass `us`, or use its drift kernel.")
        return times(
            jnp.subtract(*aligned(points.u, self.input_centre)), jnp.exp(-self.log_input_scale)
        )

    def gram(self, a: Points, b: Points) -> Array:
        xa, xb = a.without_inputs(), b.without_inputs()
        forced = multiply_grams(
            self.gain.gram(xa, xb), self.standard_inputs(a) @ self.standard_inputs(b).T
        )
        return add_grams([self.drift.gram(xa, xb), forced])

    def features(self, points: Points, centres: Points) -> Features:
        states = points.without_inputs(), centres.without_inputs()
        gain = self.gain.features(*states)
        columns = [
            gain._replace(values=gain.values * u[None, :, None, None])
            for u in self.standard_inputs(points).T
        ]
        return concatenate([self.drift.features(*states), *columns])

    def is_finite(self, states: int, inputs: int) -> bool:
        return self.drift.is_finite(states, 0) and self.gain.is_finite(states, 0)

    def input_degree(self, states: int, inputs: int) -> float:
        return 1

    def scaled_to(self, scales: Scales) -> Self:
        return replace(
            self,
            drift=self.drift.scaled_to(scales.without_inputs()),
            gain=self.gain.scaled_to(scales.without_inputs()),
            log_input_scale=log_positive(scales.spread[scales.states :], "input_scale"),
            input_centre=floating(scales.centre[scales.states :]),
        )


class Projected(AbstractKernel):
    """`F = matrix @ G`, where `G` has `kernel` as its prior and one output per column.

    The field then lies in the span of the columns: columns of the identity learn only those
    rows, and columns orthogonal to `c` conserve `c · x`.
    """

    kernel: AbstractKernel
    matrix: Float[Array, "n outputs"] = fixed()

    def __init__(self, kernel: AbstractKernel, matrix: ArrayLike):
        self.kernel = kernel
        self.matrix = floating(matrix)
        if self.matrix.ndim != 2:
            raise ValueError(
                f"`matrix` must have shape (states, outputs), got {self.matrix.shape}."
            )

    _with_more_variance = with_more_variance_in_parts

    def gram(self, a: Points, b: Points) -> Array:
        inner = as_matrix(self.kernel.gram(a, b), self.matrix.shape[1])
        return jnp.einsum("ip,apbq,jq->aibj", self.matrix, inner, self.matrix)

    def features(self, points: Points, centres: Points) -> Features:
        values, inner, mixing = self.kernel.features(points, centres)
        if values.shape[2] > 1:
            return Features(self.matrix @ values, inner)
        return Features(values, inner, self.matrix if mixing is None else self.matrix @ mixing)

    def combined(self, points: Points, centres: Points, weights: Weights) -> Rates:
        return self.kernel.combined(points, centres, weights) @ self.matrix.T

    def is_finite(self, states: int, inputs: int) -> bool:
        return self.kernel.is_finite(states, inputs)

    def input_degree(self, states: int, inputs: int) -> float:
        return self.kernel.input_degree(states, inputs)

    def scaled_to(self, scales: Scales) -> Self:
        amplitude = output_amplitudes(np.asarray(self.matrix), scales.amplitude)
        return replace(self, kernel=self.kernel.scaled_to(scales.with_amplitude(amplitude)))


def output_amplitudes(matrix: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
    """Each column's output is as large as the most sensitive row that it feeds allows."""
    reach = (np.abs(matrix) / np.reshape(amplitude, (-1, 1))).max(axis=0)
    return 1 / np.where(reach > 0, reach, reach.max())
