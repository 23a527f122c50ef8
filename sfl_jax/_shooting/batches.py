"""Members on the host, and the batches of one size in which the device descends them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._numerics.compiling import compiled, on_all_cores
from .._numerics.device import platform
from .._solvers import Noise
from .descent import Descent, Member, Task, descend

BATCH, _SMALL_TASK = 8, 2500


def plain_member(shared: Any, own: Any, noise: Noise) -> Member:
    """With everything free, no nudging, and no prior but a pull towards this `own`."""
    zero = np.zeros((), own.dtype)
    return Member(
        shared=shared,
        own=own,
        gain=zero,
        free=np.ones(len(shared), bool),
        precision=np.zeros(len(shared), own.dtype),
        own_mean=own,
        own_precision=np.zeros(own.shape[1], own.dtype),
        noise=noise,
        damping=zero,
        caution=zero + 1,
    )


def is_small(task: Task) -> bool:
    """Whether it is cheap enough to descend from several starts at a time."""
    return task.course.steps.size <= _SMALL_TASK


def descend_all(
    task: Task, members: Sequence[Member], steps: int, tolerance: float = 1e-3
) -> list[Descent]:
    """A CPU gives each member a thread, so that none waits. An accelerator takes full batches."""
    dtype, results = task.course.ys.dtype, []
    members = jax.tree.map(lambda x: _as_floats(np.asarray(x), dtype), list(members))
    least_gain = np.asarray(tolerance, dtype)
    if platform() == "cpu" or not is_small(task):
        return on_all_cores(descend, [(task, m, np.asarray(steps), least_gain) for m in members])
    for start in range(0, len(members), BATCH):
        some = members[start : start + BATCH]
        stacked = jax.tree.map(lambda *x: np.stack(x), *some, *[some[0]] * (BATCH - len(some)))
        limits = np.where(np.arange(BATCH) < len(some), steps, -1)  # Padding takes no step.
        found = _descend_batch(task, stacked, limits, least_gain)
        leaves, structure = jax.tree.flatten(jax.device_get(found))
        results += [structure.unflatten([x[k, ...] for x in leaves]) for k in range(len(some))]
    return results


def _as_floats(array: np.ndarray, dtype: Any) -> np.ndarray:
    return array if array.dtype == bool else array.astype(dtype)


@compiled
def _descend_batch(task: Task, members: Member, steps: Any, tolerance: Any) -> Descent:
    return jax.vmap(lambda member, most: descend(task, member, most, tolerance))(members, steps)


def restarted(member: Member, **changes: Any) -> Member:
    """With other settings, which make its damping stale."""
    return member._replace(damping=np.zeros(()), **changes)


def persistence(misses: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The correlation of each output's successive misses, which are `(runs, nodes, outputs)`."""
    found = []
    for column, is_seen in zip(np.moveaxis(misses, 2, 0), np.moveaxis(seen, 2, 0), strict=True):
        values, same_run = column[is_seen], np.diff(np.nonzero(is_seen)[0]) == 0
        products = (values[1:] * values[:-1])[same_run]
        found.append(products.sum() / max(values @ values, 1e-300))
    return np.array(found)


def redundancy(misses: np.ndarray, seen: np.ndarray) -> float:
    """How many successive measurements say as much as one independent one would."""
    counts = seen.sum(axis=(0, 1))
    rho = float(persistence(misses, seen) @ counts / max(counts.sum(), 1))
    # A correlation that chance could give counts as none.
    rho = min(rho, 0.98) if rho > 2.5 / np.sqrt(max(counts.sum(), 1)) else 0.0
    return (1 + rho) / (1 - rho)
