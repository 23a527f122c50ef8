"""Derivatives of computations that may fail.

Masking a failed result sends it a zero cotangent, but reverse mode multiplies that zero by the NaN
and infinite values inside the computation, and adds the product to every shared parameter.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .trees import precise


def uses(primitives: set[str], fn: Callable[..., Any], *args: Any) -> bool:
    """Whether `fn(*args)` holds one of the named primitives, at any depth."""

    def search(node: Any) -> bool:
        if isinstance(node, tuple):
            return any(map(search, node))
        return any(
            equation.primitive.name in primitives or search(tuple(equation.params.values()))
            for equation in getattr(node, "eqns", ())
        )

    return search(jax.make_jaxpr(lambda: fn(*args))())


def guarded(fn: Callable[[], tuple[Any, Bool[Array, ""], Any]]) -> tuple[Any, Array, Any]:
    """`fn()`, which gives `(value, ok, aux)`. Unless `ok`, non-finite gradients become zero.

    That covers everything that `fn` closes over, for each member of a `vmap` on its own. Only
    `value` is differentiable.
    """
    closure = eqx.filter_closure_convert(fn)
    # JAX cannot batch a `custom_vjp` inside a JVP rule, and such code has no forward mode to keep.
    call = _reverse_only if uses({"custom_vjp_call"}, closure) else _both_modes
    value, rest = call(closure)
    return value, *lax.stop_gradient(rest)


def _scrubbed(cotangent: Array, ok: Array) -> Array:
    return jnp.where(ok | jnp.isfinite(cotangent), cotangent, 0)


def _evaluate(*parts: Any) -> Any:
    value, *rest = eqx.combine(*parts)()
    return value, rest


_both_modes = eqx.filter_custom_jvp(_evaluate)
_reverse_only = eqx.filter_custom_vjp(_evaluate)


@_both_modes.def_jvp
@precise
def _jvp(primals: Any, tangents: Any) -> Any:
    (closure,), (tangent,) = primals, tangents
    moved, still = eqx.partition(
        closure, jax.tree.map(lambda _, t: t is not None, closure, tangent)
    )
    # `linearize` would save this evaluation, but it drops the rules for second derivatives.
    value, rest = _evaluate(closure)

    def gate(t: Array) -> Array:
        """The identity, as the one linear operation whose transpose JAX lets us write."""
        return lax.custom_linear_solve(
            lambda t: t, t, lambda _, t: t, lambda _, c: _scrubbed(c, rest[0])
        )

    _, change = jax.jvp(lambda m: _evaluate(m, still)[0], (moved,), (jax.tree.map(gate, tangent),))
    return (value, rest), (change, jax.tree.map(lambda _: None, rest))


@_reverse_only.def_fwd
def _forward(is_moved: Any, closure: Any) -> Any:
    # No pullback is kept: inside a loop, JAX needs residuals that do not depend on `is_moved`.
    value, rest = _evaluate(closure)
    return (value, rest), None


@_reverse_only.def_bwd
@precise
def _backward(_: None, cotangents: Any, is_moved: Any, closure: Any) -> Any:
    moved, still = eqx.partition(closure, is_moved)
    value, pullback, rest = jax.vjp(lambda m: _evaluate(m, still), moved, has_aux=True)
    dense = jax.tree.map(lambda v, c: jnp.zeros_like(v) if c is None else c, value, cotangents[0])
    return jax.tree.map(lambda c: _scrubbed(c, rest[0]), pullback(dense)[0])
