"""The learned field and its rollouts."""

from .field import Field, Recipe
from .rollout import Rollout, simulate

__all__ = ["Field", "Recipe", "Rollout", "simulate"]
