"""From trajectories to windows: all at once on the device, or in parts on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data import InputMode, Trajectories
from .._numerics.compiling import compiled
from .._numerics.device import device_bytes
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import is_staging, is_traced, replace
from .._stencils import AbstractStencil, CentredAdams
from .chain import Chain, flatten
from .windows import Windows, windows_on

# Solving takes a few more copies of the windows, and their gradients a few more again.
_DEVICE_SHARE = 1 / 16
_PART_SAMPLES = 2**17


def make_windows(
    data: Trajectories, stencil: AbstractStencil | None = None, *, fallback: bool = True
) -> Windows:
    """Lay a stencil over trajectories.

    No window crosses from one trajectory to the next, or over an incomplete sample, a repeated
    time or a switch of a held input. Windows that would take more than a sixteenth of the
    device's memory stay on the host, from where `LowRank` streams them.

    Args:
        data: The trajectories.
        stencil: `CentredAdams(4)` by default.
        fallback: Use the trapezoid where a stretch is too short for the stencil, or its step
            ratios are extreme. If false, those intervals are dropped and the order never falls.
    """
    if not isinstance(data, Trajectories):
        raise TypeError(f"Expected `sfl.Trajectories(ts, xs)`, got {type(data).__name__}.")
    stencil = CentredAdams(4) if stencil is None else stencil
    needed = 2 if fallback else stencil.nodes
    if data.present.shape[1] < needed:
        raise ValueError(
            f"Too few samples: a window needs {needed}, but the longest trajectory has "
            f"{data.present.shape[1]}. Supply longer trajectories, or use a shorter stencil."
        )
    traced = is_traced(data.present)
    keep = np.arange(data.present.size) if traced else np.flatnonzero(np.asarray(data.present))
    keep = keep if keep.size else np.arange(2)
    numbers = keep.size * (3 * stencil.nodes + 2 * data.xs.shape[-1])
    large = numbers * data.xs.dtype.itemsize > _DEVICE_SHARE * device_bytes()
    on_host = large and not is_traced(data) and not is_staging()
    windows = (_on_host if on_host else _on_device)(data, keep, stencil, fallback)
    raise_on_failure(windows.status)
    return replace(windows, state_names=data.state_names, input_names=data.input_names)


@compiled
@isolated
def _on_device(data: Trajectories, keep: Any, stencil: AbstractStencil, fallback: bool) -> Windows:
    chain, adjacent = flatten(data, keep, len(keep)), jnp.roll(keep, -1) == keep + 1
    windows = _on_chain(chain, adjacent, stencil, data.input_mode, fallback)
    return replace(windows, status=first_failure(data.status, windows.status))


@compiled
def _on_chain(
    chain: Chain, adjacent: Array, stencil: AbstractStencil, mode: InputMode | None, fallback: bool
) -> Windows:
    complete = jnp.isfinite(chain.xs).all(axis=1)
    linked = chain.linked & adjacent & complete & jnp.roll(complete, -1) & (chain.steps > 0)
    # Unused nodes repeat a real one, so that kernels and known terms stay finite on them.
    source = jnp.where(complete, jnp.arange(len(complete)), jnp.argmax(complete))
    chain = Chain(chain.xs[source], chain.us[source], chain.steps, linked)
    return windows_on(chain, stencil, mode, fallback)


def _on_host(data: Trajectories, keep: Any, stencil: AbstractStencil, fallback: bool) -> Windows:
    data, margin = jax.device_get(data), stencil.nodes
    stride = 2 if data.input_mode == "held" else 1
    complete = np.argmax(np.isfinite(data.xs).all(axis=-1))
    size, whole = _PART_SAMPLES + 2 * margin + 1, None
    for start in range(0, len(keep), _PART_SAMPLES):
        first, count = max(start - margin, 0), min(_PART_SAMPLES, len(keep) - start)
        some = keep[first : start + count + margin]
        # Every part has one shape, and ends in a complete sample for unused nodes to repeat.
        chosen = np.pad(some, (0, size - len(some)), constant_values=complete)
        chain, adjacent = flatten(data, chosen, len(some)), np.roll(chosen, -1) == chosen + 1
        part = jax.device_get(_on_chain(chain, adjacent, stencil, data.input_mode, fallback))
        part = replace(part, index=part.index + stride * first, status=None)
        if whole is None:
            whole = jax.tree.map(
                lambda x: np.empty((len(x) // size * len(keep), *x.shape[1:]), x.dtype),
                part,
            )
        for target, values in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
            each = len(values) // size
            own = values[each * (start - first) :][: each * count]
            target[each * start : each * (start + count)] = own
    assert whole is not None
    status = first_failure(data.status, failure_unless(whole.valid.any(), Status.NO_WINDOWS))
    return replace(whole, status=np.asarray(status))
