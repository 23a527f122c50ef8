"""The device that JAX computes on by default, and how much memory it has."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

# Where Linux states a container's limit, in the second and the first version of control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FEW_NUMBERS = 20_000


def default_device() -> Any:
    """It follows `jax.default_device`, which `jax.default_backend` does not."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def platform() -> str:
    return default_device().platform


def each(fn: Callable[..., Any], *batches: Any) -> Any:
    """Like `vmap`, for loops of unequal length. A CPU takes them in turn, so that none waits."""
    if platform() == "cpu":
        return jax.lax.map(lambda arguments: fn(*arguments), batches)
    return jax.vmap(fn)(*batches)


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_float64() -> bool:
    return platform() != "tpu"


def device_bytes() -> int:
    """The accelerator's memory, or what this process may use of the host's."""
    if limit := (default_device().memory_stats() or {}).get("bytes_limit"):
        return limit
    stated = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in stated if text.isdigit())])


def device_for(numbers: int) -> Any:
    """Where to run many small steps on this much data, unless the user has chosen a device.

    On little data an accelerator spends its time launching kernels, so the CPU takes over.
    """
    is_chosen = jax.config.values["jax_default_device"] is not None
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    if is_chosen or not has_cpu or numbers > _FEW_NUMBERS:
        return default_device()
    return jax.local_devices(backend="cpu")[0]
