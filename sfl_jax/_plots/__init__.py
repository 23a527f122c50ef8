"""Figures. Matplotlib loads with the first one."""

from .forecast import forecast
from .phase import phase_portrait
from .residuals import residuals
from .rollouts import rollouts
from .score import score
from .spectrum import spectrum

__all__ = ["forecast", "phase_portrait", "residuals", "rollouts", "score", "spectrum"]
