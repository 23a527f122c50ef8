"""Linear estimators and their objectives. All work under `jit`, `vmap`, `grad` and `jvp`."""

from .linear import gcv, gram, neg_log_evidence, solve
from .path import FilterPath, solve_path

__all__ = [
    "FilterPath",
    "gcv",
    "gram",
    "neg_log_evidence",
    "solve",
    "solve_path",
]
