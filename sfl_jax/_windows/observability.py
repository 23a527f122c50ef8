"""How well the windows see a subspace of fields."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from .._numerics.compiling import compiled
from .._numerics.trees import as_module, is_traced, needs_two
from .laws import design_law, safe_root
from .windows import Windows


def observability(windows: Windows, basis: Callable[..., Any]) -> Float[Array, ""]:
    """The largest `c` with `c |v| ≤ |B v|` for every field `v` in the span of `basis`.

    `|v|` is the time-weighted norm, and `|B v|` the root mean square over the windows in rate
    form. Near 1 the windows see the whole subspace; at 0 some field in it leaves no trace. The
    value belongs to its subspace: it can only fall as the basis grows.

    Args:
        windows: From `make_windows`.
        basis: `basis(x, u)`, or `basis(x)` without inputs, of shape `(functions, states)`.
            Combinations that vanish on the data are left out.

    A basis that is zero or not finite on the data raises. Under `jit` it gives 0, as bad data does.
    """
    if not isinstance(windows, Windows):
        raise TypeError(f"Expected `sfl.make_windows(data)`, got {type(windows).__name__}.")
    value, ok = _observability(windows, as_module(basis))
    if not is_traced(ok) and not ok:
        raise ValueError("`basis` must be finite at every sample, and not zero at all of them.")
    return value


@compiled
def _observability(windows: Windows, basis: Callable[..., Any]) -> tuple[Array, Array]:
    values = _basis_at_nodes(windows, basis)
    ok = windows.ok & jnp.isfinite(values).all() & jnp.any(values != 0)
    values = jnp.where(ok, values, 0)
    functions = values.shape[-1]
    sized = (safe_root(design_law(windows).weights)[:, None, None] * values).reshape(-1, functions)
    seen = windows.forcing(values).reshape(-1, functions)
    seen = seen / jnp.sqrt(jnp.maximum(windows.count, 1).astype(seen.dtype))
    # The quotient is stationary at its minimiser, so the direction needs no derivative.
    weakest = _weakest_direction(*lax.stop_gradient((sized, seen)))
    size = jnp.sum((sized @ weakest) ** 2)
    return safe_root(jnp.sum((seen @ weakest) ** 2) / jnp.where(size > 0, size, 1)), ok


def _basis_at_nodes(windows: Windows, basis: Callable[..., Any]) -> Float[Array, "nodes n d"]:
    x, u = windows.nodes.x, windows.nodes.u
    arguments = (x, u) if u.shape[1] or needs_two(basis) else (x,)
    values = jax.vmap(lambda *point: jnp.asarray(basis(*point), x.dtype))(*arguments)
    if values.ndim == 2 and x.shape[1] == 1:
        values = values[..., None]
    if values.ndim != 3 or values.shape[2] != x.shape[1] or values.size == 0:
        raise ValueError(
            f"`basis` must return one field per row, shape (functions, {x.shape[1]}), but it "
            f"returned shape {values.shape[1:]}."
        )
    return values.mT


@sequential_vmap  # Batched LAPACK calls can deadlock on a small CPU.
def _weakest_direction(sized: Array, seen: Array) -> Float[Array, " d"]:
    """The `v` that minimises `|seen v| / |sized v|`. Normal equations lose half the digits."""
    lengths = jnp.linalg.norm(sized, axis=0)
    lengths = jnp.where(lengths > 0, lengths, 1)
    _, spreads, axes = jnp.linalg.svd(sized / lengths[None], full_matrices=False)
    null = spreads <= 8 * len(lengths) * jnp.finfo(spreads.dtype).eps
    unit = axes.T * jnp.where(null, 0, 1 / spreads)[None] / lengths[:, None]
    gains = seen @ unit
    # Extra rows make the null directions the strongest, so that they are never chosen.
    barrier = jnp.diag(jnp.where(null, 1 + jnp.linalg.norm(gains), 0))
    return unit @ jnp.linalg.svd(jnp.vstack([gains, barrier]), full_matrices=False)[2][-1]
