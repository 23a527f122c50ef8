"""Inputs for the next experiment, chosen for what they would reveal about the field."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.compiling import compiled
from .._numerics.device import has_float64
from .._numerics.trees import ArrayLike
from .field import Field

_DRAWS, _PATHS, _NODES, _TARGETS = 96, 4, 64, 128
_GUESSES, _STARTS, _STEPS = 24, 2, 25
# The noise of a rate at one node, over the least uncertainty that the data so far has left.
_NOISE = 3.0
# The cost of the mean squared distance outside the region, in widths of the region.
_STRAYING = 100.0
# The cost of a path that diverges, which outweighs any gain.
_DIVERGED = 1e6


class _Task(NamedTuple):
    """Attributes:
    draws: The leaves that differ among sampled fields, stacked; `common` holds the others.
    targets: The draws' covariance over the region; `None` without one.
    """

    model: Field
    draws: Any
    common: Any
    x0: Any
    ts: Any
    bounds: Any
    region: Any = None
    targets: Any = None
    noise: Any = None


def design_input(
    model: Field,
    x0: ArrayLike,
    ts: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    region: tuple[ArrayLike, ArrayLike] | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[np.ndarray, "time m"]:
    """Inputs for the next experiment: one row for each time, as the model's `input_mode` reads it.

    They maximise the information that the run is expected to give about the field. The true path
    may differ from the predicted ones, so only `low` and `high` are guaranteed.

    Args:
        model: From `fit` or `solve`, with inputs and a posterior.
        x0: Where the experiment starts.
        ts: Its sampling times.
        low: The least value of the inputs: one for all, or one for each.
        high: Likewise the greatest.
        region: The lowest and the highest value of each state that matters. The design then
            minimises the variance that is left in this box, and avoids leaving it.
        key: For the sampled fields and the starts of the search. By default, a fixed one.
    """
    if not isinstance(model, Field):
        raise TypeError(f"`model` must be a model from `sfl.fit`, got a {type(model).__name__}.")
    if not model.input_names:
        raise ValueError("This model has no inputs to design. Fit it to data with `us`.")
    if model.law is not None and model.law.uses_time:
        raise ValueError("This model depends on time. State that dependence as an input instead.")
    bounds = _box(low, high, model.input_names, "`low` and `high`")
    if (bounds[0] == bounds[1]).all():
        raise ValueError("`low` equals `high`, which leaves nothing to choose. Widen the bounds.")
    box = None if region is None else _region(region, model.state_names)
    start, times = np.array(x0, float, ndmin=1), np.asarray(ts, float)
    if start.shape != (len(model.state_names),) or not np.isfinite(start).all():
        raise ValueError(f"`x0` needs one finite value for each of {model.state_names}, got {x0}.")
    if times.ndim != 1 or len(times) < 2 or not (np.diff(times) > 0).all() or np.isinf(times).any():
        raise ValueError("`ts` must be one list of at least two finite, increasing times.")
    key = jax.random.key(0) if key is None else key
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    with jax.enable_x64(has_float64()):
        model = model.widened()
        task = _Task(model, *_sampled(model, key), start, times, bounds, box)
        levels = _search(task, rng)
    return np.clip(bounds[0] + levels * (bounds[1] - bounds[0]), *bounds)


def _box(low: Any, high: Any, names: tuple[str, ...], what: str) -> Any:
    try:
        box = np.stack([np.broadcast_to(np.asarray(x, float), len(names)) for x in (low, high)])
    except (TypeError, ValueError):
        box = np.full((2, 1), np.nan)
    if not (np.isfinite(box).all() and (box[0] <= box[1]).all()):
        raise ValueError(
            f"{what} must be finite, with one value for each of {names} or one for all, and the "
            f"low ones no greater than the high ones. Got {low} and {high}."
        )
    return box


def _region(region: Any, names: tuple[str, ...]) -> Any:
    if len(region) != 2:
        raise ValueError("`region` must be a pair: the states' lowest values, and their highest.")
    box = _box(region[0], region[1], names, "The two corners of `region`")
    if (box[0] == box[1]).any():
        raise ValueError("`region` needs some width in every state. Move its corners apart.")
    return box


def _sampled(model: Field, key: Any) -> tuple[Any, Any]:
    """What the draws share is kept once, so that their features are computed once."""
    model.sample(key)  # Its refusal is clearer outside of `vmap`.
    draws = jax.device_get(_draw(model, jax.random.split(key, _DRAWS)))
    differs = jax.tree.map(lambda x: eqx.is_array(x) and bool((x != x[:1]).any()), draws)
    draws, common = eqx.partition(draws, differs)
    if not jax.tree.leaves(draws):
        raise ValueError("Nothing in this model is uncertain, so no experiment can improve it.")
    return draws, jax.tree.map(lambda x: x[0, ...] if eqx.is_array(x) else x, common)


@compiled
def _draw(model: Field, keys: Any) -> Any:
    return eqx.filter_vmap(model.sample)(keys)


def _search(task: _Task, rng: np.random.Generator) -> np.ndarray:
    """The best levels, from 0 at `low` to 1 at `high`."""
    count, inputs = len(task.ts), task.bounds.shape[1]
    # Steps of every length, half of them between the bounds themselves.
    holds = np.geomspace(1, max(count / 2, 1), _GUESSES)[:, None]
    guesses = rng.uniform(size=(_GUESSES, count, inputs))
    guesses = np.take_along_axis(guesses, (np.arange(count) / holds).astype(int)[..., None], 1)
    guesses[::2] = guesses[::2].round()
    guesses[0] = 0.5
    xs, us = jax.device_get(_visited(task, guesses))
    reached = np.isfinite(xs).all(axis=2)
    least = np.quantile(np.asarray(task.model.std(xs[reached], us[reached])), 0.02, axis=0)
    noise = _NOISE * np.where(least > 0, least, np.inf)  # Zero is a rate that is known exactly.
    task = task._replace(noise=noise * np.sqrt(xs.shape[1] / count))
    if task.region is not None:
        points = [
            rng.uniform(box[0], box[1], (_TARGETS, box.shape[1]))
            for box in (task.region, task.bounds)
        ]
        # Each rate counts by its own size, as in the field error.
        sizes = np.linalg.norm(np.asarray(task.model(*points)), axis=0)
        gaps = np.asarray(_gaps(task, *points)) / np.where(sizes > 0, sizes, np.inf)
        targets = np.einsum("apn,bpn->ab", gaps, gaps)
        task = task._replace(targets=targets / max(np.trace(targets), 1e-300))
    costs = np.array([_cost_and_slope(task, guess)[0] for guess in guesses])
    if not np.isfinite(costs).any():
        raise RuntimeError(
            "The model diverges from `x0` under every input that was tried. Shorten `ts`, or "
            "narrow the bounds."
        )
    results = [_descended(task, guess) for guess in guesses[np.argsort(costs)[:_STARTS]]]
    return min(results, key=lambda result: result[0])[1]


def _descended(task: _Task, levels: Any) -> tuple[float, np.ndarray]:
    """Projected Adam. It keeps the best levels that it met, and stops where the path diverges."""
    adam = optax.adam(optax.linear_schedule(0.15, 0.03, _STEPS))
    state, best = adam.init(levels), (np.inf, levels)
    for _ in range(_STEPS):
        cost, slope = _cost_and_slope(task, levels)
        best = (float(cost), levels) if cost < best[0] else best
        if not np.isfinite(cost):
            break
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes integers and floats.
            step, state = adam.update(slope, state)
        levels = np.clip(levels + np.asarray(step), 0, 1)
    return best


def _path(task: _Task, model: Field, levels: Array) -> tuple[Array, Array]:
    """The states and inputs at the nodes, which are some of the samples."""
    count = len(task.ts)
    us = task.bounds[:1] + levels * (task.bounds[1:] - task.bounds[:1])
    xs = model.simulate(task.x0, task.ts, us, rtol=1e-4, max_steps=500 + 8 * count).xs
    nodes = np.linspace(0, count - 1, min(count, _NODES)).round().astype(int)
    return xs[nodes], us[nodes]


@compiled
def _visited(task: _Task, guesses: Any) -> tuple[Array, Array]:
    return jax.lax.map(lambda levels: _path(task, task.model, levels), guesses)


@compiled
def _gaps(task: _Task, xs: Any, us: Any) -> Float[Array, "draws points n"]:
    """A square root of the posterior covariance of the rates at these points."""
    rates = jax.vmap(lambda draw: eqx.combine(draw, task.common)(xs, us))(task.draws)
    return (rates - rates.mean(axis=0, keepdims=True)) / (_DRAWS - 1) ** 0.5


@compiled
def _cost_and_slope(task: _Task, levels: Array) -> tuple[Array, Array]:
    def cost(levels: Array, draw: Any) -> Array:
        xs, us = _path(task, eqx.combine(draw, task.common), levels)
        seen = (_gaps(task, xs, us) / task.noise[None, None]).reshape(_DRAWS, -1)
        # The precision of the draws' weights after the experiment. Before it, that is the identity.
        factor = jnp.linalg.cholesky(jnp.eye(_DRAWS, dtype=seen.dtype) + seen @ seen.T)
        if task.region is None:
            return -jnp.sum(jnp.log(jnp.diag(factor)))
        left = jnp.trace(jax.scipy.linalg.cho_solve((factor, True), task.targets))
        low, high = task.region[:1], task.region[1:]
        outside = (xs - jnp.clip(xs, low, high)) / (high - low)
        return jnp.log(left) + _STRAYING * jnp.mean(outside**2)

    # The true path is not the predicted one, so the cost is averaged over some that it may be.
    draws = jax.tree.map(lambda x: x[:_PATHS], task.draws)
    costs, slopes = jax.lax.map(lambda draw: jax.value_and_grad(cost)(levels, draw), draws)
    holds = jnp.isfinite(costs) & jnp.isfinite(slopes).all(axis=(1, 2))
    mean = jnp.where(holds.any(), jnp.where(holds, costs, _DIVERGED).mean(), jnp.inf)
    return mean, jnp.where(holds[:, None, None], slopes, 0).mean(axis=0)
