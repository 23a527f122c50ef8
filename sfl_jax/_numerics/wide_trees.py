"""Whole modules computed in float64 from inside a float32 program."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .widen import widened

T = TypeVar("T")


def first_largest(values: Array) -> Array:
    """`jnp.nanargmax`, which does not compile for float64 values inside a float32 program."""
    last = len(values) - 1
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.min(jnp.where(values == jnp.nanmax(values), index, last))


def with_remainder(fn: Callable[..., T], *args: Any) -> tuple[T, list[Array]]:
    """`fn(*args)` in float64, as its float32 rounding and what `remainder_of` would give."""
    # Only the floating leaves of this pass are replaced, so the compiler drops the work on them.
    floats, others = eqx.partition(fn(*args), eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(floats)
    arrays, rest = eqx.partition(args, eqx.is_array)

    def halves(arrays: Any, _: Array) -> Array:
        result = eqx.filter(fn(*eqx.combine(arrays, rest)), eqx.is_inexact_array)
        flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])
        # A cast there and back might be optimised away.
        rounded = lax.reduce_precision(flat, exponent_bits=8, mantissa_bits=23)
        return jnp.stack([rounded, flat - rounded])

    both = widened(halves)(arrays, jnp.zeros((1, 1), jnp.float32))
    pieces = jnp.split(both, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    pairs = [piece.reshape(2, *leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    rounded = structure.unflatten([pair[0] for pair in pairs])
    return eqx.combine(rounded, others), [pair[1] for pair in pairs]
