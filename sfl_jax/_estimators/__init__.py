"""Pure estimators and objectives: all of them work under `jit`, `vmap`, `grad` and `jvp`."""

from .linear import gcv, gram, neg_log_evidence, solve
from .path import FilterPath, solve_path
from .refine import refine
from .smooth import smooth

__all__ = [
    "FilterPath",
    "gcv",
    "gram",
    "neg_log_evidence",
    "refine",
    "smooth",
    "solve",
    "solve_path",
]
