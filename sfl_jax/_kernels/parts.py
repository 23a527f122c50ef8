"""Walking through kernels that are built from other kernels."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .arrays import Features, Points
from .base import AbstractKernel

K = TypeVar("K", bound=AbstractKernel)


def _is_part_of(kernel: AbstractKernel) -> Callable[[Any], bool]:
    return lambda node: node is not kernel and isinstance(node, AbstractKernel)


def parts_of(kernel: AbstractKernel) -> list[AbstractKernel]:
    is_part = _is_part_of(kernel)
    return list(filter(is_part, jax.tree.leaves(kernel, is_leaf=is_part)))


def map_parts(fn: Callable[[AbstractKernel], AbstractKernel], kernel: K) -> K:
    is_part = _is_part_of(kernel)
    return jax.tree.map(lambda node: fn(node) if is_part(node) else node, kernel, is_leaf=is_part)


def walk(kernel: AbstractKernel) -> Iterator[AbstractKernel]:
    """The kernel, then its parts at every depth."""
    yield kernel
    for part in parts_of(kernel):
        yield from walk(part)


class Silent(AbstractKernel):
    """Zeros in the layout of `kernel`, so that the weights of the other parts keep their places."""

    kernel: AbstractKernel

    def gram(self, a: Points, b: Points) -> Array:
        return jnp.zeros_like(self.kernel.gram(a, b))

    def features(self, points: Points, centres: Points) -> Features:
        values, inner, mixing = self.kernel.features(points, centres)
        return Features(jnp.zeros_like(values), jnp.zeros_like(inner), mixing)

    def is_finite(self, states: int, inputs: int) -> bool:
        return self.kernel.is_finite(states, inputs)


def with_more_variance_in_parts(self: K, log_factor: Array) -> K:
    """The method of a kernel that is linear in its parts. It keeps its type and its structure."""
    return map_parts(lambda part: part._with_more_variance(log_factor), self)
