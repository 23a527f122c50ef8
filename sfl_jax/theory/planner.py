"""Choose a step size and a stencil before recording, by rehearsing on a pilot model.

The theorems cannot do this. Their noise is independent, whereas measurement noise largely cancels
between neighbouring labels and also moves the nodes. So both terms are measured.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._data import Trajectories
from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._models import simulate
from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, as_module, floating, replace, require_count
from .._regression.linear import expect, solve
from .._solvers import AbstractSolver, LowRank, Noise
from .._stencils import AbstractStencil, AdamsMoulton, CentredAdams
from .._windows import make_windows, residual
from .._windows.laws import DesignLaw, design_law, step_law
from .dense import require_between

_DEFAULT_RANK = 128
_STEP_FACTORS = 2 ** np.linspace(-3, 3, 13)


class Plan(NamedTuple):
    """The predicted errors of every candidate, and the best of them.

    Errors are time-weighted root mean squares, over draws too. A candidate that cannot be
    recorded or solved has an infinite one.

    Attributes:
        counts: The samples per trajectory at each step size.
        bias: What truncation adds to the field.
        statistical: The rest: noise, regularisation, and states that a short record never visits.
        errors: Both together.
    """

    stencils: tuple[AbstractStencil, ...]
    steps: Float[np.ndarray, " steps"]
    counts: np.ndarray
    statistical: Float[np.ndarray, "stencils steps"]
    bias: Float[np.ndarray, "stencils steps"]
    errors: Float[np.ndarray, "stencils steps"]

    @property
    def best(self) -> tuple[int, int]:
        """The position of the least error in the tables."""
        return divmod(int(np.argmin(self.errors)), len(self.steps))

    @property
    def stencil(self) -> AbstractStencil:
        return self.stencils[self.best[0]]

    @property
    def step(self) -> float:
        return float(self.steps[self.best[1]])

    @property
    def error(self) -> float:
        return float(self.errors[self.best])

    @property
    def at_edge(self) -> bool:
        """Whether the step is the first or last candidate, so that a better one may lie beyond."""
        return self.best[1] in (0, len(self.steps) - 1)


def plan(
    pilot: Callable[..., Any],
    data: Trajectories,
    kernel: AbstractKernel,
    noise: Noise,
    *,
    key: PRNGKeyArray,
    samples: int | None = None,
    duration: float | None = None,
    stencils: Sequence[AbstractStencil] | None = None,
    steps: ArrayLike | None = None,
    us: Callable[..., Any] | None = None,
    filter: AbstractFilter | None = None,
    solver: AbstractSolver | None = None,
    draws: int = 8,
) -> Plan:
    """The uniform step and the stencil with which `solve` makes the least error on a budget.

    Args:
        pilot: A rough field to rehearse on: a first fit, or a physical model.
        data: A pilot recording. The planned trajectories start where its own do, and the error is
            measured under its design law.
        kernel: As in `solve`.
        noise: The measurement noise to expect. `solve` is given it too.
        key: Draws the noise.
        samples: A budget of samples, shared among the trajectories.
        duration: Or a budget of recording time, shared likewise.
        stencils: The candidates: by default centred Adams rules of order 2, 4 and 6.
        steps: The candidates: by default 13, from an eighth of the pilot's mean to 8 times it.
        us: The smooth input to be applied, `us(t, x)`, if the system has any.
        filter: As in `solve`.
        solver: As in `solve`, but `LowRank(128)` by default.
        draws: How many recordings to rehearse for each candidate.
    """
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
    expect(noise, Noise, "noise", "`sfl.Noise(measurement=...)`")
    require_count(draws, "draws")
    if noise.log_process is not None:
        raise ValueError("The planner rehearses measurement noise only. Leave out `process`.")
    if (us is not None) != bool(data.input_names) or not (us is None or callable(us)):
        raise ValueError("Pass the planned input as `us(t, x)` if and only if the data has inputs.")
    stencils = (AdamsMoulton(1), CentredAdams(4), CentredAdams(6)) if stencils is None else stencils
    if not stencils or not all(isinstance(stencil, AbstractStencil) for stencil in stencils):
        raise ValueError("`stencils` must list at least one stencil, such as `sfl.BDF(2)`.")
    steps = float(step_law(data).moment(1)) * _STEP_FACTORS if steps is None else steps
    steps = np.sort([require_between(step, "steps") for step in np.ravel(steps)])
    starts = _starts(data)
    noise.check_states(starts.shape[1])
    counts = _counts(samples, duration, steps, len(starts))

    pilot, law, solver = as_module(pilot), design_law(data), solver or LowRank(_DEFAULT_RANK)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    # Every candidate meets the same noise, so that chance does not decide between them.
    shape = draws, len(starts), counts.max(), starts.shape[1]
    shocks = floating(rng.standard_normal(shape).astype(starts.dtype))
    table = np.full((3, len(stencils), len(steps)), np.inf)
    for column, (step, count) in enumerate(zip(steps, counts, strict=True)):
        clean = _record(pilot, starts, step, count, counts.max(), us, len(data.input_names))
        if clean is None:
            continue
        for row, stencil in enumerate(stencils):
            terms = _rehearse(pilot, clean, shocks, law, stencil, kernel, filter, noise, solver)
            table[:, row, column] = terms if np.isfinite(terms).all() else np.inf
    if not np.isfinite(table[2]).any():
        raise RuntimeError(
            "No candidate could be rehearsed: the pilot blows up, or the budget leaves too few "
            "samples for a window. Try other `steps`, a larger budget or a stable pilot."
        )
    return Plan(tuple(stencils), steps, counts, *table)


def _starts(data: Trajectories) -> Float[np.ndarray, "runs n"]:
    """The first complete sample of each trajectory that has one."""
    xs = np.asarray(floating(data.xs))
    complete = np.all(np.isfinite(xs), axis=2)
    return xs[np.arange(len(xs)), complete.argmax(axis=1)][np.any(complete, axis=-1)]


def _counts(samples: int | None, duration: float | None, steps: np.ndarray, runs: int) -> Any:
    if not steps.size:
        raise ValueError("`steps` is empty. Give at least one candidate, or leave it out.")
    if duration is None and samples is not None:
        require_count(samples, "samples", 2 * runs)
        return np.full(len(steps), samples // runs)
    if duration is None or samples is not None:
        raise ValueError("Give one budget: either `samples` or `duration`.")
    each = require_between(duration, "duration", runs * steps[0] * (1 - 1e-9)) / runs
    return np.floor(each / steps + 1e-9).astype(int) + 1


def _record(
    pilot: Any, starts: np.ndarray, step: float, count: int, length: int, us: Any, inputs: int
) -> Trajectories | None:
    """Noise-free samples, padded to `length` so that every step size reuses compiled code."""
    if count < 2:
        return None
    ts, mode = step * np.minimum(np.arange(length), count - 1), "smooth" if inputs else None
    # Any tighter, and the rounding in a learned pilot forces tiny steps.
    rtol = max(1e-10, 80 * float(jnp.finfo(starts.dtype).eps))
    scale = np.abs(starts).max() or 1.0
    rollout = simulate(
        pilot, floating(starts), ts, us, inputs=inputs, input_mode=mode, scale=scale, rtol=rtol
    )
    if not np.all(rollout.ok):
        return None
    levels = _applied(as_module(us), floating(ts), rollout.xs) if inputs else None
    mask = np.tile(np.arange(length) < count, (len(starts), 1))
    return Trajectories(ts, rollout.xs, levels, input_mode=mode, mask=mask)


@compiled
def _applied(us: Any, ts: Array, xs: Array) -> Float[Array, "runs time m"]:
    level = jax.vmap(lambda t, x: jnp.atleast_1d(jnp.asarray(us(t, x), x.dtype)))
    return jax.vmap(level, in_axes=(None, 0))(ts, xs)


@compiled
def _rehearse(
    pilot: Any,
    clean: Trajectories,
    shocks: Array,
    law: DesignLaw,
    stencil: AbstractStencil,
    kernel: AbstractKernel,
    filter: AbstractFilter | None,
    noise: Noise,
    solver: AbstractSolver,
) -> Float[Array, " 3"]:
    """The statistical term, the bias and the whole error. A failed solve makes them infinite."""
    defect, truth = residual(make_windows(clean, stencil), pilot), law.points.evaluate(pilot)
    states = clean.xs.reshape(-1, clean.xs.shape[2])
    deviation = jnp.sqrt(noise.sample_variance(states)).reshape(*clean.xs.shape[:2], -1)

    def squares(shock: Array) -> Array:
        noisy = replace(clean, xs=clean.xs + (deviation * shock).astype(shock.dtype))
        windows = make_windows(noisy, stencil)

        def learned(labels: Array) -> Array:
            rows = replace(windows, labels=labels)
            field = solve(rows, kernel, filter, noise=noise, solver=solver)
            return jnp.where(field.ok, field.rates(law.points), jnp.inf)

        # The solve is linear in its labels, so the defect's share of the error is its solution.
        estimate, bias = jax.vmap(learned)(jnp.stack([windows.labels, defect]))
        error = estimate - truth
        return jnp.sum(jnp.stack([error - bias, bias, error]) ** 2, axis=2) @ law.weights

    return jnp.sqrt(lax.map(squares, shocks).mean(axis=0))
