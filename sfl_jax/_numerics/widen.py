"""Evaluation in float64 from inside a float32 program.

A precise kernel model has large weights that cancel, so float32 would lose most of its accuracy.
JAX only honours `enable_x64` while tracing, so no transformation may trace the wide code again:
`vmap` and `jvp` get rules that enter the context anew.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .trees import as_dtype, precise

Pointwise = Callable[[Any, Float[Array, "points d"]], Float[Array, "points ..."]]


def remainder_of(tree: Any) -> Any:
    """What float32 drops from each floating leaf."""

    def dropped(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        return (leaf - leaf.astype(np.float32)).astype(np.float32)

    return [dropped(leaf) for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf)]


def plus_remainder(tree: Any, remainder: Any) -> Any:
    parts = iter(remainder)
    return jax.tree.map(lambda x: x + next(parts) if eqx.is_inexact_array(x) else x, tree)


def _in_float64(fn: Callable[..., Array]) -> Callable[..., Array]:
    @custom_vmap
    def call(*args: Any) -> Array:
        with jax.enable_x64(True):
            return jax.jit(lambda *a: fn(*as_dtype(a, jnp.float64)).astype(jnp.float32))(*args)

    @call.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        return _in_float64(jax.vmap(fn, in_axes=axes))(*args), True

    return call


def widened(fn: Pointwise) -> Pointwise:
    """`fn(parameters, points)` and its derivatives in `points`, computed in float64.

    Each row of the result may depend on its own point only. Derivatives in the parameters do not
    cancel, and are computed in float32.
    """

    def jacobian(parameters: Any, points: Array) -> Array:
        return jax.jacfwd(lambda shift: fn(parameters, points + shift[None]))(
            jnp.zeros_like(points[0])
        )

    @jax.custom_jvp
    def call(parameters: Any, points: Array) -> Array:
        return _in_float64(fn)(parameters, points)

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        parameters, points = primals
        value = call(parameters, points)
        change = jnp.zeros_like(value)
        if not isinstance(tangents[1], SymbolicZero):
            change += jnp.einsum("p...d,pd->p...", widened(jacobian)(*primals), tangents[1])
        leaves, structure = jax.tree.flatten(parameters)
        moved = {
            k: t
            for k, t in enumerate(jax.tree.leaves(tangents[0]))
            if not isinstance(t, SymbolicZero)
        }
        if moved:

            def narrow(some: dict[int, Array]) -> Array:
                return fn(
                    structure.unflatten([some.get(*item) for item in enumerate(leaves)]), points
                )

            change += jax.jvp(narrow, ({k: leaves[k] for k in moved},), (moved,))[1]
        return value, change

    call.defjvp(precise(rule), symbolic_zeros=True)
    return call
