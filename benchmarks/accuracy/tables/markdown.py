"""Formatting shared by the tables."""

import numpy as np


def cell(value):
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "failed" if np.isinf(value) else f"{float(f'{value:.3g}'):g}"
    return str(value)


def table(header, rows):
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def median_of(name, results):
    values = [result[name] for result in results if name in result]
    return float(np.median(values)) if values else None


def grouped(results, key):
    groups = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def failures(results):
    return "\n".join(
        f"- {result['method']} raised on {result['case']}, seed {result['seed']}: "
        + result["failure"].splitlines()[0]
        for result in results
        if "failure" in result
    )
