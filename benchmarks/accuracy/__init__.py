"""Accuracy of sfl_jax beside tuned peers: `python -m benchmarks.accuracy --help`."""
