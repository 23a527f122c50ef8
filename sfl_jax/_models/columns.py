"""Finding a stated model's outputs and inputs among the data's columns, by name."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._data import Trajectories
from .._numerics.trees import is_traced, replace


def columns_of(data: Trajectories, states: Sequence[str]) -> dict[str, Any]:
    """Data whose columns were never named holds `states` in order, if there are that many."""
    names = data.state_names
    is_unnamed = names == tuple(f"x{k}" for k in range(len(names)))
    if is_unnamed and len(names) == len(states) and not set(names) & set(states):
        names = tuple(states)
    if len({*names, *data.input_names}) < len(names) + len(data.input_names):
        raise ValueError(f"Two columns share a name: {[*names, *data.input_names]}. Rename one.")
    columns = {name: data.xs[..., k] for k, name in enumerate(names)}
    us: Any = data.us
    return columns | {name: us[..., k] for k, name in enumerate(data.input_names)}


def selected_columns(
    data: Trajectories, states: Sequence[str], outputs: Sequence[str], inputs: Sequence[str]
) -> Trajectories:
    """An output that the data lacks is unmeasured. An input that was read as a state is held."""
    columns, xp = columns_of(data, states), jnp if is_traced(data) else np
    if missing := [name for name in inputs if name not in columns]:
        raise ValueError(f"The model needs the input {missing[0]!r}; the data has {list(columns)}.")
    if not columns.keys() & set(outputs):
        raise ValueError(f"The model gives {list(outputs)}, but the data has {list(columns)}.")
    unmeasured = xp.full_like(data.xs[..., 0], np.nan)
    xs = xp.stack([columns.get(name, unmeasured) for name in outputs], axis=-1)
    us = xp.stack([_filled(name, columns[name], data) for name in inputs], -1) if inputs else None
    mode = (data.input_mode or "held") if inputs else None
    names = {"state_names": tuple(outputs), "input_names": tuple(inputs)}
    return replace(data, xs=xs, us=us, input_mode=mode, **names)


def _filled(name: str, column: Any, data: Trajectories) -> Any:
    """An empty cell keeps the value above it, as for a dose that is written once."""
    if is_traced((column, data.present)):
        return jnp.where(data.present, column, 0)
    column, present = np.asarray(column), np.asarray(data.present)
    is_given = ~np.isnan(column)
    if (empty := present.any(axis=1) & ~is_given.any(axis=1)).any():
        raise ValueError(f"The input {name!r} is empty in run {empty.argmax()}. Fill it in.")
    rows = np.where(is_given, np.arange(column.shape[1]), is_given.argmax(axis=1)[:, None])
    return np.where(present, np.take_along_axis(column, np.maximum.accumulate(rows, 1), 1), 0)
