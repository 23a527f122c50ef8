"""From a user's equations or module, and the data, to a task for shooting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..._data import Trajectories
from ..._kernels import Points
from ..._laws import Coded, Symbolic
from ..._models.columns import columns_of, selected_columns
from ..._numerics.trees import trainable
from ..._shooting.batches import plain_member
from ..._shooting.course import Course, make_course, rounded_nodes
from ..._shooting.descent import Member, Task
from ..._shooting.law import AbstractLaw, Space, values_of
from ..._shooting.path import Integrator
from ..._solvers import Noise
from ..._symbolic import ODE

# On a log scale, a bound of zero or infinity lies this far from the guess.
_LOG_REACH = 40.0
_LEAST_STEPS = 46
_MOST_SLOPES = 10**8
_FARTHEST_START = 20


class Posed(NamedTuple):
    """Attributes:
    data: With the law's outputs and inputs as its columns.
    names: Of the parameters.
    """

    task: Task
    first: Member
    data: Trajectories
    names: tuple[str, ...]
    state_names: tuple[str, ...]


def pose_text(data: Trajectories, ode: ODE, noise: Noise | None) -> Posed:
    states = tuple(ode.system.rates)
    columns = columns_of(data, states)
    outputs, inputs, parameters = ode.bind(list(columns))
    free = {key: each for key, each in parameters.items() if each.is_free}
    held = {key: each.value for key, each in parameters.items() if not each.is_free}
    values, low, high = (
        np.array([getattr(p, k) for p in free.values()]) for k in ("value", "low", "high")
    )
    law = Symbolic(
        values, None, np.array([*held.values()]), ode.text, (*free,), (*held,), inputs, outputs
    )
    is_log, size = low >= 0, _sizes(values, np.nan_to_num(high - low, posinf=1))
    with np.errstate(all="ignore"):
        guess, low, high = (np.where(is_log, np.log(x), x / size) for x in (values, low, high))
    low = np.where(is_log & np.isinf(low), guess - _LOG_REACH, low)
    high = np.where(is_log & np.isinf(high), guess + _LOG_REACH, high)
    mean, deviation = np.reshape([p.prior or (0, np.inf) for p in free.values()], (-1, 2)).T
    space = Space(size, is_log, guess, low, high, mean, 1 / deviation, np.zeros(0))
    data = selected_columns(data, states, outputs, inputs)
    _check_start_time(data, law.start_time)
    per_run = tuple(k for k, parameter in enumerate(free.values()) if parameter.per_run)
    is_stated = np.array([key in ode.system.deviations for key in outputs])
    task, first = _posed(law, space, data, np.full(len(states), np.nan), noise, per_run, is_stated)
    return Posed(task, first, data, (*free,), states)


def pose_code(
    data: Trajectories,
    known: Callable[..., Any],
    observe: Callable[..., Any] | None,
    held: Any,
    start: Any,
    state_names: tuple[str, ...],
    noise: Noise | None,
) -> Posed:
    """`start` is a guess of each state, or NaN."""
    law = Coded(known, observe, data.xs.shape[-1], held=(held,))
    values = values_of(law)
    space = Space.linear(values, _sizes(values, 1.0), np.zeros(0))
    task, first = _posed(law, space, data, start, noise, (), np.zeros(law.measured, bool))
    names = [*_leaf_names(known, ""), *_leaf_names(observe, "observe")]
    return Posed(task, first, data, tuple(names), state_names)


def count_states(data: Trajectories, known: Callable[..., Any], least: int) -> int:
    """How many rates `known` gives. Indexing past the end of a short state is no error in JAX."""
    inputs = np.zeros((1, len(data.input_names)))
    for states in range(1, 101):
        try:
            jax.eval_shape(lambda p: p.evaluate(known), Points(np.zeros((1, states)), inputs))
            return states
        except (ValueError, TypeError, IndexError):
            continue
    return least


def _sizes(values: np.ndarray, otherwise: Any) -> np.ndarray:
    return np.where(values != 0, np.abs(values), np.minimum(otherwise, 1))


def _leaf_names(module: Any, prefix: str) -> list[str]:
    names = []
    for path, leaf in jax.tree.leaves_with_path(eqx.filter(module, trainable(module))):
        name = (prefix + jax.tree_util.keystr(path)).lstrip(".")
        names += [name + (str(list(index)) if index else "") for index in np.ndindex(leaf.shape)]
    return names


def _check_start_time(data: Trajectories, start: float | None) -> None:
    if start is None:
        return
    first, span = float(np.min(data.origin)), float(np.max(data.elapsed))
    if first < start:
        raise ValueError(
            f"The equations start at t = {start:g}, but the data has a sample at t = {first:g}. "
            "State the start at the first time, or leave the earlier samples out."
        )
    if (last := float(np.max(data.origin))) - start > _FARTHEST_START * max(span, last - first) > 0:
        raise ValueError(
            f"The equations start at t = {start:g}, long before the sample at t = {last:g}. State "
            f"the start as `x({first:.12g}) = ...`, or count each run's times from its start."
        )


def _posed(
    law: AbstractLaw,
    space: Space,
    data: Trajectories,
    start: np.ndarray,
    noise: Noise | None,
    per_run: tuple[int, ...],
    is_stated: np.ndarray,
) -> tuple[Task, Member]:
    ys, runs = np.asarray(data.xs, float), len(data)
    if not np.isfinite(ys).any(axis=(0, 1)).all():
        empty = data.state_names[np.argmin(np.isfinite(ys).any(axis=(0, 1)))]
        raise ValueError(f"The column {empty!r} has no measurements. Leave it out.")
    sizes = np.sqrt(np.nanmean(ys**2, axis=(0, 1)))
    sizes = np.where(sizes > 0, sizes, 1)
    starts = np.array(np.broadcast_to(start, (runs, start.shape[-1])))
    start_size = np.abs(np.nan_to_num(starts)).max(axis=0)
    start_size = np.where(start_size > 0, start_size, np.exp(np.log(sizes).mean()))
    starts = np.where(np.isnan(starts), start_size, starts)
    for output, state in enumerate(law.measured_states):
        if state >= 0:
            first = ys[np.arange(runs), np.isfinite(ys[..., output]).argmax(axis=1), output]
            starts[:, state] = np.where(np.isnan(first), np.nanmean(ys[..., output]), first)
            start_size[state] = sizes[output]
    is_open = law.open_starts(len(start_size))
    course = course_for(data, law, max(_LEAST_STEPS, ys.shape[1]))
    if (
        slopes := course.steps.size * starts.shape[1] * (len(space.size) + len(is_open))
    ) > _MOST_SLOPES:
        raise ValueError(
            f"Samples times states times unknowns may be {_MOST_SLOPES:,}, and is {slopes:,} "
            "here. Thin or average the samples, or fit fewer runs."
        )
    space = eqx.tree_at(lambda space: space.start_size, space, start_size[is_open])
    is_learned = ~is_stated & (noise is None)
    task = Task(law, space, Integrator(np.asarray(1), stiff=True), course, is_learned, per_run)
    own = np.hstack([np.zeros((runs, len(per_run))), (starts / start_size)[:, is_open]])
    first = plain_member(space.guess, own, _first_noise(noise, ys, sizes, is_stated))
    # Until the runs' spread is known, they may differ by about a half.
    return task, first._replace(own_precision=4.0 * (np.arange(own.shape[1]) < len(per_run)))


def course_for(data: Trajectories, law: AbstractLaw, steps: int) -> Course:
    return jax.device_get(
        make_course(data, law, rounded_nodes(steps + 2 * len(law.jump_times) + 1))
    )


def _first_noise(noise: Noise | None, ys: np.ndarray, sizes: np.ndarray, is_stated: Any) -> Noise:
    """With both an absolute and a relative level, so that every member has one structure."""
    spread = np.nanstd(ys, axis=(0, 1))
    absolute, relative = np.where(spread > 1e-6 * sizes, spread, sizes), np.zeros(len(sizes))
    if noise is not None:
        noise.check_states(len(sizes), len(sizes))
        if noise.log_measurement is None and noise.log_relative is None:
            raise ValueError(
                "Stated equations have no process noise: give `noise` a `measurement`."
            )
        relative += np.asarray(noise.relative)
        absolute = np.maximum(np.asarray(noise.measurement), 1e-9 * relative * sizes)
    absolute, relative = np.where(is_stated, 1, absolute), np.where(is_stated, 0, relative)
    return jax.device_get(Noise(absolute, relative=np.maximum(relative, 1e-9 * absolute / sizes)))
