"""ODEBench: learn from one path, then simulate from its start and from a second one."""

import heapq
import json
import warnings
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.integrate import ODEintWarning, odeint
from sklearn.metrics import r2_score

from .case import SFL, Case, timed
from .peers import sindy
from .rollout import simulate
from .truth import integrate, parse_field

TS = np.linspace(0, 10, 150)
CONDITIONS = {"clean": (0.0, 0.0), "noisy": (0.05, 0.5)}  # Relative noise, share dropped.
TASKS = ("reconstruction", "generalisation")
PASSING_R2 = 0.9
SINDY_SHORTLIST = 10


def fit(ts, xs):
    import sfl_jax as sfl

    return sfl.fit(sfl.Trajectories(ts, xs))


class Problem(NamedTuple):
    ts: np.ndarray
    xs: np.ndarray
    true_paths: np.ndarray  # One per task.
    true_rates: np.ndarray

    def scores(self, simulate_from):
        return {
            task: r_squared(path, simulate_from(path[0]))
            for task, path in zip(TASKS, self.true_paths, strict=True)
        }


def r_squared(true_path, path):
    with np.errstate(over="ignore"):
        if not np.isfinite(path**2).all():
            return -np.inf
        return float(r2_score(true_path, path, multioutput="variance_weighted"))


def true_paths_and_rates(system):
    field = parse_field(system["rhs"])
    paths = np.stack([integrate(field, x0, TS) for x0 in system["initial_conditions"]])
    return paths, np.stack([field(path) for path in paths])


def draw_problem(system, condition, seed):
    noise, share_dropped = CONDITIONS[condition]
    rng = np.random.default_rng([system["id"], seed])
    paths, rates = true_paths_and_rates(system)
    xs = paths[0] * (1 + noise * rng.standard_normal(paths[0].shape))
    kept = np.sort(rng.choice(len(TS), round((1 - share_dropped) * len(TS)), replace=False))
    return Problem(TS[kept], xs[kept], paths, rates)


def score_sfl(problem):
    model, seconds = timed(fit, problem.ts, problem.xs)
    return problem.scores(lambda x0: simulate(model, x0, TS)) | {"seconds": seconds}


def simulate_peer(field, x0):
    # odeint bounds its steps and copes with stiffness, so a bad candidate costs little.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error", category=ODEintWarning):
        try:
            return odeint(lambda x, _: field(x), x0, TS, rtol=1e-8, atol=1e-10)
        except ODEintWarning:
            return np.full((len(TS), len(x0)), np.nan)


def tune_sindy(problem):
    """Tuned on the truth, in its favour: shortlisted by field error, chosen by tasks passed."""

    def field_error(candidate):
        return np.mean((candidate[1](problem.true_paths) - problem.true_rates) ** 2)

    candidates = sindy.candidates(problem.ts[None], problem.xs[None])
    scored = (
        problem.scores(partial(simulate_peer, field)) | {"setting": setting}
        for setting, field in heapq.nsmallest(SINDY_SHORTLIST, candidates, key=field_error)
    )
    return max(scored, key=lambda scores: sum(scores[task] > PASSING_R2 for task in TASKS))


def score_sindy(problem):
    scores, seconds = timed(tune_sindy, problem)
    return scores | {"seconds": seconds}


def make_case(system, condition, seed):
    problem = cache(partial(draw_problem, system, condition, seed))
    methods = {SFL: lambda: score_sfl(problem()), "pysindy": lambda: score_sindy(problem())}
    return Case(f"ode{system['id']:02}-{condition}", seed, methods)


def cases(folder, seed):
    systems = json.loads((folder / "odebench.json").read_text())
    return [make_case(system, condition, seed) for condition in CONDITIONS for system in systems]
