from .._kernels import AbstractKernel
from .._windows import Windows
from .base import AbstractSolver
from .exact import Exact
from .low_rank import LowRank

_MOST_EXACT_ROWS = 4096
_DEFAULT_RANK = 512


def default_solver(
    windows: Windows, kernel: AbstractKernel, coupled: bool = False
) -> AbstractSolver:
    """Chosen from shapes alone, so it is the same on every machine."""
    rows, states = windows.labels.shape
    if coupled or kernel.kind(windows.nodes) == "matrix":
        rows *= states
    finite = kernel.is_finite(states, windows.nodes.u.shape[1])
    return Exact() if rows <= _MOST_EXACT_ROWS and not finite else LowRank(_DEFAULT_RANK)
