"""The forms that an input can take during a rollout. Times count from the rollout's start."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._data import InputMode
from .._kernels import Points
from .._numerics.lagrange import interpolate
from .._numerics.trees import as_module, floating, is_traced, replace


class _AbstractSignal(eqx.Module):
    varies: ClassVar[bool] = True

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return ()

    def member(self, batch: tuple[int, ...], index: Array) -> "_AbstractSignal":
        return self


class _Constant(_AbstractSignal):
    value: Float[Array, " m"] | None
    varies: ClassVar[bool] = False

    def __call__(self, t: Array, x: Array, interval: Array | None) -> Array | None:
        return self.value


class _Feedback(_AbstractSignal):
    law: Callable[..., Any]
    origin: Float[Array, " 1"]

    def __call__(self, t: Array, x: Array, interval: Array | None) -> Array:
        return jnp.atleast_1d(jnp.asarray(self.law(self.origin[0] + t, x), x.dtype))


class _Sampled(_AbstractSignal):
    ts: Float[Array, " time"]
    values: Float[Array, "*batch time m"]
    held: bool = eqx.field(static=True)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-2]

    def member(self, batch: tuple[int, ...], index: Array) -> "_Sampled":
        if not self.batch_shape:
            return self
        series = self.values.shape[-2:]
        values = jnp.broadcast_to(self.values, batch + series).reshape(-1, *series)
        return replace(self, values=values[index])

    def __call__(self, t: Array, x: Array, interval: Array | None) -> Array:
        last = len(self.ts) - 1
        if interval is None:
            found = jnp.searchsorted(self.ts, lax.stop_gradient(t), "right") - 1
            interval = jnp.clip(found, 0, max(last - 1, 0))
        if self.held:
            return self.values[interval]
        gap = self.ts[jnp.minimum(interval + 1, last)] - self.ts[interval]
        fraction = (t - self.ts[interval]) / jnp.where(gap > 0, gap, 1)
        return interpolate(
            lambda k: self.ts[k + 1] - self.ts[k], self.values, interval, fraction, 0, last
        )


class DrivenField(eqx.Module):
    field: Callable[..., Any]
    signal: Any

    def __call__(self, t: Array, x: Array, interval: Array | None = None) -> Array:
        u = self.signal(t, x, interval)
        return Points(x[None], (x[:0] if u is None else u)[None]).evaluate(self.field)[0]


def input_signal(us: Any, elapsed: Any, origin: Any, inputs: int, mode: InputMode | None) -> Any:
    if (us is None) != (inputs == 0):
        raise ValueError(
            f"This model has {inputs} inputs. "
            + ("Pass `us`: an array on `ts`, a constant or `us(t, x)`." if inputs else "Omit `us`.")
        )
    if us is None:
        return _Constant(None)
    if callable(us):
        return _Feedback(as_module(us), origin)
    us, times = floating(us), len(elapsed)
    if not is_traced(us) and not np.isfinite(us).all():
        raise ValueError("`us` holds NaN or infinite values. Fill them in.")
    if us.shape in ((), (inputs,)):
        return _Constant(jnp.broadcast_to(us, (inputs,)))
    if inputs == 1 and us.shape[-2:] != (times, 1):
        us = us[..., None]
    if us.shape[-2:] != (times, inputs):
        raise ValueError(
            f"`us` must have one row per time, shape ({times}, {inputs}), or be a constant of "
            f"shape ({inputs},); got shape {us.shape}."
        )
    return _Sampled(elapsed, us, mode == "held")
