"""Run the accuracy benchmarks and print their tables in Markdown."""

import argparse
from fnmatch import fnmatch
from pathlib import Path

import jax

from . import chaos, field_suite, measured, odebench, results, runner
from .case import SFL
from .tables import chaos as chaos_tables
from .tables import field as field_tables
from .tables import markdown
from .tables import measured as measured_tables
from .tables import odebench as odebench_tables

TABLES = {
    "field": field_tables.tables,
    "held_out": field_tables.tables,
    "textbook": field_tables.tables,
    "standard": field_tables.tables,
    "chaos": chaos_tables.tables,
    "odebench": odebench_tables.tables,
    "measured": measured_tables.tables,
}
METHODS = (
    SFL,
    *field_suite.PEERS,
    "physical_model",
    "zero",
    "exact_components",
    measured.PERTURBED,
)


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, help="to run; default: all")
    add("--cases", nargs="+", default=[""], help="parts of names, such as lorenz or 'ode0?-clean'")
    add(
        "--seeds",
        nargs="+",
        type=int,
        default=[0, 1, 2],
        help="default: 0 1 2; chaos, odebench and measured use only the first",
    )
    add("--data", type=Path, default=Path("../shared/data"), metavar="FOLDER")
    add("--resume", action="store_true", help="reuse stored results")
    add("--tables-only", action="store_true", help="run nothing; print what is stored")
    options = parser.parse_args()
    if {"chaos", "odebench", "measured"} & set(options.suites) and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder: pass --data, or --suites field held_out")
    return options


def all_cases(suite, options):
    if suite == "chaos":
        return chaos.cases(options.data, options.seeds[0])
    if suite == "odebench":
        return odebench.cases(options.data, options.seeds[0])
    if suite == "measured":
        return measured.cases(options.data, options.seeds[0])
    return field_suite.cases(suite, options.seeds)


def selected_cases(suite, options):
    return [
        case
        for case in all_cases(suite, options)
        if any(fnmatch(case.name, f"*{part}*") for part in options.cases)
    ]


def print_tables(suite, stored):
    for block in (f"## {suite}", *TABLES[suite](stored), markdown.failures(stored)):
        if block:
            print(f"\n{block}")


def main():
    jax.config.update("jax_enable_x64", True)
    options = parse_options()
    selection = {suite: selected_cases(suite, options) for suite in options.suites}
    if not any(selection.values()):
        raise SystemExit(f"No case of {options.suites} has a name matching {options.cases}.")
    if not options.tables_only:
        for suite, cases in selection.items():
            runner.run(suite, cases, options.methods, options.resume)
    for suite, cases in selection.items():
        if stored := results.load(suite, cases):
            print_tables(suite, stored)


if __name__ == "__main__":
    main()
