"""Refuse, from shapes alone, a factorisation that cannot fit."""

from .._numerics.streaming import device_bytes
from .problem import LinearProblem

# The matrix, its whitened form, its factor and a work copy. Gradients take a few more.
_COPIES = 4


def require_memory(
    problem: LinearProblem, groups: int, size: int, remedy: str, beside: int = 0
) -> None:
    """For `groups` matrices of `size` rows, or as many as the noise asks for, and other entries."""
    if problem.covariance is not None and not problem.is_coupled:
        groups = max(groups, problem.covariance.variance.shape[1])
    needed = _COPIES * (groups * size**2 + beside) * problem.labels.dtype.itemsize
    if needed > (limit := device_bytes()):
        raise MemoryError(
            f"A problem of {size:,} unknowns needs about {needed / 2**30:,.0f} GiB, and this "
            f"device has {limit / 2**30:,.0f} GiB. {remedy}"
        )
