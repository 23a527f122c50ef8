"""The lift J, the aggregation A and the forcing B, on any flow or field.

A flow is a callable `flow(x, h)`, or `flow(x, h, u)`, of one state and one signed time. Each
operator returns a function of one window, `(x, h, ratios=1, u=None)`: `h` is the anchor step, `x`
the state at its start, and `ratios` holds each step over the one before it, oldest first. A true
flow and its field have `J flow + A flow - B field = O(h^(p+1))`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import Points
from .._numerics.trees import ArrayLike, floating, log_positive, precise
from .._stencils import AbstractStencil
from .windows import Windows

FlowMap = Callable[..., Any]
WindowFunction = Callable[..., Float[Array, " n"]]


def lift(flow: FlowMap) -> WindowFunction:
    """`J flow`: the flow across the anchor step, whatever the ratios."""

    def lifted(x: ArrayLike, h: Array | float, ratios: ArrayLike = 1.0, u: Any = None) -> Array:
        return states_at(flow, x, jnp.atleast_1d(floating(h)), u)[0]

    return lifted


def aggregation(flow: FlowMap, stencil: AbstractStencil) -> WindowFunction:
    """`A flow`: what the window's states add to `J flow` to make the label `Σ alpha_j x_j`."""

    @precise
    def aggregated(x: ArrayLike, h: Array | float, ratios: ArrayLike = 1.0, u: Any = None) -> Array:
        positions = window_positions(stencil, ratios)
        states = states_at(flow, x, positions * h, u)
        return stencil(positions).alpha @ states - states[stencil.anchor + 1]

    return aggregated


def forcing(field: Callable[..., Any], flow: FlowMap, stencil: AbstractStencil) -> WindowFunction:
    """`B field = h Σ beta_j field(flow(x, lag_j))`: a sum of Koopman lags, linear in `field`."""

    @precise
    def forced(x: ArrayLike, h: Array | float, ratios: ArrayLike = 1.0, u: Any = None) -> Array:
        positions = window_positions(stencil, ratios)
        states = states_at(flow, x, positions * h, u)
        inputs = states[:, :0] if u is None else jnp.tile(floating(u), (len(states), 1))
        return stencil(positions).beta @ Points(states, inputs).evaluate(field) * h

    return forced


def states_at(flow: FlowMap, x: ArrayLike, lags: Array, u: Any) -> Float[Array, "lags n"]:
    x = jnp.atleast_1d(floating(x))
    inputs = () if u is None else (jnp.atleast_1d(floating(u)),)
    return jax.vmap(lambda lag: jnp.asarray(flow(x, lag, *inputs)))(lags)


def window_positions(stencil: AbstractStencil, ratios: ArrayLike) -> Float[Array, " nodes"]:
    """The nodes of a window with these step ratios, in units of its anchor step."""
    logs, count = log_positive(ratios, "ratios"), stencil.nodes - 2
    if logs.shape not in ((), (count,)):
        raise ValueError(
            f"This stencil has {count} step ratios. Give that many, or one for all; got shape "
            f"{logs.shape}."
        )
    steps = jnp.exp(jnp.cumsum(jnp.pad(jnp.broadcast_to(logs, (count,)), (1, 0))))
    return stencil.positions(jnp.cumsum(jnp.pad(steps, (1, 0))))


def node_lags(windows: Windows) -> Float[Array, "rows width"]:
    """The time of each entry of `windows.index`, from the start of its row's anchor step."""
    samples = windows.samples
    gaps = jnp.where(jnp.diff(samples, axis=1) > 0, windows.steps[samples[:, :-1]], 0)
    behind = samples[:, :-1] < jnp.arange(len(samples))[:, None]
    return jnp.cumsum(jnp.pad(gaps, ((0, 0), (1, 0))), axis=1) - gaps.sum(1, where=behind)[:, None]
