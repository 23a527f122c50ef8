"""Pictures of a model and its data. Each function returns a Matplotlib figure."""

from ._plots import forecast, phase_portrait, residuals, rollouts, score, spectrum

__all__ = ["forecast", "phase_portrait", "residuals", "rollouts", "score", "spectrum"]
