"""Figures. Matplotlib loads with the first one."""

from .phase import phase_portrait
from .residuals import residuals
from .rollouts import rollouts
from .spectrum import spectrum

__all__ = ["phase_portrait", "residuals", "rollouts", "spectrum"]
