"""The calls of a `Field` that rest on its estimated parameters."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._kernels import Points
from .._laws import Coded, Symbolic
from .._numerics.trees import as_dtype, floating
from .._shooting.law import values_of, with_values
from .._symbolic import name
from .following import knows_start, law_of, with_law

if TYPE_CHECKING:
    from .field import Field


def _moved(field: "Field", change: Any) -> "Field":
    """By this much in the coordinates of the search."""
    assert field.estimate is not None
    law, space = law_of(field, len(field.state_names)), field.estimate.habits.space
    return with_law(
        field, with_values(law, space.natural(space.coordinates(values_of(law)) + change))
    )


def sampled_law(field: "Field", key: Any) -> "Field":
    """Parameters that differ by run are drawn for a new run."""
    estimate = field.estimate
    assert estimate is not None
    per_run, root = np.asarray(estimate.habits.per_run, int), estimate.root
    normals = jax.random.normal(key, (len(root) + len(per_run),), root.dtype)
    change = (
        (root @ normals[: len(root)]).at[per_run].add(estimate.run_spread * normals[len(root) :])
    )
    return _moved(field, change)


def law_variance(field: "Field", points: Points) -> Any:
    """Of the rates, to first order."""
    estimate = field.estimate
    assert estimate is not None
    if field.law is not None and field.law.uses_time:
        raise ValueError("This model depends on time, so take the spread of `model.sample(key)`.")
    root = jnp.asarray(estimate.root, points.x.dtype)
    slopes = jax.jacfwd(lambda z: _moved(field, root @ z).free_rates(points))(0 * root.sum(axis=0))
    return jnp.sum(slopes**2, axis=-1)


def with_run(field: "Field", run: int) -> "Field":
    if field.estimate is None or not field.estimate.habits.per_run:
        return field
    shifts, change = np.asarray(field.estimate.shifts), np.zeros_like(field.estimate.root[0])
    if not -len(shifts) <= run < len(shifts):
        raise IndexError(f"The model was fitted on {len(shifts)} runs, so it has no run {run}.")
    change[list(field.estimate.habits.per_run)] = shifts[run]
    return _moved(field, change)


def _law_inputs(field: "Field", u: Any, batch: tuple[int, ...], dtype: Any) -> Any:
    count = len(field.input_names)
    u = np.zeros(count) if u is None else floating(u)
    u = u[..., None] if count == 1 and u.shape[-1:] != (1,) else u
    u = jnp.broadcast_to(u, (*batch, count)).astype(dtype)
    return jnp.concatenate([u, u[..., np.asarray(field.law.taps if field.law else (), int)]], -1)


def start_of(field: "Field", u: Any) -> Any:
    law, dtype = field.law, field.scale.dtype
    if law is None or not knows_start(field):
        names = np.array(field.state_names)
        names = names if law is None else names[law.open_starts(len(names))]
        raise ValueError(f"No start is stated for {', '.join(names)}. `sfl.smooth` estimates one.")
    _require_inputs(field, u, lambda system: system.starts.values())
    t = jnp.asarray(law.start_time, dtype)
    return law.start(jnp.zeros(0, dtype), t, _law_inputs(field, u, (), dtype))


def outputs_of(field: "Field", x: Any, u: Any, t: Any) -> Any:
    if not isinstance(field.law, Symbolic | Coded):
        return x[..., : None if field.report is None else len(field.report.measurement_noise)]
    _require_inputs(field, u, lambda _: map(name, field.law.output_names))  # pyright: ignore
    batch = x.shape[:-1]
    flat = (
        jnp.broadcast_to(floating(t).astype(x.dtype), batch),
        x,
        _law_inputs(field, u, batch, x.dtype),
    )
    flat = (z.reshape(math.prod(batch), *z.shape[len(batch) :]) for z in flat)
    return jax.vmap(as_dtype(field.law, x.dtype).outputs)(*flat).reshape(*batch, -1)


def _require_inputs(field: "Field", u: Any, expressions: Any) -> None:
    needed = field.input_names
    if isinstance(law := field.law, Symbolic):
        used = {part.value for part in law.system.needs(*expressions(law.system))}
        needed = [key for key in law.input_names if key in used]
    if u is None and needed:
        raise ValueError(f"This depends on {', '.join(needed)}. Pass `u`: {field.input_names}.")
