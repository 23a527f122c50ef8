"""Run the physics benchmarks and print their tables in Markdown."""

import argparse

import jax

from . import constraints, coverage, design, structure

SUITES = {
    "constraints": (constraints.COLUMNS, constraints.rows),
    "structure": (structure.COLUMNS, structure.rows),
    "scarce_structure": (structure.COLUMNS, structure.scarce_rows),
    "coverage": (coverage.COLUMNS, coverage.rows),
    "smooth_coverage": (coverage.COLUMNS, coverage.smooth_rows),
    "design": (design.COLUMNS, design.rows),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.physics", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for name in options.suites:
        columns, rows = SUITES[name]
        print(f"\n## {name}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for row in rows(options.seeds):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
