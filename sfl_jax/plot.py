"""Pictures of a model and its data. Each function returns a Matplotlib figure."""

from ._plots import phase_portrait, residuals, rollouts, spectrum

__all__ = ["phase_portrait", "residuals", "rollouts", "spectrum"]
