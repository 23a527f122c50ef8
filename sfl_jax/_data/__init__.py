"""Measured trajectories, checked once at the boundary."""

from .trajectories import InputMode, Trajectories, seconds_since

__all__ = ["InputMode", "Trajectories", "seconds_since"]
