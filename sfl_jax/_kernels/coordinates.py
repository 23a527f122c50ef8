"""Kernels that act on chosen coordinates, each with a length scale."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.trees import ArrayLike, log_positive, replace, times
from .arrays import Points, Scales
from .base import AbstractKernel, with_more_variance

Coords = int | Sequence[int] | None


def as_coords(coords: Coords) -> tuple[int, ...] | None:
    if coords is None:
        return None
    index = np.atleast_1d(coords)
    if index.ndim != 1 or index.size == 0 or index.dtype.kind not in "iu" or index.min() < 0:
        raise ValueError(f"`coords` must list indices from 0 up, got {coords!r}.")
    return tuple(index.tolist())


def chosen(coords: tuple[int, ...] | None, available: int) -> np.ndarray:
    if coords is not None and max(coords) >= available:
        raise ValueError(
            f"`coords={list(coords)}` is out of range: the kernel sees {available} coordinates, "
            "the states and then any inputs."
        )
    return np.arange(available) if coords is None else np.array(coords)


class AbstractScaledKernel(AbstractKernel):
    log_lengthscale: Float[Array, "..."]
    log_variance: Float[Array, "..."]
    coords: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, *, coords: Coords = None
    ):
        self.log_lengthscale = log_positive(lengthscale, "lengthscale")
        self.log_variance = log_positive(variance, "variance")
        self.coords = as_coords(coords)
        if self.log_lengthscale.ndim > 2 or self.log_variance.ndim > 1:
            raise ValueError(
                "`lengthscale` must have shape (), (coordinates,) or (outputs, coordinates), "
                "and `variance` shape () or (outputs,)."
            )

    @property
    def lengthscale(self) -> Array:
        return jnp.exp(self.log_lengthscale)

    @property
    def variance(self) -> Array:
        return jnp.exp(self.log_variance)

    _with_more_variance = with_more_variance

    def select(self, points: Points) -> Float[Array, "points d"]:
        joined = points.joined
        return joined if self.coords is None else joined[:, chosen(self.coords, joined.shape[1])]

    def per_lengthscale(self, z: Float[Array, "points d"]) -> Float[Array, "*outputs points d"]:
        inverse = jnp.atleast_1d(jnp.exp(-self.log_lengthscale))
        if inverse.shape[-1] not in (1, z.shape[1]):
            raise ValueError(
                f"`lengthscale` has {inverse.shape[-1]} entries per output, but the kernel sees "
                f"{z.shape[1]} coordinates: the states and then any inputs, or `coords`."
            )
        return times(z, inverse[..., None, :])

    def reads_inputs(self, states: int, inputs: int) -> bool:
        return bool(chosen(self.coords, states + inputs).max() >= states)

    def input_degree(self, states: int, inputs: int) -> float:
        return float("inf") if self.reads_inputs(states, inputs) else 0

    def with_scales(self, lengthscale: Any, amplitude: Any) -> Self:
        lengthscale = lengthscale[(None,) * amplitude.ndim] * np.ones(
            (*amplitude.shape, 1), lengthscale.dtype
        )
        return replace(
            self,
            log_lengthscale=log_positive(lengthscale, "lengthscale"),
            log_variance=2 * log_positive(amplitude, "amplitude"),
        )

    def scaled_to(self, scales: Scales) -> Self:
        spread = scales.spread[chosen(self.coords, len(scales.spread))]
        # Distances between points grow with the root of the dimension.
        return self.with_scales(1.5 * np.sqrt(len(spread)) * spread, scales.amplitude)
