"""`smooth` and `refine` for a model that shooting fitted, under any transformation."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._data import Trajectories
from .._kernels import Points
from .._numerics.compiling import compiled
from .._numerics.fixed_point import at_fixed_point, searched
from .._numerics.isolation import isolated
from .._numerics.linalg import add_diagonal, cholesky, rounding_ridge
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, is_traced, replace, require_count
from .._shooting.course import make_course, rounded_nodes
from .._shooting.descent import (
    Member,
    Task,
    covariance,
    descend,
    linearise,
    path_slopes,
    paths,
    stepped,
)
from .._shooting.law import with_values
from .._shooting.tracking import Habits, first_members, held, tracked
from .._solvers import Noise
from .following import law_of, matched, with_law
from .law_rollout import needs_clock
from .parameters import NORMAL_95

if TYPE_CHECKING:
    from .field import Field

_TRACED_BUDGET, _MOST_BUDGET, _NUDGED_STEPS = 4, 64, 5


def as_functions(field: "Field") -> tuple[Any, Any]:
    """Its rates and any observation, for the engine that has process noise."""
    law = field.law
    assert law is not None
    if needs_clock(law):
        raise ValueError(
            "This model depends on time, has a delay or jumps, so it cannot have process noise. "
            "Use `sfl.smooth(model, data)`, `sfl.refine` or `model.score`."
        )
    is_direct = law.measured_states == tuple(range(len(law.measured_states)))
    return eqx.Partial(_rates, field.widened()), None if is_direct else eqx.Partial(_outputs, law)


def _rates(field: "Field", x: Array, u: Array) -> Array:
    return field.free_rates(Points(x[None], u[None]))[0]


def _outputs(law: Any, x: Array, u: Array) -> Array:
    return law.outputs(jnp.zeros_like(x[0]), x, u)


def _posed(
    field: "Field", data: Trajectories, noise: Noise | None, budget: int | None
) -> tuple[Any, ...]:
    assert field.estimate is not None
    data, habits = matched(field, data), field.estimate.habits
    if noise is not None:
        noise.check_states(len(field.state_names), data.xs.shape[-1])
        habits = replace(habits, noise=noise)
    if budget is None:
        known = habits.density, habits.integrator.substeps, data.elapsed
        steps = np.inf if is_traced(known) else np.prod([np.asarray(x).max() for x in known])
        budget = (
            int(min(np.ceil(steps / data.xs.shape[1]), _MOST_BUDGET))
            if np.isfinite(steps)
            else _TRACED_BUDGET
        )
    require_count(budget := max(budget, 1), "nodes_per_sample")
    # A fixed number of steps, so that reverse mode can pass through them.
    habits = replace(habits, integrator=replace(habits.integrator, substeps=1))
    law = law_of(field, data.xs.shape[-1])
    nodes = rounded_nodes(budget * data.xs.shape[1] + 2 * len(law.jump_times) + 1)
    return law, habits, data, nodes


def _task(law: Any, habits: Habits, data: Trajectories, nodes: int, is_learned: Any) -> Task:
    course = make_course(data, law, nodes)
    is_learned = jnp.broadcast_to(is_learned, data.xs.shape[-1:])
    return Task(law, habits.space, habits.integrator, course, is_learned, habits.per_run)


def _differentiable(task: Task, member: Member, found: Member) -> Member:
    """`found` is the minimum. It is a fixed point of the step, which gives its derivative."""
    point, unravel = ravel_pytree((found.shared, found.own))

    def at(point: Array) -> Member:
        shared, own = unravel(point)
        return member._replace(shared=jnp.where(member.free, shared, member.shared), own=own)

    def update(point: Array) -> Array:
        moved = stepped(task, at(point), linearise(task, at(point)))[0]
        return ravel_pytree((moved.shared, moved.own))[0]

    return at(at_fixed_point(update, point, float(jnp.finfo(point.dtype).eps) ** 0.62, 100))


def smooth_law(
    field: "Field", data: Trajectories, noise: Noise | None, budget: int | None, std: bool
) -> tuple[Trajectories, Array | None]:
    law, habits, data, nodes = _posed(field, data, noise, budget)
    xs, deviations, status = _smooth(law, habits, data, nodes, std)
    status = first_failure(field.status, status)
    return replace(data, xs=xs, status=status, state_names=field.state_names), deviations


@compiled
@isolated
def _smooth(law: Any, habits: Habits, data: Trajectories, nodes: int, std: bool) -> tuple[Any, ...]:
    law, habits = as_dtype((law, habits), data.xs.dtype)
    task = held(_task(law, habits, data, nodes, False))
    members = first_members(task, habits, data)
    found = searched(tracked, task, members, float(jnp.finfo(data.xs.dtype).eps) ** 0.6)
    first = jax.tree.map(lambda x: x[0], members)._replace(
        own_mean=found.member.own_mean, own_precision=found.member.own_precision
    )
    member = _differentiable(task, first, found.member)
    path, course = paths(task, member), task.course

    def shown(states: Array) -> Array:
        def run(own: Array, ts: Array, xs: Array, us: Array) -> Array:
            own_law = task.run(course, member.gain).law_at(task.local(member.shared, own)[0])
            return jax.vmap(own_law.shown)(ts, xs, us)

        xs = course.at_samples(jax.vmap(run)(member.own, course.ts, states, course.us[:, :, 0]))
        return jnp.where(data.present[..., None], xs, jnp.nan)

    xs, deviations = shown(path.states), None
    if std:
        slopes = path_slopes(task, member, path)[1].states
        slopes = jax.vmap(lambda s: jax.jvp(shown, (path.states,), (s,))[1], -1, -1)(slopes)
        spread = covariance(linearise(task, member), member.free).own
        variance = jnp.einsum("rtna,rab,rtnb->rtn", slopes, spread, slopes)
        deviations = jnp.where(data.present[..., None], jnp.sqrt(variance), jnp.nan)
    is_finite = jnp.all(jnp.isfinite(xs) | ~data.present[..., None])
    return (
        xs,
        deviations,
        first_failure(data.status, failure_unless(is_finite, Status.STATES_NOT_CONVERGED)),
    )


def refine_law(
    data: Trajectories,
    field: "Field",
    noise: Noise | None,
    budget: int | None,
    steps: int,
    tune: bool,
) -> "Field":
    law, habits, data, nodes = _posed(field, data, noise, budget)
    refined = _refine(replace(field, report=None), law, habits, data, nodes, steps, tune)
    raise_on_failure(refined.status)
    return refined


def _descended(task: Task, first: Member, least_gain: Array, steps: int) -> tuple[Member, Array]:
    """A few nudged steps bring a poor start to the data. Also gives whether it converged."""

    def stage(member: Member, gain: Array) -> tuple[Member, Array]:
        start = member._replace(gain=jnp.maximum(gain, least_gain), damping=0 * gain)
        tolerance = jnp.where(gain > 0, 1.0, float(jnp.finfo(gain.dtype).eps) ** 0.6)
        end = descend(task, start, jnp.where(gain > 0, _NUDGED_STEPS, steps), tolerance)
        return end.member, end.is_done & jnp.isfinite(end.at.cost)

    found, converged = jax.lax.scan(stage, first, jnp.asarray([0.5, 0], least_gain.dtype))
    return found, converged[-1]


@compiled
@isolated
def _refine(
    field: "Field", law: Any, habits: Habits, data: Trajectories, nodes: int, steps: int, tune: bool
) -> "Field":
    field, law, habits = as_dtype((field, law, habits), data.xs.dtype)
    assert field.estimate is not None
    # The stored noise holds the drift too, so the level of what is left has to be found.
    drifts, count = habits.drift is not None, len(habits.per_run)
    task = _task(law, habits, data, nodes, (tune or drifts) & habits.is_learned)
    first = jax.tree.map(lambda x: x[0], first_members(task, habits, data))
    # The spread of new starts is unknown, and what had no uncertainty was switched off.
    loose = jnp.where(jnp.arange(first.own.shape[1])[None] < count, first.own_precision, 0)
    is_free = jnp.any(field.estimate.root != 0, axis=1)
    first = first._replace(free=is_free, own_precision=loose, precision=habits.precision)
    if drifts:  # A free start could stand in for drift, so runs that begin as usual are held there.
        found = searched(tracked, held(task), first_members(held(task), habits, data), 1e-2).member
        first = first._replace(
            own=found.own,
            own_mean=found.own_mean,
            own_precision=found.own_precision,
            drift=habits.drift,
        )

    found, is_converged = searched(_descended, task, first, habits.gain, steps)
    member = _differentiable(task, first, found)
    at = linearise(task, member)
    spread = covariance(at, is_free).shared
    unit = jnp.sqrt(jnp.where(is_free, jnp.diagonal(spread), 1))
    scaled = (spread / unit[:, None] / unit[None] + jnp.diag(1.0 - is_free.astype(unit.dtype)))[
        None
    ]
    root = (
        jnp.where(is_free, unit, 0)[:, None]
        * cholesky(add_diagonal(scaled, 10 * rounding_ridge(scaled)))[0]
    )
    named = len(field.estimate.names)
    reach = NORMAL_95 * jnp.where(is_free, unit, 0)[:named]
    level = linearise(task, member._replace(drift=None)).level if drifts else at.level
    noise = habits.noise.replace(
        measurement=level * habits.noise.measurement, relative=level * habits.noise.relative
    )
    estimate = replace(
        field.estimate,
        habits=replace(field.estimate.habits, noise=noise),
        root=root,
        bounds=jnp.stack([member.shared[:named] - reach, member.shared[:named] + reach]),
        is_profiled=jnp.zeros(named, bool),
        shifts=member.own[:, :count],
    )
    return replace(
        with_law(field, with_values(law, task.space.natural(member.shared))),
        estimate=estimate,
        recipe=replace(field.recipe, noise=noise),
        status=first_failure(
            data.status, field.status, failure_unless(is_converged, Status.NOT_CONVERGED)
        ),
    )
