"""Run the benchmarks of stated equations and print their tables in Markdown."""

import argparse
from pathlib import Path

import jax

from . import published, simulated
from .peers import PEERS

PARTS = {
    "published": published.run,
    "starts": simulated.poor_starts,
    "coverage": simulated.coverage,
    "batch": simulated.batch,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mechanistic", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--data", type=Path, default=Path("../shared/data"), metavar="FOLDER")
    add("--cases", nargs="+", help="of the published problems, such as Boehm")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--budget", type=float, default=10, help="seconds for each peer on each problem")
    add("--draws", type=int, default=10, help="for each protocol")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for part in options.parts:
        print(f"\n## {part}\n")
        PARTS[part](options)


if __name__ == "__main__":
    main()
