"""The learned field and its rollouts."""

from .constraints import Baseline, Positivity
from .field import Field, Recipe
from .report import CANDIDATES, Report
from .rollout import Rollout, simulate

__all__ = [
    "CANDIDATES",
    "Baseline",
    "Field",
    "Positivity",
    "Recipe",
    "Report",
    "Rollout",
    "simulate",
]
