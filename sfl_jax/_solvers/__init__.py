"""The linear problem `labels = B F + noise`, and the ways to solve it."""

from .base import AbstractPosterior, AbstractSolver, AbstractSystem, Expansion, Solution
from .covariance import Covariance
from .default import default_solver
from .exact import Exact
from .iterative import Iterative
from .linear_problem import SEGMENT_ROWS, LinearProblem, Segments
from .low_rank import LowRank
from .noise import Noise
from .penalty import Penalty

__all__ = [
    "SEGMENT_ROWS",
    "AbstractPosterior",
    "AbstractSolver",
    "AbstractSystem",
    "Covariance",
    "Exact",
    "Expansion",
    "Iterative",
    "LinearProblem",
    "LowRank",
    "Noise",
    "Penalty",
    "Segments",
    "Solution",
    "default_solver",
]
