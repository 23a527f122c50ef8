"""Following new runs with a model that is held as it is: their starts, and their own parameters."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._data import Trajectories
from .._numerics.compiling import compiled
from .._numerics.device import each
from .._numerics.linalg import log_determinants
from .._numerics.trees import Stored, replace
from .._solvers import Noise
from .batches import plain_member
from .course import make_course, rounded_nodes
from .descent import Member, Task, descend, paths
from .law import AbstractLaw, Space, values_of
from .path import Integrator, Path

MOST_WINDOW, _STEPS = 512, 30
_MOST_NODES_PER_SAMPLE, _MOST_NODES = 16, 1024

paths_of = compiled(paths)


class Habits(eqx.Module):
    """What the training data says of any run.

    Attributes:
        own_mean: Rival priors for a run's own values. Its measurements decide between them.
        own_guess: Where each rival's search begins. NaN stands for the first measurement.
        noise: Of the misses while a run is followed.
        gain: How firmly the states follow the measurements; see `Run`.
        window: How many of a run's latest samples tell of its present state.
        density: Steps per unit of time that integrate the model accurately.
        precision: Of the weights' prior in the fit, which estimated the noise that `is_learned`.
        drift: The fit's `Member.drift`, which `refine` allows for again.
    """

    space: Space
    own_mean: Float[Stored, "rivals q"]
    own_precision: Float[Stored, "rivals q"]
    own_guess: Float[Stored, "rivals q"]
    noise: Noise
    gain: Float[Stored, ""]
    density: Float[Stored, ""]
    window: Int[Stored, ""]
    integrator: Integrator
    precision: Float[Stored, " p"]
    is_learned: Bool[Stored, " k"]
    per_run: tuple[int, ...] = eqx.field(static=True, default=())
    drift: Float[Stored, " k"] | None = None


class Followed(NamedTuple):
    """Runs that were simulated from their first `lead` samples.

    Attributes:
        data: Without the first `skipped` samples of each run, which are outside the window.
        surprise: For each run and output, the mean square of its misses over what was expected.
    """

    data: Trajectories
    lead: np.ndarray
    skipped: np.ndarray
    task: Task
    member: Member
    path: Path
    own_normal: np.ndarray
    surprise: np.ndarray

    def at_samples(self, values: Any) -> np.ndarray:
        return np.asarray(self.task.course.at_samples(values))


def held(task: Task) -> Task:
    """With only the parameters that runs have their own of, so that no other slopes are taken."""
    kept = np.asarray(task.per_run, int)
    space = jax.tree.map(lambda x: x[kept], replace(task.space, start_size=None))
    space = replace(space, start_size=task.space.start_size)
    return replace(task, space=space, per_run=tuple(range(len(kept))), varied=task.per_run)


def point_of(task: Task, law: AbstractLaw) -> Array:
    varied = range(len(task.space.size)) if task.varied is None else task.varied
    values = jnp.asarray(values_of(law)[np.asarray(varied, int)], task.course.ys.dtype)
    return task.space.coordinates(values)


def task_on(law: AbstractLaw, habits: Habits, data: Trajectories) -> Task:
    samples, span = data.present.shape[1], float(np.max(data.elapsed))
    if law.start_time is not None:
        span = float(np.max(data.origin + np.max(data.elapsed, axis=1))) - law.start_time
    needed = span * float(habits.density) * samples / np.max(np.sum(data.present, axis=1))
    most = max(_MOST_NODES_PER_SAMPLE * samples, _MOST_NODES)
    # Equal intervals get equal shares, so only whole multiples of the samples would be used.
    steps = samples * int(np.clip(np.ceil(needed / samples - 0.1), 1, most // samples))
    integrator = replace(habits.integrator, stiff=habits.integrator.stiff or needed > 4 * most)
    course = make_course(data, law, rounded_nodes(steps + 2 * len(law.jump_times) + 1))
    is_learned = np.zeros(data.xs.shape[-1], bool)
    return held(
        Task(law, habits.space, integrator, jax.device_get(course), is_learned, habits.per_run)
    )


def first_members(task: Task, habits: Habits, data: Trajectories) -> Member:
    """A batch with one for each rival prior. A measured state starts at its first measurement."""
    count, ys, outputs = len(task.per_run), data.xs, task.law.measured_states
    firsts = jnp.take_along_axis(ys, (ys == ys).argmax(axis=1)[:, None], axis=1)[:, 0]
    states = task.law.open_starts(habits.own_mean.shape[1] - count)
    source = np.array(
        [-1] * count + [outputs.index(k) if k in outputs else -1 for k in states], int
    )
    sizes = jnp.concatenate([jnp.ones(count, ys.dtype), task.space.start_size])
    measured = jnp.where(source[None] >= 0, firsts[:, source] / sizes[None], jnp.nan)
    shared = jnp.asarray(point_of(task, task.law), ys.dtype)

    def member(mean: Array, precision: Array, guess: Array) -> Member:
        mean, precision = (jnp.broadcast_to(x, measured.shape) for x in (mean, precision))
        own = jnp.where(jnp.isnan(guess)[None], measured, guess[None])
        plain = plain_member(shared, jnp.where(jnp.isnan(own), mean, own), habits.noise)
        return plain._replace(
            gain=habits.gain, free=~plain.free, own_mean=mean, own_precision=precision
        )

    return jax.vmap(member)(habits.own_mean, habits.own_precision, habits.own_guess)


class Tracked(NamedTuple):
    member: Member
    own_normal: Array
    surprise: Array


def tracked(task: Task, rivals: Member, tolerance: float) -> Tracked:
    """Each run's likeliest own values, under the prior that gives it the greatest evidence."""

    def descent(member: Member, first_gain: Array) -> tuple[Any, ...]:
        def stage(own: Array, setting: tuple[Array, Array]) -> tuple[Array, Any]:
            gain, steps = setting
            start = member._replace(own=own, gain=jnp.maximum(gain, member.gain))
            end = descend(task, start, steps, jnp.where(gain > 0, 0.1 * len(own), tolerance))
            return end.member.own, (end.at.misses, end.at.own_normal, jnp.isfinite(end.at.cost))

        steps = jnp.array([jnp.where(first_gain > member.gain, _STEPS // 3, -1), _STEPS])
        own, ends = jax.lax.scan(
            stage, member.own, (jnp.stack([first_gain, 0 * first_gain]), steps)
        )
        misses, normal, is_finite = (both[-1] for both in ends)
        unusual = (own - member.own_mean) ** 2 * member.own_precision
        volume = jax.vmap(_log_determinant)(normal) - jnp.log(
            jnp.maximum(member.own_precision, 1e-4)
        ).sum(1)
        cost = jnp.sum(misses**2, axis=(1, 2)) + unusual.sum(axis=1) + volume
        return (
            jnp.where(is_finite & jnp.isfinite(cost), cost, jnp.inf),
            own,
            normal,
            misses,
            unusual,
        )

    # The first is nudged at first, so that a poor guess of the unmeasured states finds the data.
    costs, *found = each(descent, rivals, jnp.zeros_like(rivals.gain).at[0].set(0.5))
    best = costs.argmin(axis=0), jnp.arange(costs.shape[1])
    own, normal, misses, unusual, mean, precision = (
        x[best] for x in (*found, rivals.own_mean, rivals.own_precision)
    )
    counts = jnp.maximum(jnp.sum(~jnp.isnan(task.course.ys), axis=1), 1).astype(own.dtype)
    # A start or an offset far from its prior is as much a surprise as a miss is.
    surprise = jnp.maximum(
        jnp.sum(misses**2, axis=1) / counts, unusual.max(axis=1, initial=0)[:, None] / 2
    )
    member = jax.tree.map(lambda x: x[0], rivals)._replace(
        own=own, own_mean=mean, own_precision=precision
    )
    return Tracked(member, normal, surprise)


def _log_determinant(matrix: Array) -> Array:
    return log_determinants(matrix[None]) if len(matrix) else jnp.zeros((), matrix.dtype)


@compiled
def _track(task: Task, habits: Habits, data: Trajectories) -> Tracked:
    return tracked(task, first_members(task, habits, data), 3e-3 * len(data.xs))


def masked(data: Trajectories, is_kept: np.ndarray) -> Trajectories:
    return replace(data, xs=np.where(is_kept[..., None], data.xs, np.nan))


def part(
    data: Trajectories, runs: np.ndarray, first: np.ndarray, end: np.ndarray, length: int = 0
) -> Trajectories:
    """Of each listed run, the samples from `first` to before `end`, padded to a round length."""
    present = np.asarray(data.present)
    order = np.argsort(~present, axis=1, kind="stable")
    steps = np.arange(rounded_nodes(max(int(np.max(end - first)), length) + 1) - 1)
    index = (
        runs[:, None],
        order[runs[:, None], np.minimum(first[:, None] + steps, end[:, None] - 1)],
    )
    present, elapsed = steps < (end - first)[:, None], np.asarray(data.elapsed, float)[index]
    us = None if data.us is None else np.asarray(data.us, float)[index]
    xs = np.where(present[..., None], np.asarray(data.xs, float)[index], np.nan)
    origin, elapsed = np.asarray(data.origin, float)[runs] + elapsed[:, 0], elapsed - elapsed[:, :1]
    return replace(
        data,
        run_labels=np.asarray(data.run_labels)[runs],
        origin=origin,
        elapsed=elapsed,
        rounding=0 * elapsed,
        xs=xs,
        us=us,
        present=present,
    )


def follow(law: AbstractLaw, habits: Habits, data: Trajectories, lead: np.ndarray) -> Followed:
    habits = replace(habits, drift=None)  # It is not used, and would compile another program.
    runs, counts = np.arange(len(data)), np.sum(data.present, axis=1)
    skipped = np.maximum(lead - habits.window, 0) * (law.start_time is None)
    # Shapes do not depend on the window, so that models of one structure share compiled code.
    room = int(np.max(np.minimum(lead, np.maximum(MOST_WINDOW, lead - skipped))))
    length = room + int(np.max(counts - lead))
    data, lead = part(data, runs, skipped, np.maximum(counts, 1), length), lead - skipped
    given = masked(data, np.arange(data.present.shape[1]) < lead[:, None])
    history = part(given, runs, 0 * runs, np.maximum(lead, 1), room)
    member, normal, surprise = jax.device_get(
        _track(task_on(law, habits, history), habits, history)
    )
    task = task_on(law, habits, given)
    path = jax.device_get(paths_of(task, member))
    return Followed(data, lead, skipped, task, member, path, normal, surprise)


def predict(law: AbstractLaw, habits: Habits, data: Trajectories, lead: np.ndarray) -> np.ndarray:
    """The outputs at each sample of `data`, which is from `part`; NaN before the window."""
    followed = follow(law, habits, data, lead)
    outputs = followed.at_samples(followed.path.outputs)
    rows = np.arange(data.xs.shape[1]) - followed.skipped[:, None]
    outputs = np.take_along_axis(outputs, rows.clip(0, outputs.shape[1] - 1)[..., None], axis=1)
    return np.where(rows[..., None] < 0, np.nan, outputs)
