"""An input `law(t, x)` at times that float32 cannot resolve, inside a float32 program."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import check_jaxpr
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._numerics.guard import uses
from .._numerics.trees import as_dtype, is_traced, precise
from .._numerics.widen import widened


def in_halves(value: Any) -> Any:
    """Two float32 numbers, on a new last axis, whose sum keeps the digits of `value`."""
    xp: Any = jnp if is_traced(value) else np
    value = xp.asarray(value)
    # Rounding the largest integers to float32 would overflow on the way back.
    high = value // 256 * 256 if value.dtype.kind in "iu" else value.astype(np.float32)
    low = value - high.astype(value.dtype)
    return xp.stack([high.astype(np.float32), low.astype(np.float32)], axis=-1)


def _is_numpy(leaf: Any) -> bool:
    return eqx.is_array(leaf) and not isinstance(leaf, jax.Array)


def _is_float64(leaf: Any) -> bool:
    return eqx.is_array(leaf) and leaf.dtype == np.float64


class WideLaw(eqx.Module):
    """The law in float64. Its float64 leaves cross `jit` in halves."""

    halves: Any
    rest: Any

    def __init__(self, law: Callable[..., Any]) -> None:
        wide, self.rest = eqx.partition(law, _is_float64)
        self.halves = jax.tree.map(in_halves, wide)

    def _evaluate(self, times: Array, x: Array, dtype: Any) -> Array:
        wide = jax.tree.map(lambda pair: pair.astype(dtype).sum(axis=-1), self.halves)
        law = eqx.combine(wide, as_dtype(self.rest, dtype))
        return jnp.asarray(law(times.astype(dtype).sum(), x.astype(dtype)), dtype)

    def _closure(self, times: Array, x: Array) -> Any:
        """The call as a pytree of all that it reads, or `None` if it cannot run in float64."""
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            closure = eqx.filter_closure_convert(lambda: self._evaluate(times, x, np.float64))
            # JAX shares one conversion of a NumPy array between both precisions while it lives.
            # So hold copies, and give up on a program that was handed a float32 conversion.
            copy = jax.tree.map(lambda a: np.array(a) if _is_numpy(a) else a, closure)
            try:
                closure = eqx.filter_closure_convert(lambda: copy())
                check_jaxpr(jax.make_jaxpr(lambda: closure())().jaxpr)
            except TypeError:
                return None
            # These two do not compile for float64 values inside a float32 program.
            return None if uses({"argmax", "argmin"}, closure) else closure

    def __call__(self, times: Float[Array, " terms"], x: Float[Array, " n"]) -> Array:
        """At the exact sum of `times`."""
        closure = self._closure(times, x)
        if closure is None:
            return self._evaluate(times, x, np.float32)
        # NumPy constants stay behind, because an argument would be rounded to float32.
        traced, constants = eqx.partition(closure, is_traced)
        leaves, structure = jax.tree.flatten(traced)
        dtypes = [leaf.dtype for leaf in leaves]

        def call(leaves: list[Array]) -> Array:
            cast = [
                leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf
                for leaf, dtype in zip(leaves, dtypes, strict=True)
            ]
            return eqx.combine(structure.unflatten(cast), constants)()

        return _with_wide_derivatives(call)(leaves)

    def narrow_values(self, times: Float[Array, " terms"], x: Float[Array, " n"]) -> Array:
        """Every number that the law has in float32 only, those that it closes over included."""
        closure = self._closure(times, x)
        if closure is None:
            return times
        own = {id(leaf) for leaf in jax.tree.leaves((self.halves, times, x))}
        leaves = [leaf for leaf in jax.tree.leaves(closure) if id(leaf) not in own]
        narrow = [leaf for leaf in leaves if eqx.is_array(leaf) and leaf.dtype == np.float32]
        return jnp.concatenate([x[:0], *(jnp.ravel(leaf) for leaf in narrow)])


def _with_wide_derivatives(fn: Callable[[list[Array]], Array]) -> Callable[[list[Array]], Array]:
    """`fn` in float64, and its Jacobian too: derivatives in a parameter depend on the time."""

    @eqx.filter_custom_jvp
    def call(leaves: list[Array]) -> Array:
        wide = widened(precise(lambda leaves, _: fn(leaves)[None]))
        return wide(leaves, jnp.zeros((1, 1), np.float32))[0]

    @call.def_jvp
    @precise
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        is_moved = [tangent is not None for tangent in tangents[0]]

        def jacobian(leaves: list[Array]) -> Array:
            moved, still = eqx.partition(leaves, is_moved)
            flat, unravel = ravel_pytree(moved)
            mode = jax.jacfwd if uses({"while"}, fn, leaves) else jax.jacrev
            return mode(lambda flat: fn(eqx.combine(unravel(flat), still)))(flat)

        change = ravel_pytree(as_dtype(tangents, np.float32))[0]
        return call(*primals), _with_wide_derivatives(jacobian)(*primals) @ change

    return call
