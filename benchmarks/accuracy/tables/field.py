"""Field errors, and how many times lower they are than the best peer's."""

import numpy as np
from scipy.stats import gmean

from ..case import SFL
from ..field_suite import PEERS
from .markdown import grouped, median_of, table

METHODS = (SFL, *PEERS)
TARGET_RATIOS = {"noisy": 3, "clean": 100}
SUITE_TARGETS = {"textbook": 5, "standard": 5}


def error_of(result):
    return result.get("error", np.inf)


def geometric_mean(values):
    return float(gmean(values)) if values else None


def draw_ratio(draw):
    """Best peer's error over ours on one draw; None until every method has a result."""
    errors = {result["method"]: error_of(result) for result in draw}
    if set(errors) != set(METHODS):
        return None
    return min(errors[peer] for peer in PEERS) / errors[SFL]


def case_ratio(results):
    ratios = map(draw_ratio, grouped(results, lambda result: result["seed"]).values())
    return geometric_mean([ratio for ratio in ratios if ratio is not None])


def case_row(name, results):
    by_method = grouped(results, lambda result: result["method"])
    errors = [geometric_mean([error_of(r) for r in by_method.get(m, [])]) for m in METHODS]
    ours = by_method.get(SFL, [])
    covered = [result["coverage"] for result in ours if "coverage" in result]
    coverage = f"{np.mean(covered):.0%}" if covered else None
    return [name, *errors, case_ratio(results), coverage, len(ours), median_of("seconds", ours)]


def summary_row(kind, by_case, suite):
    ratios = {
        name: ratio
        for name, results in by_case.items()
        if name.endswith("-noise0") == (kind == "clean")
        and (ratio := case_ratio(results)) is not None
    }
    lost = ", ".join(f"{name} ({ratio:.2f})" for name, ratio in ratios.items() if ratio < 1)
    overall = geometric_mean(list(ratios.values()))
    target = SUITE_TARGETS.get(suite, TARGET_RATIOS[kind])
    return [kind, len(ratios), overall, target, lost or ("none" if ratios else None)]


def time_row(method, results):
    return [method, median_of("seconds", results), median_of("first_call_seconds", results)]


def tables(results):
    by_case = grouped(results, lambda result: result["case"])
    by_method = grouped(results, lambda result: result["method"])
    return [
        "Relative field error, as a geometric mean over seeds. The ratio is the best peer's error "
        f"on each draw over that of {SFL}.",
        table(
            ["Case", *METHODS, "Ratio", "In 95% band", f"{SFL} seeds", "Fit, s"],
            [case_row(*item) for item in by_case.items()],
        ),
        table(
            ["Data", "Cases", "Geometric mean ratio", "Target", "Lost (target: none)"],
            [summary_row(kind, by_case, results[0]["suite"]) for kind in TARGET_RATIOS],
        ),
        table(
            ["Method", "Median time with tuning, s", "First call, s"],
            [time_row(*item) for item in by_method.items()],
        ),
    ]
