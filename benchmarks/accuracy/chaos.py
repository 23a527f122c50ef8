"""Chaotic systems from dysts: the terms of the polynomial ones, and the field of the others."""

import json
import zlib
from functools import cache, partial

import numpy as np
import sympy

from .case import SFL, Case, timed
from .field_suite import Problem, fit
from .truth import integrate

NOISE_PERCENTS = {"polynomial": (1, 10)}
RUNS, SAMPLES, SAMPLES_PER_PERIOD = 5, 1000, 100


def draw_problem(system, noise_percent, seed):
    """Successive stretches of one path on the attractor; a further one is the test."""
    rng = np.random.default_rng([zlib.crc32(system["name"].encode()), noise_percent, seed])
    rates = sympy.lambdify([sympy.symbols(system["states"])], sympy.sympify(system["rhs"]))

    def field(x):
        return np.array(rates(x.T)).T

    ts = np.arange((RUNS + 1) * SAMPLES) * system["period"] / SAMPLES_PER_PERIOD
    *runs, test = np.split(integrate(field, system["start"], ts), RUNS + 1)
    size = np.sqrt(np.mean(np.square(runs), axis=(0, 1))).mean()
    xs = runs + noise_percent / 100 * size * rng.standard_normal(np.shape(runs))
    return Problem(np.tile(ts[:SAMPLES], (RUNS, 1)), xs, test, field(test))


def polynomial_scores(system, equations):
    """Whether the terms are the true ones, and the relative spectral error of the coefficients."""
    true = [
        {str(term): float(c) for term, c in sympy.expand(rate).as_coefficients_dict().items()}
        for rate in system["rhs"]
    ]
    found = list(equations.terms.values())
    terms = sorted({term for row in true + found for term in row})
    wanted, got = (
        np.array([[row.get(term, 0) for term in terms] for row in rows]) for rows in (true, found)
    )
    is_whole = not any(equations.kernel_share.values())
    return {
        "exact": is_whole and list(map(set, true)) == list(map(set, found)),
        "coefficient_error": float(np.linalg.norm(got - wanted, 2) / np.linalg.norm(wanted, 2)),
    }


def score_sfl(system, noise_percent, problem):
    model, seconds = timed(fit, problem.ts, problem.xs)
    scores = {
        "error": problem.error(model),
        "seconds": seconds,
        "equations": str(model.equations()),
    }
    if system["kind"] != "polynomial":
        return scores
    published = {"published": system["published"]} if noise_percent == 1 else {}
    return scores | polynomial_scores(system, model.equations()) | published


def make_case(system, noise_percent, seed):
    problem = cache(partial(draw_problem, system, noise_percent, seed))
    kind = "polynomial" if system["kind"] == "polynomial" else "other"
    methods = {SFL: lambda: score_sfl(system, noise_percent, problem())}
    return Case(f"{system['name']}-{kind}-noise{noise_percent}", seed, methods)


def cases(folder, seed):
    systems = json.loads((folder / "chaos.json").read_text())
    return [
        make_case(system, noise_percent, seed)
        for system in systems
        for noise_percent in NOISE_PERCENTS.get(system["kind"], (1,))
    ]
