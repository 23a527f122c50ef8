"""Check the theory against exact flows: print tables in Markdown, and save plots."""

import argparse
import time
from pathlib import Path

import jax
from matplotlib.figure import Figure

from . import coverage, floor, lifts, order, planning, rates

EXPERIMENTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (lifts, order, rates, floor, planning, coverage)
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.theory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--plots", type=Path, default=Path("benchmarks/results/theory"))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    options.plots.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        experiment, start = EXPERIMENTS[name], time.process_time()
        results = experiment.measure()
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        experiment.plot(results, figure)
        for axes in figure.axes:
            axes.tick_params(which="minor", labelbottom=False)
        figure.savefig(options.plots / f"{name}.png", dpi=80)
        print(f"## {name} ({time.process_time() - start:.0f} s of CPU)\n")
        print(experiment.report(results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
