"""How good a model's predictions are: beside simple baselines, and beside the noise."""
