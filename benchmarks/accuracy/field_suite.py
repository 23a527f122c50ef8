"""Error of the learned field on fresh trajectories of simulated systems."""

import json
import zlib
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .case import SFL, Case, timed
from .peers import gp_on_derivatives, neural_ode, operon, plain_kernel, sindy
from .truth import integrate, parse_field

NOISE_PERCENTS = {"field": (0, 1, 5), "held_out": (0, 1, 5), "textbook": (2,), "standard": (2,)}
TRAJECTORIES = 8
SAMPLES = 64
TUNED_PEERS = {
    "pysindy": sindy.candidates,
    "gp_on_derivatives": gp_on_derivatives.candidates,
    "plain_kernel": plain_kernel.candidates,
}
PEERS = (*TUNED_PEERS, "neural_ode", "operon")


def fit(ts, xs):
    import sfl_jax as sfl

    return sfl.fit(sfl.Trajectories(ts, xs))


class Problem(NamedTuple):
    ts: np.ndarray
    xs: np.ndarray
    test_states: np.ndarray
    test_rates: np.ndarray

    def error(self, field):
        """The RMS over components of each one's RMS error over its RMS size."""
        squared_error = (np.asarray(field(self.test_states)) - self.test_rates) ** 2
        relative = squared_error.mean(axis=0) / (self.test_rates**2).mean(axis=0)
        return float(np.nan_to_num(np.sqrt(relative.mean()), nan=np.inf, posinf=np.inf))


def draw_trajectories(system, field, rng):
    elapsed = rng.gamma(4, size=(TRAJECTORIES, SAMPLES - 1)).cumsum(axis=1)
    ts = np.pad(system["duration"] * elapsed / elapsed[:, -1:], ((0, 0), (1, 0)))
    starts = rng.uniform(system["low"], system["high"], (TRAJECTORIES, len(system["rhs"])))
    return ts, np.stack([integrate(field, x0, t) for x0, t in zip(starts, ts, strict=True)])


def draw_problem(system, noise_percent, seed):
    # Seeded by name, so that selecting or adding cases changes no other draw.
    rng = np.random.default_rng([zlib.crc32(system["name"].encode()), noise_percent, seed])
    field = parse_field(system["rhs"])
    ts, xs = draw_trajectories(system, field, rng)
    test_states = np.concatenate(draw_trajectories(system, field, rng)[1])
    noise = noise_percent / 100 * xs.std(axis=(0, 1)) * rng.standard_normal(xs.shape)
    return Problem(ts, xs + noise, test_states, field(test_states))


def score_sfl(problem):
    model, seconds = timed(fit, problem.ts, problem.xs)
    misses = np.abs(model(problem.test_states) - problem.test_rates)
    return {
        "error": problem.error(model),
        "coverage": float(np.mean(misses <= 1.96 * model.std(problem.test_states))),
        "seconds": seconds,
        "equations": str(model.equations()),
    }


def score_tuned_peer(candidates, problem):
    """The best of a peer's grid on the test error; the time is that of the whole grid."""
    scores = ((problem.error(field), name) for name, field in candidates(problem.ts, problem.xs))
    (error, setting), seconds = timed(min, scores)
    return {"error": error, "seconds": seconds, "setting": setting}


def score_neural_ode(problem, seed):
    compile_seconds = neural_ode.compiled_training(problem.xs.shape).compile_seconds
    field, seconds = timed(neural_ode.fit, problem.ts, problem.xs, seed)
    return {
        "error": problem.error(field),
        "seconds": seconds,
        "first_call_seconds": compile_seconds + seconds,
    }


def score_operon(problem):
    field, seconds = timed(operon.best_field, *problem)
    return {"error": problem.error(field), "seconds": seconds}


def make_case(system, noise_percent, seed):
    problem = cache(partial(draw_problem, system, noise_percent, seed))
    methods = {SFL: lambda: score_sfl(problem())}
    for name, candidates in TUNED_PEERS.items():
        methods[name] = lambda candidates=candidates: score_tuned_peer(candidates, problem())
    methods["neural_ode"] = lambda: score_neural_ode(problem(), seed)
    methods["operon"] = lambda: score_operon(problem())
    return Case(f"{system['name']}-noise{noise_percent}", seed, methods)


def cases(suite, seeds):
    systems = json.loads(Path(__file__).with_name(f"{suite}_suite.json").read_text())
    return [
        make_case(system, noise_percent, seed)
        for seed in seeds
        for system in systems
        for noise_percent in NOISE_PERCENTS[suite]
    ]
