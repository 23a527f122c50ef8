"""The forms that an input can take during a rollout."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._data import InputMode
from .._kernels import Points
from .._numerics.lagrange import interpolate
from .._numerics.trees import Function, as_module, floating, is_traced
from .clock import Clock
from .wide_law import WideLaw

Scalar = Float[Array, ""]
Index = Int[Array, ""]


class Signal(eqx.Module):
    """A constant, which has no entries if there is no input; or samples; or a law."""

    constant: Float[Array, " m"] | None = None
    samples: Float[Array, "*batch time m"] | None = None
    law: Callable[..., Any] | None = None
    held: bool = eqx.field(static=True, default=False)


class DrivenField(eqx.Module):
    """The rate of one run along its clock, which counts up even where time runs backwards."""

    field: Callable[..., Any]
    signal: Signal
    clock: Clock

    @property
    def ts(self) -> Float[Array, " time"]:
        return self.clock.ts

    @property
    def varies(self) -> bool:
        return self.signal.constant is None

    def __call__(self, interval: Index, offset: Scalar, x: Float[Array, " n"]) -> Array:
        """At `offset` past `ts[interval]`."""
        if self.signal.constant is not None:
            u = self.signal.constant
        elif self.signal.samples is not None:
            u = self._sample(self.signal.samples, interval, offset)
        else:
            u = self._feedback(interval, offset, x)
        return self.clock.direction * Points(x[None], u[None]).evaluate(self.field)[0]

    def jitter(self, interval: Index, offset: Scalar) -> Scalar:
        """The rounding error of the time that the input sees."""
        if not self.varies or self.signal.held:
            return jnp.zeros_like(offset)
        if self.signal.law is not None and not isinstance(self.signal.law, WideLaw):
            offset += jnp.abs(self.clock.origin[0]) + self.ts[interval]
        return float(jnp.finfo(offset.dtype).eps) * offset

    def holds_rounded_time(self, x: Float[Array, " n"]) -> Bool[Array, ""]:
        """Whether the law holds a time of this run as a float32 number that is too coarse."""
        if not isinstance(self.signal.law, WideLaw):
            return jnp.array(False)
        return self.clock.blurs(self.signal.law.narrow_values(self.clock.origin, x)).any()

    def _sample(self, values: Array, interval: Index, offset: Scalar) -> Array:
        if self.signal.held:  # A sample holds until the next later time, in either direction.
            return values[jnp.where(self.clock.direction > 0, interval, interval + 1)]

        def gap(k: Array) -> Array:
            return self.ts[k + 1] - self.ts[k]

        fraction = offset / jnp.where(gap(interval) > 0, gap(interval), 1)
        return interpolate(gap, values, interval, fraction, 0, len(self.ts) - 1)

    def _feedback(self, interval: Index, offset: Scalar, x: Array) -> Array:
        law, origin = self.signal.law, self.clock.origin
        assert law is not None
        is_wide = isinstance(law, WideLaw)
        # Stay just inside the interval, so that a law may switch at a time in `ts`.
        start, end = self.ts[interval], self.ts[interval + 1]
        eps = float(jnp.finfo(x.dtype).eps)
        blur = (np.finfo(float).eps.item() if is_wide else eps) * jnp.abs(origin[0])
        first, last = (
            jnp.minimum(2 * (blur + eps * t) + jnp.finfo(x.dtype).tiny, (end - start) / 4)
            for t in (start, end)
        )
        inside = jnp.clip(offset, first, end - start - last)
        offset = lax.stop_gradient(inside) + (offset - lax.stop_gradient(offset))
        since = self.clock.direction * jnp.stack([start, offset])
        t = jnp.concatenate([origin, since]) if is_wide else origin.sum() + since.sum()
        u = jnp.atleast_1d(jnp.asarray(law(t, x), x.dtype))
        if u.ndim != 1:
            raise ValueError(f"`us(t, x)` must return one value per input, got shape {u.shape}.")
        return u


def input_signal(us: Any, times: int, inputs: int, mode: InputMode | None, wide: bool) -> Signal:
    """`wide` says that a law needs its time in float64."""
    if (us is None) != (inputs == 0):
        raise ValueError(
            f"This model has {inputs} inputs. "
            + ("Pass `us`: an array on `ts`, a constant or `us(t, x)`." if inputs else "Omit `us`.")
        )
    if us is None:
        return Signal(constant=floating(np.zeros(0)))
    if callable(us):
        _require_time_and_state(us)
        return Signal(law=WideLaw(as_module(us)) if wide else as_module(us))
    us = floating(us)
    if not is_traced(us) and not np.isfinite(us).all():
        raise ValueError("`us` holds NaN or infinite values. Fill them in.")
    if us.shape in ((), (inputs,)):
        return Signal(constant=jnp.broadcast_to(us, (inputs,)))
    if inputs == 1 and us.shape[-2:] != (times, 1):
        us = us[..., None]
    if us.shape[-2:] != (times, inputs):
        raise ValueError(
            f"`us` must have one row per time, shape ({times}, {inputs}), or be a constant of "
            f"shape ({inputs},); got shape {us.shape}."
        )
    return Signal(samples=us, held=mode == "held")


def _require_time_and_state(law: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(law.fn if isinstance(law, Function) else law)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise ValueError(
            f"A callable `us` is called as `us(t, x)`, but this one takes "
            f"({', '.join(signature.parameters)}). Wrap it, as in `lambda t, x: f(t)`."
        ) from None
