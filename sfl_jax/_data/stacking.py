"""Bring the shapes that users pass to one padded stack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.trees import is_traced


def _numbers(value: Any, name: str) -> Any:
    if is_traced(value):
        return _whole(jnp.asarray(value))
    try:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype.kind == "O" and array.size and name == "ts":
            array = _time_objects(array)
        if array.dtype.kind in "OUS":
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must hold numbers in a regular shape, with NaN for missing ones ({error}). "
            "For trajectories of different lengths, pass a list for each of `ts` and `xs`."
        ) from None
    if array.dtype.kind not in ("fiubmM" if name == "ts" else "fiubV"):
        raise ValueError(f"`{name}` must hold real numbers, but its type is {array.dtype}.")
    return array


def _whole(array: Any) -> Any:
    """Windows reach across any split, which a mesh's explicit axes refuse to do by themselves."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _time_objects(array: np.ndarray) -> np.ndarray:
    """Python's dates and durations as NumPy's."""
    first = array.flat[0]
    if getattr(first, "tzinfo", None) is not None:
        return np.vectorize(lambda stamp: stamp.timestamp())(array)
    if hasattr(first, "toordinal"):
        return array.astype("datetime64[us]")
    return array.astype("timedelta64[us]") if hasattr(first, "total_seconds") else array


def _is_list_of_runs(ts: Any) -> bool:
    if not isinstance(ts, list | tuple) or not ts or not all(np.ndim(t) > 0 for t in ts):
        return False
    return any(len(t) != 1 for t in ts)  # Otherwise it is one column of times.


def _channels_last(values: Any, shape: tuple[int, ...], name: str) -> Any:
    if values.shape == shape:
        return values[..., None]
    if values.shape[:-1] == shape:
        return values
    wanted = ", ".join(map(str, shape))
    hint = " Is it transposed?" if values.shape[::-1][:-1] == shape else ""
    raise ValueError(
        f"`{name}` has shape {values.shape}, but `ts` has shape {shape}: it needs one row per "
        f"time, shape ({wanted}, channels).{hint}"
    )


def _stack(ts: Any, channels: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    ts = _numbers(ts, "ts")
    channels = {name: _numbers(value, name) for name, value in channels.items()}
    xs = channels["xs"]
    if ts.ndim > 1 and ts.shape[-1] == 1 and ts.ndim >= xs.ndim:
        ts = ts[..., 0]
    if ts.ndim not in (1, 2):
        raise ValueError(f"`ts` must have shape (T,) or (B, T), got shape {ts.shape}.")
    if ts.ndim == 1 and xs.ndim == 3:  # One grid shared by a stack.
        ts = ts[None].repeat(len(xs), axis=0)
    channels = {name: _channels_last(value, ts.shape, name) for name, value in channels.items()}
    if ts.ndim == 1:
        return ts[None], {name: value[None] for name, value in channels.items()}
    return ts, channels


def padded_stack(ts: Any, channels: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
    """Times (B, T), each of `channels` as (B, T, width), and which samples are not padding."""
    if not _is_list_of_runs(ts):
        ts, channels = _stack(ts, channels)
        return ts, channels, np.ones(ts.shape, bool)

    for name, value in channels.items():
        if len(value) != len(ts):
            raise ValueError(f"`ts` lists {len(ts)} trajectories but `{name}` lists {len(value)}.")
    runs = []
    for k, times in enumerate(ts):
        try:
            runs.append(_stack(times, {name: value[k] for name, value in channels.items()}))
        except ValueError as error:
            raise ValueError(f"Trajectory {k}: {error}") from None
        if runs[-1][0].size == 0 or len(runs[-1][0]) != 1:
            raise ValueError(f"Trajectory {k} must be one series with at least one sample.")
    lengths = np.array([times.shape[1] for times, _ in runs])
    positions = np.arange(lengths.max())
    last_repeated = np.minimum(positions, lengths[:, None] - 1)
    index = np.cumsum(lengths)[:, None] - lengths[:, None] + last_repeated

    def join(parts: list[Any], name: str) -> Any:
        widths = sorted({part.shape[2:] for part in parts})
        if len(widths) > 1:
            raise ValueError(
                f"Every trajectory needs the same number of columns in `{name}`, but the shapes "
                f"have {widths[0][0]} and {widths[-1][0]}. Fill absent states with NaN."
            )
        return (jnp if is_traced(parts) else np).concatenate(parts, axis=1)[0][index]

    joined = {name: join([run[name] for _, run in runs], name) for name in channels}
    return join([times for times, _ in runs], "ts"), joined, positions < lengths[:, None]
