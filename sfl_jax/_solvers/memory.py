"""Refuse, from shapes alone, a factorisation that cannot fit."""

from typing import Any

import numpy as np

from .._numerics.device import device_bytes
from .linear_problem import LinearProblem

# The matrix, its whitened form, its factor and a work copy. Gradients take a few more.
_COPIES = 4


def require_memory(entries: int, dtype: Any, unknowns: int, remedy: str) -> None:
    needed = working_bytes(entries, dtype)
    if needed > (limit := device_bytes()):
        raise MemoryError(
            f"A problem of {unknowns:,} unknowns needs about {needed / 2**30:,.0f} GiB, and this "
            f"device has {limit / 2**30:,.0f} GiB. {remedy}"
        )


def working_bytes(entries: int, dtype: Any) -> int:
    return _COPIES * entries * np.dtype(dtype).itemsize


def noise_groups(problem: LinearProblem, groups: int) -> int:
    """Outputs with different noise need matrices of their own, even if they share a kernel."""
    if problem.covariance is None or problem.is_coupled:
        return groups
    return max(groups, problem.covariance.variance.shape[1])
