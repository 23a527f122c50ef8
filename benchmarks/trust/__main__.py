"""Count verdicts, and score forecasts and their bands, on data whose truth is known."""

import argparse

import jax

from . import forecasts, verdicts

PARTS = {"verdicts": verdicts.run, "forecasts": forecasts.run}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--draws", type=int, default=10, help="of each kind of data")
    parser.add_argument("--seed", type=int, default=0)
    jax.config.update("jax_enable_x64", True)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)
