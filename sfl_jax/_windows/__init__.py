"""Stencils laid over trajectories: the label map and the forcing operator."""

from .chain import Chain, flatten, run_bounds
from .make import make_windows
from .windows import Windows, residual, windows_on

__all__ = ["Chain", "Windows", "flatten", "make_windows", "residual", "run_bounds", "windows_on"]
