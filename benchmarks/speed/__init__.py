"""Speed of sfl_jax beside its peers: `python -m benchmarks.speed --help`."""
