"""Runs cases, and stores and prints each result as soon as it is known."""

from . import results


def attempt(score):
    try:
        return score()
    except Exception as error:  # A method that raises has lost this case; the run goes on.
        return {"failure": f"{type(error).__name__}: {error}"}


def describe(value):
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run(suite, cases, methods, resume):
    for case in cases:
        for method, score in case.methods.items():
            if method not in methods:
                continue
            if resume and results.path_of(suite, case.name, case.seed, method).exists():
                continue
            scores = attempt(score)
            key = {"suite": suite, "case": case.name, "seed": case.seed, "method": method}
            results.store(key | scores)
            summary = "; ".join(f"{name} {describe(value)}" for name, value in scores.items())
            print(f"{suite} {case.name} seed {case.seed} {method}: {summary}", flush=True)
