"""Count the verdicts on data whose truth is known. The accuracy benchmarks measure the bands."""

import argparse

import jax

from . import verdicts

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust", description=__doc__)
    parser.add_argument("--draws", type=int, default=10, help="of each kind of data")
    parser.add_argument("--seed", type=int, default=0)
    jax.config.update("jax_enable_x64", True)
    verdicts.run(parser.parse_args())
