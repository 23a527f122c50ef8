"""Fields that commute with a finite group of linear maps."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.linalg import add_diagonal, map_stack, rounding_ridge
from .._numerics.trees import ArrayLike, fixed, floating, is_traced, replace
from .arrays import Features, Points, Scales, as_matrix
from .base import AbstractKernel
from .constrained import AbstractConstrained, kernel_or_default
from .parts import with_more_variance_in_parts
from .structure import ControlAffine

# Relative to the entries; float32 matrices must pass.
_TOLERANCE = 1e-5


class Symmetrised(AbstractKernel):
    """The prior of `mean Q⁻¹ G(Q x)`, where `G` has `kernel` as its prior.

    Averaging over both arguments costs more than over one, but it needs no symmetry in `kernel`,
    so each coordinate may have its own length scale.
    """

    kernel: AbstractKernel
    on_states: Float[Array, "order n n"] = fixed()
    inverses: Float[Array, "order n n"] = fixed()
    on_inputs: Float[Array, "order m m"] = fixed()

    def applied(self, fn: Callable[[Points], Array], points: Points) -> Array:
        """The symmetric part of fields that `fn` lays out as `(points, n, ...)`."""
        expected = (self.on_states.shape[1], self.on_inputs.shape[1])
        if expected != (points.x.shape[1], points.u.shape[1]):
            raise ValueError(
                f"The group acts on {expected[0]} states and {expected[1]} inputs, but the data "
                f"has {points.x.shape[1]} and {points.u.shape[1]}."
            )

        def pulled_back(element: tuple[Array, Array, Array]) -> Array:
            on_states, inverse, on_inputs = (matrix.astype(points.x.dtype) for matrix in element)
            values = fn(Points(points.x @ on_states.T, points.u @ on_inputs.T))
            return jnp.einsum("ij,aj...->ai...", inverse, values)

        elements = self.on_states, self.inverses, self.on_inputs
        return lax.map(jax.checkpoint(pulled_back), elements).mean(axis=0)

    _with_more_variance = with_more_variance_in_parts

    def gram(self, a: Points, b: Points) -> Array:
        def one_sided(a: Points) -> Array:
            gram = self.applied(lambda b: as_matrix(self.kernel.gram(b, a), a.x.shape[1]), b)
            return gram.transpose(2, 3, 0, 1)

        return self.applied(one_sided, a)

    def features(self, points: Points, centres: Points) -> Features:
        states = points.x.shape[1]
        if self.is_finite(states, points.u.shape[1]):

            def whole(points: Points) -> Features:
                return self.kernel.features(points, centres).coupled(states)

            values = self.applied(lambda points: whole(points).values[0], points)
            return Features(values[None], whole(points[:1]).inner)
        values, inner, _ = super().features(points, centres)
        # Near a fixed point of the group the average cancels, but its rounding errors do not.
        sizes = as_matrix(self.kernel.gram(centres, centres), states).reshape(inner.shape)
        return Features(values, add_diagonal(inner, rounding_ridge(sizes)))

    def is_finite(self, states: int, inputs: int) -> bool:
        return self.kernel.is_finite(states, inputs)

    def input_degree(self, states: int, inputs: int) -> float:
        return self.kernel.input_degree(states, inputs)

    def scaled_to(self, scales: Scales) -> Self:
        amplitude = scales.amplitude * math.sqrt(len(self.on_states))  # Averaging shrinks it.
        return replace(self, kernel=self.kernel.scaled_to(scales._replace(amplitude=amplitude)))


def _as_stack(matrices: Any, name: str) -> Array:
    stack = floating(matrices)
    stack = stack[:, None, None] if stack.ndim == 1 else stack
    if stack.ndim != 3 or stack.shape[1] != stack.shape[2] or not len(stack):
        raise ValueError(
            f"`{name}` must be a list of square matrices, such as [np.eye(2), -np.eye(2)]; got "
            f"shape {stack.shape}."
        )
    return stack


def _inverse_indices(on_states: np.ndarray, on_inputs: np.ndarray) -> np.ndarray:
    """Which element undoes each. Raises unless the matrices form a group."""
    states, inputs = on_states.shape[1], on_inputs.shape[1]
    group = np.zeros((len(on_states), states + inputs, states + inputs))
    group[:, :states, :states], group[:, states:, states:] = on_states, on_inputs
    sizes = np.abs(group).max(axis=0)
    tolerance = _TOLERANCE * (sizes @ sizes) + 1e-12

    def matches(matrices: np.ndarray) -> np.ndarray:
        return np.all(np.abs(matrices[:, None] - group) <= tolerance, axis=(2, 3))

    def require(holds: Any, fault: str) -> None:
        if not holds:
            raise ValueError(f"The matrices do not form a group: {fault}.")

    require(np.isfinite(group).all(), "they are not finite")
    identity = matches(np.eye(states + inputs)[None])[0]
    require(identity.any(), "the identity is missing. List every element, not only generators")
    require(matches(group).sum() == len(group), "an element is repeated. List each once")
    inverses = []
    for k, element in enumerate(group):
        products = matches(element @ group)
        found = products.any(axis=1)
        require(
            found.all(),
            f"the product of elements {k} and {found.argmin()} is missing. List every element, "
            "not only generators",
        )
        undoes = products[:, identity.argmax()]
        require(undoes.any(), f"element {k} has no inverse. Each must be an invertible map")
        inverses.append(undoes.argmax())
    return np.array(inverses)


class Equivariant(AbstractConstrained):
    """Fields with `f(Q x) = Q f(x)` for every `Q` in a finite group.

    The cost of evaluating it grows with the square of the group's order.

    Args:
        group: Every element as a matrix, the identity included. They need not be orthogonal.
        kernel: The prior of the field before it is made symmetric; `RBF()` by default.
        gain: With inputs, the kernel of each column of `g`; by default, a copy of `kernel`.
        inputs: The matrix `S` by which each element acts on the inputs, or a number each for one
            input. Then `F(Q x, S u) = Q F(x, u)`. Without it, `g` is left free.
    """

    def __init__(
        self,
        group: ArrayLike,
        kernel: AbstractKernel | None = None,
        *,
        gain: AbstractKernel | None = None,
        inputs: ArrayLike | None = None,
    ):
        base = kernel_or_default(kernel, "kernel")
        gain = kernel_or_default(gain or base, "gain")
        on_states = _as_stack(group, "group")
        on_inputs = floating(np.zeros((len(on_states), 0, 0)))
        if inputs is not None:
            base, gain, on_inputs = ControlAffine(base, gain), None, _as_stack(inputs, "inputs")
        if len(on_inputs) != len(on_states):
            raise ValueError(
                f"`inputs` has {len(on_inputs)} matrices but `group` has {len(on_states)}. Give "
                "one for each element."
            )
        if is_traced((on_states, on_inputs)):
            inverses = map_stack(jnp.linalg.inv, on_states)
        else:
            matrices = np.asarray(on_states)
            inverses = floating(matrices[_inverse_indices(matrices, np.asarray(on_inputs))])
        super().__init__(
            Symmetrised(base, on_states, inverses, on_inputs), gain, kernel is not None
        )
