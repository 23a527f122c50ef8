"""Default `fit` beside the neural ODE of the accuracy benchmarks, on the field suite.

Each system and method has a fresh process, whose first call includes compilation. Warm times are
for data of the same size at each noise level. The neural ODE's work does not depend on the data, so
it is timed warm once.
"""

import json
from pathlib import Path

import jax
import numpy as np

import sfl_jax as sfl

from ..accuracy import field_suite
from ..accuracy.peers import neural_ode
from .common import header, in_fresh_process, row, seconds, verdict

SEED = 20  # Not a draw that the defaults have seen.
NOISE_PERCENTS = field_suite.NOISE_PERCENTS["field"]
SYSTEMS = json.loads(Path(field_suite.__file__).with_name("field_suite.json").read_text())


def fit_seconds(system, noise):
    problem = field_suite.draw_problem(system, noise, SEED)
    return seconds(sfl.fit, sfl.Trajectories(problem.ts, problem.xs))


def compilations_on_longer_data(system):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    field_suite.SAMPLES = round(1.1 * field_suite.SAMPLES)
    fit_seconds(system | {"duration": 1.1 * system["duration"]}, 1)
    return sum("backend_compile" in name for name in events)


def ours(system):
    first = fit_seconds(system, 1)
    fit_seconds(system, 0)  # Clean data may call for more nodes, and so for other programs.
    warm = [fit_seconds(system, noise) for noise in NOISE_PERCENTS]
    return first, warm, compilations_on_longer_data(system)


def peer(system):
    problem = field_suite.draw_problem(system, 1, SEED)
    return [seconds(neural_ode.fit, problem.ts, problem.xs, SEED) for _ in range(2)]


def run(shrink):
    levels = (f"Warm at {noise}%, s" for noise in NOISE_PERCENTS)
    header(
        "System", "First call, s", "Neural ODE", *levels, "Neural ODE", "Compilations, 10% longer"
    )
    firsts, warms, compilations = [], [], 0
    for system in SYSTEMS[::shrink]:
        (first, warm, count), _ = in_fresh_process(ours, system)
        (their_first, their_warm), _ = in_fresh_process(peer, system)
        row(system["name"], first, their_first, *warm, their_warm, count)
        firsts.append(their_first / first)
        warms += [their_warm / each for each in warm]
        compilations += count
    first, warm = (np.exp(np.mean(np.log(ratios))) for ratios in (firsts, warms))
    verdict(f"15 times warm (geometric mean {warm:.1f})", warm >= 15)
    verdict(f"2 times on the first call (geometric mean {first:.2f})", first >= 2)
    verdict("no compilation on longer data", compilations == 0)
