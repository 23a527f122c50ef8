"""The default kernel is a smooth part plus terms. A step computes only the part that is on."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._kernels import AbstractKernel, Projected
from .._numerics.trees import replace
from .._solvers import Expansion
from .._solvers.low_rank import LowRankPosterior


class Part(enum.IntEnum):
    WHOLE = 0
    SMOOTH = 1
    TERMS = 2

    def of(self, kernel: Any) -> AbstractKernel:
        if self is Part.WHOLE:
            return kernel
        if isinstance(kernel, Projected):
            return replace(kernel, kernel=self.of(kernel.kernel))
        smooth, terms = kernel.parts
        return smooth.kernel if self is Part.SMOOTH else terms

    def _padding(self, own: int, whole: int) -> tuple[int, int]:
        return (whole - own, 0) if self is Part.TERMS else (0, whole - own)

    def in_whole(self, expansion: Expansion, kernel: AbstractKernel) -> Expansion:
        """The same field in the whole `kernel`, so that all candidates have one structure."""
        own = expansion.coefficients
        if own.shape[2] > 1:  # Outputs that shared their features.
            own = own.swapaxes(0, 2)
        whole = kernel.feature_shapes(expansion.centres).values.shape[-1]
        xp: Any = np if isinstance(own, np.ndarray) else jnp
        coefficients = xp.pad(own, ((0, 0), self._padding(own.shape[1], whole), (0, 0)))
        return replace(expansion, kernel=kernel, coefficients=coefficients)

    def posterior_in_whole(self, posterior: Any, mean: Expansion) -> LowRankPosterior:
        """The weights of the part that is off keep their prior."""
        outputs, whole, _ = mean.coefficients.shape
        own = np.asarray(posterior.precision)
        outputs //= len(own)
        size = own.shape[-1] // outputs
        first = self._padding(size, whole)[0]
        index = (whole * np.arange(outputs)[:, None] + first + np.arange(size)).ravel()
        precision = np.tile(np.eye(outputs * whole, dtype=own.dtype), (len(own), 1, 1))
        precision[:, index[:, None], index] = own
        return replace(posterior, precision=precision)
