"""Ground truth: standard systems, and trajectories of any field from Diffrax."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ._data import InputMode, Trajectories
from ._models import simulate
from ._numerics.device import has_float64
from ._numerics.trees import ArrayLike, as_module, floating, is_traced


class System(eqx.Module):
    """A vector field, with a box of typical starts and a typical duration.

    Call it as `system(x)`, or `system(x, u)` if it has inputs. Batch axes are allowed.
    """

    rates: Callable[..., Any] = eqx.field(static=True)
    low: tuple[float, ...] = eqx.field(static=True)
    high: tuple[float, ...] = eqx.field(static=True)
    duration: float = eqx.field(static=True)
    inputs: int = eqx.field(static=True, default=0)

    def __call__(self, x: ArrayLike, u: ArrayLike | None = None) -> Array:
        channels = list(jnp.moveaxis(floating(x), -1, 0))
        if self.inputs:
            if u is None:
                raise ValueError("This system has inputs: call it as `system(x, u)`.")
            channels += list(jnp.moveaxis(jnp.atleast_1d(floating(u)), -1, 0))
        return jnp.stack(jnp.broadcast_arrays(*self.rates(*channels)), axis=-1)

    def sample(
        self, key: PRNGKeyArray, runs: int = 8, samples: int = 64, noise: float = 0.0
    ) -> Trajectories:
        """Trajectories from random starts, on Gamma(4) steps, with random held inputs.

        `noise` is a share of each state's standard deviation.
        """
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        steps = rng.gamma(4.0, size=(runs, samples - 1))
        ts = np.pad(np.cumsum(steps, axis=1), ((0, 0), (1, 0)))
        ts *= self.duration / ts[:, -1:]
        starts = rng.uniform(self.low, self.high, (runs, len(self.low)))
        us = None
        if self.inputs:  # Each level lasts four samples.
            us = rng.uniform(-1, 1, (runs, samples, self.inputs))[:, np.arange(samples) // 4]
        clean = sample(self, starts, ts, us)
        xs = np.asarray(clean.xs)
        xs = xs + (noise * xs.std(axis=(0, 1)) * rng.standard_normal(xs.shape)).astype(xs.dtype)
        return Trajectories(ts, xs, us, input_mode=clean.input_mode)


def sample(
    f: Callable[..., Any],
    x0: ArrayLike,
    ts: ArrayLike,
    us: Any = None,
    noise: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
    *,
    input_mode: InputMode | None = None,
) -> Trajectories:
    """Integrate `f(x)` or `f(x, u)` at tight tolerance, and sample it.

    Args:
        f: The field.
        x0: One start, or a batch `(B, n)`.
        ts: Times `(T,)`, or one grid per start `(B, T)`.
        us: An array with one row per time, a constant, or a callable `us(t, x)`.
        noise: The standard deviation of added Gaussian noise: one, or one per state.
        key: Required with noise.
        input_mode: By default, an array is held and a callable is smooth.
    """
    x0 = jnp.atleast_1d(floating(x0))
    times = jnp.asarray(ts) if is_traced(ts) else np.asarray(ts)
    runs = np.broadcast_shapes(x0.shape[:-1], times.shape[:-1]) or (1,)
    shape = (*runs, times.shape[-1])
    times = (jnp if is_traced(times) else np).broadcast_to(times, shape)
    if us is not None:
        input_mode = input_mode or ("smooth" if callable(us) else "held")
        us = as_module(us) if callable(us) else _on_grid(floating(us), shape)
    rollout = simulate(
        f,
        jnp.broadcast_to(x0, (*runs, x0.shape[-1])),
        times,
        us,
        inputs=0 if us is None else 1 if callable(us) else us.shape[-1],
        input_mode=input_mode,
        rtol=max(1e-12, 2 * float(jnp.finfo(x0.dtype).eps)),
    )
    if not is_traced(rollout.status) and not np.all(rollout.ok):
        raise RuntimeError(f"The field blew up on `ts`. {rollout.message}")
    xs, inputs = rollout.xs, _sampled(us, times, rollout.xs) if callable(us) else us
    if key is not None:
        xs = xs + floating(noise).astype(xs.dtype) * jax.random.normal(key, xs.shape, xs.dtype)
    elif is_traced(noise) or np.any(noise):
        raise ValueError("`noise` needs a `key`, such as `jax.random.key(0)`.")
    return Trajectories(times, xs, inputs, input_mode=input_mode)


def _on_grid(us: Array, shape: tuple[int, ...]) -> Array:
    if us.shape in ((), shape, shape[-1:]):
        us = us[..., None]
    return jnp.broadcast_to(us, shape + us.shape[-1:])


def _sampled(law: Callable[..., Any], ts: Any, xs: Array) -> Any:
    """In float64 where possible, since float32 would merge large time stamps."""
    at_samples = jax.vmap(jax.vmap(lambda t, x: jnp.atleast_1d(jnp.asarray(law(t, x), xs.dtype))))
    if is_traced((ts, xs)) or not has_float64():
        return at_samples(ts.astype(xs.dtype), xs)
    with jax.enable_x64(True):
        return at_samples(ts.astype(float), xs.astype(float))


def field_error(model: Callable[..., Any], truth: Callable[..., Any], data: Trajectories) -> float:
    """The RMS error of each component over its RMS size, combined as an RMS, at `data`'s states."""
    rows = np.asarray(data.mask).all(axis=-1)
    points = [np.asarray(z)[rows] for z in (data.xs, data.us) if z is not None]
    learned, true = (np.asarray(jax.vmap(field)(*points), float) for field in (model, truth))
    return float(np.sqrt(np.mean(np.mean((learned - true) ** 2, 0) / np.mean(true**2, 0))))


van_der_pol = System(lambda x, v: (v, 1.5 * (1 - x**2) * v - x), (-2.5, -2.5), (2.5, 2.5), 8)
lotka_volterra = System(lambda x, y: (1.5 * x - x * y, x * y - 3 * y), (1.5, 0.8), (4.5, 2.5), 5)
lorenz = System(
    lambda x, y, z: (10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z),
    (-10, -10, 15),
    (10, 10, 35),
    2,
)
pendulum = System(lambda a, w: (w, -jnp.sin(a) - 0.15 * w), (-2.5, -0.8), (2.5, 0.8), 12)
toggle_switch = System(lambda x, y: (3 / (1 + y**2) - x, 3 / (1 + x**2) - y), (0, 0), (3.5, 3.5), 5)
rosenzweig_macarthur = System(
    lambda x, y: (x * (1 - x / 3) - x * y / (0.8 + x), y * (x / (0.8 + x) - 0.5)),
    (0.5, 0.5),
    (2.5, 1.8),
    20,
)
mass_spring = System(lambda q, p: (p, -q - 0.1 * p), (-1, -1), (1, 1), 10)
duffing = System(lambda q, p: (p, q - q**3 - 0.2 * p), (-1.8, -1), (1.8, 1), 10)
driven_pendulum = System(
    lambda a, w, u: (w, -jnp.sin(a) - 0.15 * w + 0.5 * u), (-2, -0.8), (2, 0.8), 10, inputs=1
)
# The input scales the predators' death rate, so g depends on the state.
harvested_lotka_volterra = System(
    lambda x, y, u: (1.5 * x - x * y, x * y - 3 * y - u * y), (1.5, 0.8), (4.5, 2.5), 5, inputs=1
)

FIELD_SUITE = {
    "van_der_pol": van_der_pol,
    "lotka_volterra": lotka_volterra,
    "lorenz": lorenz,
    "pendulum": pendulum,
    "toggle_switch": toggle_switch,
    "rosenzweig_macarthur": rosenzweig_macarthur,
}
SYSTEMS = FIELD_SUITE | {
    "mass_spring": mass_spring,
    "duffing": duffing,
    "driven_pendulum": driven_pendulum,
    "harvested_lotka_volterra": harvested_lotka_volterra,
}
