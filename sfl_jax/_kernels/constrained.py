"""What the kernels that obey a physical law have in common: how inputs enter them."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.trees import log_positive, replace, times
from .arrays import Features, Points, Scales
from .base import AbstractKernel
from .parts import walk, with_more_variance_in_parts
from .stationary import RBF
from .structure import ControlAffine


class AbstractConstrained(AbstractKernel):
    """`F(x, u) = f(x) + g(x) u`, where `drift` holds only fields `f` that obey a law.

    Attributes:
        gain: The kernel of each column of `g`; `None` if `drift` takes the inputs itself.
        is_sized: Whether anyone has chosen the length scales, or they are still the default.
    """

    drift: AbstractKernel
    gain: AbstractKernel | None
    log_input_scale: Float[Array, "..."]
    is_sized: bool = eqx.field(static=True)

    def __init__(self, drift: AbstractKernel, gain: AbstractKernel | None, is_sized: bool):
        self.drift, self.gain, self.is_sized = drift, gain, is_sized
        self.log_input_scale = log_positive(1.0, "input_scale")

    _with_more_variance = with_more_variance_in_parts

    def _whole(self, inputs: int) -> AbstractKernel:
        if not inputs or self.gain is None:
            return self.drift
        # The law holds at zero input, so the inputs must not be centred.
        affine = ControlAffine(self.drift, self.gain)
        return replace(affine, log_input_scale=self.log_input_scale, input_centre=0.0)

    def gram(self, a: Points, b: Points) -> Array:
        return self._whole(a.u.shape[1]).gram(a, b)

    def anchors(self, centres: Points) -> Points:
        """The centres of `drift`. If it holds `g` too, each is repeated with each input changed."""
        inputs = centres.u.shape[1]
        if self.gain is not None:
            return centres
        steps = times(
            jnp.eye(1 + inputs, inputs, dtype=centres.u.dtype), jnp.exp(self.log_input_scale)
        )
        us = (centres.u[None] + steps[:, None]).reshape(len(steps) * len(centres), inputs)
        return Points(jnp.tile(centres.x, (len(steps), 1)), us)

    def features(self, points: Points, centres: Points) -> Features:
        return self._whole(points.u.shape[1]).features(points, self.anchors(centres))

    def is_finite(self, states: int, inputs: int) -> bool:
        return self._whole(inputs).is_finite(states, inputs)

    def input_degree(self, states: int, inputs: int) -> float:
        return self._whole(inputs).input_degree(states, inputs)

    def check_law(self, points: Points) -> None:
        """Raise if a function that the user supplied breaks the law at these points."""

    def scaled_to(self, scales: Scales) -> Self:
        self.check_law(scales.sample)
        centre, spread = scales.centre[scales.states :], scales.spread[scales.states :]
        sized = replace(self, is_sized=True)
        if len(spread):
            sized = replace(sized, log_input_scale=log_positive(spread, "input_scale"))
        if not len(spread) or self.gain is None:
            return replace(sized, drift=self.drift.scaled_to(scales))
        free = scales.without_inputs()
        # Zero input may lie far from the data, and the field be larger there.
        at_zero = scales.amplitude * (1 + np.sum((centre / spread) ** 2)) ** 0.5
        drift = self.drift.scaled_to(free._replace(amplitude=at_zero))
        return replace(sized, drift=drift, gain=self.gain.scaled_to(free))


def check_laws(kernel: AbstractKernel, points: Points) -> None:
    for part in walk(kernel):
        if isinstance(part, AbstractConstrained):
            part.check_law(points)


def kernel_or_default(kernel: Any, name: str) -> AbstractKernel:
    if not isinstance(kernel, AbstractKernel | None):
        raise TypeError(
            f"`{name}` must be a kernel such as `sfl.RBF()`, got {type(kernel).__name__}."
        )
    return RBF() if kernel is None else kernel
