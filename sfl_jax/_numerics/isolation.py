"""Keeping a failure out of the derivatives of everything else.

A failed member of a batch holds NaN. Masking its result gives it a cotangent of zero, but zero
times NaN is NaN, and that would spread to every parameter that the batch shares. So the
derivative is cut where the failed computation meets its arguments.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

T = TypeVar("T")


def isolated(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with a derivative of zero whenever it fails.

    Its result has a `status`, or is a tuple that ends in one.
    """

    @functools.wraps(fn)
    def call(*args: Any) -> T:
        # This makes arguments of whatever a user's function closes over. The inner `jit` leaves a
        # single operation to trace again.
        converted = eqx.filter_closure_convert(eqx.filter_jit(lambda *a: fn(*a)), *args)
        arrays, rest = eqx.partition((converted, args), eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        others = []

        def on_leaves(*leaves: Array) -> tuple[Any, Array]:
            converted, args = eqx.combine(structure.unflatten(leaves), rest)
            result = converted(*args)
            others.append(eqx.filter(result, eqx.is_array, inverse=True))
            status = result[-1] if isinstance(result, tuple) else result.status
            return eqx.filter(result, eqx.is_array), jnp.all(status == 0)

        return eqx.combine(_cut_on_failure(on_leaves, *leaves), others[0])

    return call


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cut_on_failure(fn: Callable[..., Any], *leaves: Array) -> Any:
    result, ok = fn(*leaves)
    return _either(ok, result, lambda x: x)


@functools.partial(_cut_on_failure.defjvp, symbolic_zeros=True)
def _cut_on_failure_jvp(fn: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    moved = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_moved(some: dict[int, Array]) -> Any:
        return fn(*(some.get(*item) for item in enumerate(primals)))

    result, linear, ok = jax.linearize(of_moved, {k: primals[k] for k in moved}, has_aux=True)
    change = linear(_either(ok, moved, jnp.zeros_like))
    return _either(ok, result, lambda x: x), _either(ok, change, jnp.zeros_like)


def _either(ok: Array, tree: T, otherwise: Callable[[Array], Array]) -> T:
    """Values pass through it too: `vmap` needs a rule's values and tangents batched alike."""
    return jax.tree.map(
        lambda x: jnp.where(ok, x, otherwise(x)) if eqx.is_inexact_array(x) else x, tree
    )


def constant_unless(ok: Array, tree: T) -> T:
    """The same values, through which no derivative passes if `ok` is false."""
    return _either(ok, tree, jax.lax.stop_gradient)
