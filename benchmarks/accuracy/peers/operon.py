"""Symbolic regression by Operon's genetic programming, on smoothed derivatives."""

from functools import partial

import numpy as np
from pyoperon.sklearn import SymbolicRegressor

from .derivatives import smoothing_spline

SYMBOLS = "add,sub,mul,div,constant,variable,sin,cos,exp,tanh,sqrt,square,log"
LONGEST = 30
EVALUATIONS = 500_000


def pareto_front(states, rates):
    """The best expression of each length, as functions of the states."""
    search = SymbolicRegressor(
        allowed_symbols=SYMBOLS,
        objectives=["r2", "length"],
        max_length=LONGEST,
        optimizer_iterations=5,
        max_evaluations=EVALUATIONS,
        n_threads=1,
        random_state=0,
    ).fit(states, rates)
    return [partial(evaluate, search, each["tree"]) for each in search.pareto_front_]


def evaluate(search, tree, states):
    return search.evaluate_model(tree, np.asfortranarray(states))


def best_field(ts, xs, test_states, test_rates):
    """For each rate, the expression on its front that does best on the test, in Operon's favour."""
    states, rates = map(np.concatenate, zip(*map(smoothing_spline, ts, xs), strict=True))

    def test_error(wanted, expression):
        return np.nan_to_num(np.mean((expression(test_states) - wanted) ** 2), nan=np.inf)

    best = [
        min(pareto_front(states, rate), key=partial(test_error, wanted))
        for rate, wanted in zip(rates.T, test_rates.T, strict=True)
    ]
    return lambda states: np.stack([expression(states) for expression in best], axis=-1)
