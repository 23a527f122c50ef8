"""How often the terms of chaotic systems are exact, and how close their coefficients are."""

from .markdown import grouped, median_of, table


def summary_row(kind, results):
    exact = sum(r.get("exact", False) for r in results) if "polynomial" in kind else None
    medians = (
        median_of(k, results) for k in ("coefficient_error", "published", "error", "seconds")
    )
    return [kind, len(results), exact, *medians]


def tables(results):
    groups = grouped(results, lambda result: result["case"].split("-", 1)[1])
    scores = ["Coefficient error", "Published", "Field error", "Fit, s"]
    keys = ("case", "exact", "coefficient_error", "published", "error", "seconds")
    return [
        "Medians over systems. The published error is the least among nine SINDy variants.",
        table(["Data", "Systems", "Exact", *scores], [summary_row(*g) for g in groups.items()]),
        table(["Case", "Exact", *scores], [list(map(result.get, keys)) for result in results]),
    ]
