"""Shares of ODEBench systems whose simulated paths pass."""

from ..case import SFL
from ..odebench import PASSING_R2, TASKS
from .markdown import grouped, median_of, table

TARGETS = {"clean": "95% / 80%", "noisy": "88% / 62%"}


def missed(task, results):
    """The systems that did not pass, which includes those whose fit raised."""
    return [r["case"].split("-")[0] for r in results if not r.get(task, 0) > PASSING_R2]


def row(condition, method, results):
    shares = " / ".join(f"{1 - len(missed(task, results)) / len(results):.1%}" for task in TASKS)
    target = TARGETS[condition] if method == SFL else None
    raised = sum("failure" in result for result in results)
    return [condition, method, len(results), shares, target, raised, median_of("seconds", results)]


def tables(results):
    groups = grouped(results, lambda result: (result["case"].split("-")[1], result["method"]))
    header = ["Data", "Method", "Systems", " / ".join(TASKS), "Target", "Raised", "Median fit, s"]
    return [
        f"Share of systems with R² above {PASSING_R2}. Noisy is 5% noise with half the points "
        "dropped. PySINDy is tuned on the true paths.",
        table(header, [row(*key, group) for key, group in groups.items()]),
        "\n".join(
            f"- Missed {task}, {condition}: {', '.join(missed(task, group)) or 'none'}"
            for (condition, method), group in groups.items()
            for task in TASKS
            if method == SFL
        ),
    ]
