"""A finished model as shooting sees it, so that it can follow new runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._data import Trajectories
from .._kernels import Points
from .._laws import Coded, Symbolic
from .._numerics.compiling import cold_program, tiered
from .._numerics.device import has_float64
from .._numerics.status import raise_on_failure
from .._numerics.trees import as_dtype, is_traced, replace
from .._shooting.law import AbstractLaw, Space
from .._shooting.path import Integrator
from .._shooting.tracking import MOST_WINDOW, Habits
from .._solvers import Noise
from .columns import selected_columns

if TYPE_CHECKING:
    from .field import Field

# Steps in the time that the fastest mode takes to change e-fold.
STEPS_PER_FOLD = 3.0


class Learned(eqx.Module):
    """A field's expansion and baseline, and its `known` if that is not estimated here."""

    expansion: Any
    baseline: Any
    known: Any = None

    def __call__(self, points: Points) -> Any:
        rates = 0 * points.x if self.expansion is None else self.expansion(points)
        rates = rates if self.baseline is None else rates + self.baseline(points.x)
        return rates if self.known is None else rates + points.evaluate(self.known)


def law_of(field: "Field", measured: int) -> AbstractLaw:
    """Its trainable arrays are those that `field.estimate` describes."""
    if field.law is not None and not isinstance(field.law, Coded):
        return field.law
    is_estimated = field.estimate is not None
    held = Learned(field.expansion, field.baseline, None if is_estimated else field.known)
    law = field.law or Coded(None, None, measured)
    known = field.known if is_estimated else None
    return replace(law, known=known, held=(held,), limit=field.positivity)


def with_law(field: "Field", law: AbstractLaw) -> "Field":
    """The inverse of `law_of`."""
    if not isinstance(law, Coded):
        return replace(field, law=law)
    return replace(field, known=law.known, law=replace(law, known=None, held=(), limit=None))


def matched(field: "Field", data: Any) -> Trajectories:
    """With one column for each of the model's outputs."""
    if not isinstance(data, Trajectories):
        raise TypeError(f"Expected `sfl.Trajectories(ts, xs)`, got a {type(data).__name__}.")
    if isinstance(law := field.law, Symbolic) and law.is_stated:
        return selected_columns(data, field.state_names, law.output_names, law.input_names)
    have, inputs = data.xs.shape[-1], len(data.input_names)
    want = len(field.state_names if law is None else law.measured_states)
    if have > want or (law is not None and have < want) or inputs != len(field.input_names):
        raise ValueError(
            f"The data has {have} states and {inputs} inputs, but the model has {want} and "
            f"{len(field.input_names)}."
        )
    for own, given in (
        (field.state_names[:have], data.state_names),
        (field.input_names, data.input_names),
    ):
        if own != given and set(own) == set(given):
            raise ValueError(f"The data has the columns {given}, but the model's order is {own}.")
    return data


class Following(NamedTuple):
    field: "Field"
    law: AbstractLaw
    habits: Habits
    data: Trajectories


@contextmanager
def following(field: "Field", data: Any, call: str) -> Iterator[Following]:
    """On the host, and in float64 where the device has it."""
    field.require_usable()
    if is_traced((field, data)):
        raise TypeError(f"`{call}` cannot run under `jit`, `vmap` or `grad`. Use `simulate`.")
    data = jax.device_get(matched(field, data))
    raise_on_failure(data.status)
    if not (is_measured := np.asarray(data.mask).any(axis=(1, 2))).all() and not knows_start(field):
        raise ValueError(f"Run {is_measured.argmin()} has no measurement to start from.")
    with jax.enable_x64(has_float64()), tiered():
        field = as_dtype(jax.device_get(field).widened(), jax.dtypes.canonicalize_dtype(float))
        law = law_of(field, data.xs.shape[-1])
        habits = (
            default_habits(field, law, data) if field.estimate is None else field.estimate.habits
        )
        yield Following(field, law, jax.device_get(habits), data)


def knows_start(field: "Field") -> bool:
    return field.law is not None and not len(field.law.open_starts(len(field.state_names)))


def default_habits(field: "Field", law: AbstractLaw, data: Trajectories) -> Habits:
    steps = np.diff(data.elapsed)[data.present[:, 1:] & data.present[:, :-1]]
    step = float(np.median(steps[steps > 0])) if np.any(steps > 0) else np.inf
    horizon = np.inf if field.report is None else float(field.report.horizon)
    noise = field.noise or Noise(np.asarray(field.scale) / 100)
    return habits_from(law, field.expansion.centres, np.asarray(field.scale), noise, step, horizon)


def habits_from(
    law: AbstractLaw, typical: Points, scale: np.ndarray, noise: Noise, step: float, horizon: float
) -> Habits:
    """From the noise model of the engine: the more process noise, the shorter the memory."""
    centre, count = np.mean(np.asarray(typical.x), axis=0), len(law.measured_states)
    absolute, process, relative = (
        np.zeros(len(scale)) + np.asarray(level)
        for level in (noise.measurement, noise.process, noise.relative)
    )
    absolute = np.maximum(absolute, 1e-6 * scale)
    measured = ((absolute**2 + relative**2 * (centre**2 + scale**2)) / scale**2)[:count].mean()
    drift = np.minimum((process / scale) ** 2 * min(step, 1e300), 1) / measured
    ratio = drift[:count].mean()
    gain = (np.sqrt(ratio**2 + 4 * ratio) - ratio) / 2  # The steady Kalman gain of a random walk.
    fastest = fastest_rate(law, typical)
    memory = min(4 / max(drift.max(), 1e-9), min(horizon, 30 / fastest) / step)
    widening = 1 / np.sqrt(1 - min(gain, 1 - 1e-9))
    levels = widening * absolute[:count], widening * np.maximum(relative[:count], 1e-12)
    return Habits(
        space=Space.linear(np.zeros(0), 1.0, scale),
        own_mean=(centre / scale)[None],
        own_precision=np.where(np.arange(len(scale)) < count, 1e-4, 0.25)[None],
        own_guess=np.full((1, len(scale)), np.nan),
        noise=Noise(levels[0], relative=levels[1]),
        gain=np.asarray(gain),
        density=np.asarray(STEPS_PER_FOLD * fastest),
        window=np.asarray(np.clip(memory, 4 * len(scale) // count, MOST_WINDOW), int),
        integrator=Integrator(np.asarray(1), stiff=False),
        precision=np.zeros(0),
        is_learned=np.ones(count, bool),
    )


def fastest_rate(law: AbstractLaw, points: Points) -> float:
    slopes = np.nan_to_num(np.asarray(_jacobians(law, points)), posinf=0, neginf=0)
    return float(np.quantile(np.abs(np.linalg.eigvals(slopes)).max(axis=1), 0.95)) + 1e-300


@cold_program
def _jacobians(law: AbstractLaw, points: Points) -> Any:
    return jax.vmap(jax.jacfwd(lambda x, u: law.rates(0 * x[0], x, u)))(points.x, points.u)
