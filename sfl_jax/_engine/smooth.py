"""The states under a given field, and the likelihood with the states integrated out."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._data import Trajectories
from .._models import Field
from .._models.following import matched
from .._models.refitting import as_functions, smooth_law
from .._numerics.compiling import compiled
from .._numerics.device import has_float64
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import (
    ArrayLike,
    as_dtype,
    as_module,
    floating,
    is_staging,
    is_traced,
    replace,
)
from .._regression.linear import expect
from .._solvers import SEGMENT_ROWS, Noise
from .._stencils import CentredAdams
from .dynamics import Dynamics, Given
from .estimate import estimate
from .nodes import Nodes, place_nodes
from .posterior import deviations_at
from .problem import Problem, State
from .refine import check_match
from .resolution import Resolution
from .separated import MOST_COUPLED_STATES
from .step import step

_MOST_STEPS, _MOST_NODES = 100, 4
_LOOSEST_TIE = 1000.0


class _Task(NamedTuple):
    data: Trajectories
    field: Any
    noise: Noise | None
    observe: Callable[..., Any] | None
    start: Array | None
    budget: int | None

    @classmethod
    def checked(
        cls, data: Any, field: Any, noise: Any, observe: Any, start: Any, budget: Any
    ) -> "_Task":
        expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
        expect(field, Callable, "model", "a model from `sfl.fit`, or a function `f(x)`")
        expect(noise, Noise | None, "noise", "`sfl.Noise(measurement=...)`")
        expect(observe, Callable | None, "observe", "a function `h(x)` or `h(x, u)`")
        if isinstance(field, Field) and field.law is not None:
            data, noise = matched(field, data), noise or field.noise
            start = field.expansion.centres.x.mean(axis=0) if start is None else start
            field, own_observe = as_functions(field)
            observe = observe or own_observe
        elif isinstance(field, Field):
            check_match(field, data, observe is None)
        elif noise is None:
            raise ValueError("A function has no noise of its own. Pass `noise=sfl.Noise(...)`.")
        elif observe is not None and start is None:
            raise ValueError(
                "With `observe`, pass `start`: a guess of the first state of each run."
            )
        if start is not None:
            start = jnp.atleast_1d(floating(start))
            least = data.xs.shape[-1] if observe is None else 1
            states = len(field.state_names) if isinstance(field, Field) else start.shape[-1]
            if start.shape not in ((states,), (len(data), states)) or states < least:
                raise ValueError(
                    f"`start` must hold every state, once or for each of the {len(data)} runs; got "
                    f"shape {start.shape}."
                )
        return cls(data, as_module(field), noise, as_module(observe), start, budget)


@overload
def smooth(
    model: Any,
    data: Trajectories,
    *,
    std: Literal[False] = False,
    noise: Noise | None = None,
    observe: Any = None,
    start: Any = None,
    nodes_per_sample: int | None = None,
) -> Trajectories: ...


@overload
def smooth(
    model: Any,
    data: Trajectories,
    *,
    std: Literal[True],
    noise: Noise | None = None,
    observe: Any = None,
    start: Any = None,
    nodes_per_sample: int | None = None,
) -> tuple[Trajectories, Float[Array, "runs time n"]]: ...


def smooth(
    model: Field | Callable[..., Any],
    data: Trajectories,
    *,
    noise: Noise | None = None,
    observe: Callable[..., Any] | None = None,
    start: ArrayLike | None = None,
    nodes_per_sample: int | None = None,
    std: bool = False,
) -> Trajectories | tuple[Trajectories, Float[Array, "runs time n"]]:
    """The most probable path through `data` under a model: every state at every time.

    It removes noise and outliers, fills missing entries, and supplies the velocities and hidden
    states that a rollout needs at its start. A failure raises, or sets `status` under `jit`.

    Args:
        model: From `fit` or `solve`; or any function or module `f(x)`, or `f(x, u)` with inputs.
        data: The measurements. Columns left out at the end count as unmeasured.
        noise: By default the model's own or, if it has none, 1% of each state's size.
        observe: What the columns measure, `h(x)` or `h(x, u)`, if they are not the states.
        start: A guess of the first state, or of each run's. A function needs it if some states
            are not columns of the data. The result does not depend on it, if it is near enough.
        nodes_per_sample: As in `refine`. By default 4, of which long data uses only those it needs.
        std: Return a pair: the path, and the standard deviation of each entry of its `xs`. That
            takes the model and the noise as exact. It handles up to 24 states.
    """
    smoothed, deviations = _smoothed(model, data, noise, observe, start, nodes_per_sample, std)
    raise_on_failure(smoothed.status)
    return smoothed if deviations is None else (smoothed, deviations)


def smoothed_if_possible(
    model: Any,
    data: Trajectories,
    noise: Noise | None = None,
    observe: Any = None,
    start: Any = None,
    budget: int | None = None,
) -> Trajectories:
    """Where the search did not converge, this has that status and the best path that it found."""
    return _smoothed(model, data, noise, observe, start, budget, False)[0]


def _smoothed(
    model: Any, data: Trajectories, noise: Any, observe: Any, start: Any, budget: Any, std: bool
) -> tuple[Trajectories, Array | None]:
    is_plain = observe is None and start is None and (noise is None or noise.log_process is None)
    if isinstance(model, Field) and model.law is not None and is_plain:
        return smooth_law(model, data, noise, budget, std)
    task = _Task.checked(data, model, noise, observe, start, budget)
    # A model's weights may cancel. A user's function may hold tracers, and has its own precision.
    wide = isinstance(model, Field) and not (is_traced(task) or is_staging()) and has_float64()
    with jax.enable_x64(wide or jax.dtypes.canonicalize_dtype(float) == np.float64):
        task = task._replace(data=as_dtype(task.data, np.float64)) if wide else task
        values, status = _smooth(task, bool(std))
        xs, deviations = as_dtype(jax.device_get(values), data.xs.dtype) if wide else values
    own = data.state_names if observe is None else ()
    names = (*own, *(f"x{k}" for k in range(len(own), xs.shape[-1])))
    names = model.state_names if isinstance(model, Field) else names
    return replace(data, xs=xs, status=status, state_names=names), deviations


def neg_log_likelihood(
    data: Trajectories,
    field: Field | Callable[..., Any],
    noise: Noise,
    *,
    observe: Callable[..., Any] | None = None,
    start: ArrayLike | None = None,
    nodes_per_sample: int = 2,
) -> Float[Array, ""]:
    """The negative log density of the measurements under a field, in nats: a loss for any model.

    The states are integrated out by Laplace's method, with a flat prior on each run's start.
    Gradients reach the field, `observe`, the noise and the data. A failure raises, or under `jit`
    gives infinity and a gradient of zero. The other arguments are those of `smooth`.

    Args:
        field: Any function or module `f(x)`, or `f(x, u)` with inputs.
        noise: Process noise lets a field that is still wrong follow the data.
    """
    expect(noise, Noise, "noise", "`sfl.Noise(measurement=...)`")
    task = _Task.checked(data, field, noise, observe, start, nodes_per_sample)
    value, status = _neg_log_likelihood(task)
    raise_on_failure(status)
    return value


def _estimated(task: _Task, adapts: bool) -> tuple[Problem, Nodes, State, Array]:
    """Nodes and a stencil that adapt to the field would make a likelihood jump."""
    data, field, noise, observe, start, budget = task
    field = field.widened() if isinstance(field, Field) else field
    field, noise, observe, start = as_dtype((field, noise, observe, start), data.xs.dtype)
    statuses = [data.status]
    if isinstance(field, Field):
        given, typical = Given.of(field), field.expansion.centres.x.mean(axis=0)
        noise = noise or field.noise or Noise(field.scale / 100)
        statuses.append(field.status)
    else:
        given, typical = Given(field), jnp.nan_to_num(jnp.nanmean(data.xs, axis=(0, 1)))
    assert noise is not None
    stencil = CentredAdams(4 if data.input_mode == "held" else 6)
    start = lax.stop_gradient(typical if start is None else start)
    noise.check_states(start.shape[-1], None if observe is None else data.xs.shape[-1])
    # Only whole segments are skipped, and the resolution knows nothing of inputs or of `observe`.
    may_thin = budget is None and data.present.size * _MOST_NODES > SEGMENT_ROWS
    may_thin &= observe is None and data.us is None
    resolve = functools.partial(
        Resolution.of, given, noise.measurement if may_thin else 0.0, stencil
    )
    options = observe is None, resolve if adapts else None, may_thin
    nodes = place_nodes(
        data, stencil, _MOST_NODES if budget is None else budget, given, start, *options
    )
    scale = field.scale if isinstance(field, Field) else _spread(nodes)
    is_many = len(scale) > MOST_COUPLED_STATES
    if is_many and observe is not None:
        raise ValueError(f"`observe` takes up to {MOST_COUPLED_STATES} states, got {len(scale)}.")
    problem = Problem(
        Dynamics(given),
        noise,
        scale,
        observe,
        units=scale if is_many else None,
        loosest_tie=_LOOSEST_TIE,
    )
    state, converged = estimate(problem, nodes.segments, State(nodes.guess, None), _MOST_STEPS)
    statuses += [
        failure_unless(nodes.segments.windows.valid.any() & data.mask.any(), Status.NO_WINDOWS),
        failure_unless(converged, Status.STATES_NOT_CONVERGED),
    ]
    return problem, nodes, state, first_failure(*statuses)


def _spread(nodes: Nodes) -> Float[Array, " n"]:
    """Of the guess; for a state that is constant there, its size."""
    xs, active = nodes.grid.chain.xs, nodes.grid.active[:, None]
    size = jnp.sqrt(jnp.mean(xs**2, axis=0, where=active))
    spread = jnp.maximum(jnp.std(xs, axis=0, where=active), size / 100)
    return jnp.where(spread > 0, spread, 1)


@compiled
@isolated
def _smooth(task: _Task, std: bool) -> tuple[tuple[Array, Array | None], Array]:
    problem, nodes, state, status = _estimated(task, adapts=True)
    xs = nodes.at_samples(state.states, task.data)
    if not std:
        return (xs, None), status
    if not problem.coupled:
        raise ValueError(f"`std=True` takes up to {MOST_COUPLED_STATES} states. Leave it out.")
    deviations = nodes.at_samples(deviations_at(problem, nodes.segments, state), task.data)
    is_sound = jnp.all((deviations > 0) | ~task.data.present[..., None])
    status = first_failure(status, failure_unless(is_sound, Status.FACTORISATION_FAILED))
    return (xs, jnp.where(status == 0, deviations, jnp.nan)), status


@compiled
@isolated
def _neg_log_likelihood(task: _Task) -> tuple[Array, Array]:
    problem, nodes, state, status = _estimated(task, adapts=False)
    if not problem.coupled:
        raise ValueError(f"`neg_log_likelihood` takes up to {MOST_COUPLED_STATES} states.")
    value = step(problem, nodes.segments, state, search=False).neg_log_evidence
    status = first_failure(status, failure_unless(jnp.isfinite(value), Status.STATES_NOT_CONVERGED))
    return jnp.where(status == 0, value, jnp.inf), status
