"""Refuse, from shapes alone, a factorisation that cannot fit."""

import jax
import psutil

from .problem import LinearProblem

# The matrix, its whitened form, its factor and a work copy. Gradients take a few more.
_COPIES = 4


def require_memory(problem: LinearProblem, groups: int, size: int, remedy: str) -> None:
    """For `groups` matrices of `size` rows, or as many as the noise asks for."""
    if problem.covariance is not None and not problem.is_coupled:
        groups = max(groups, problem.covariance.variance.shape[1])
    needed = _COPIES * groups * size**2 * problem.labels.dtype.itemsize
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit", psutil.virtual_memory().total)
    if needed > limit:
        raise MemoryError(
            f"A matrix of {size:,} rows needs about {needed / 2**30:,.0f} GiB, and this device has "
            f"{limit / 2**30:,.0f} GiB. {remedy}"
        )
