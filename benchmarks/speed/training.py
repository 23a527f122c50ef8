"""A user's own field, trained on `neg_log_likelihood` or by shooting, in float32.

The data is Van der Pol's oscillator with noise of 0.15. Shooting for the one parameter is SciPy's
least squares, started at the truth. Shooting for the network is the neural ODE of the accuracy
benchmarks.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import brentq, least_squares

import sfl_jax as sfl

from ..accuracy import field_suite
from ..accuracy.peers import neural_ode
from ..accuracy.truth import integrate
from .common import header, row, seconds, verdict
from .fit import SEED, SYSTEMS

NOISE, DAMPING, SUBJECTS = 0.15, 1.5, 40
STEPS, RUNS_PER_STEP, LEARNING_RATE = 500, 1, 1e-2


def van_der_pol(damping, xp):
    return lambda x: xp.array([x[1], damping * (1 - x[0] ** 2) * x[1] - x[0]])


def shot_damping(ts, xs, start):
    def misses(p):
        return np.ravel(integrate(van_der_pol(p[0], np), p[1:], ts) - xs)

    return least_squares(misses, [DAMPING, *start]).x[0]


@jax.jit
@jax.grad
def damping_slope(damping, ts, xs):
    data, noise = sfl.Trajectories(ts, xs), sfl.Noise(NOISE)
    return sfl.neg_log_likelihood(data, van_der_pol(damping, jnp), noise)


def parameter_errors(subjects):
    rng, ts, found = np.random.default_rng(SEED), np.linspace(0, 8, 64), []
    for start in rng.uniform(-2, 2, (subjects, 2)):
        xs = integrate(van_der_pol(DAMPING, np), start, ts) + NOISE * rng.normal(size=(64, 2))
        best = brentq(lambda d, xs=xs: float(damping_slope(d, ts, xs)), 1, 2, xtol=1e-4)
        found.append([best, shot_damping(ts, xs, start)])
    return np.sqrt(np.mean((np.array(found) - DAMPING) ** 2, axis=0))


@eqx.filter_jit
def train(data, key):
    network = eqx.nn.MLP(2, 2, 64, 2, jax.nn.gelu, key=key)
    weights, structure = eqx.partition(network, eqx.is_array)
    optimiser = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))

    def loss(weights, runs, process):
        field, noise = eqx.combine(weights, structure), sfl.Noise(NOISE, process)
        return sfl.neg_log_likelihood(data[runs], field, noise, nodes_per_sample=1)

    def step(carry, given):
        updates, state = optimiser.update(jax.grad(loss)(carry[0], *given), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    # Process noise lets the untrained field follow the data, and is lowered as it learns.
    runs = jnp.arange(STEPS * RUNS_PER_STEP).reshape(STEPS, -1) % len(data)
    schedule = runs, jnp.geomspace(0.5, 0.03, STEPS)
    (weights, _), _ = jax.lax.scan(step, (weights, optimiser.init(weights)), schedule)
    return eqx.combine(weights, structure)


def network_rows(seed):
    clean = field_suite.draw_problem(SYSTEMS[0], 0, SEED + seed)
    ts, xs = clean.ts, clean.xs + NOISE * np.random.default_rng(seed).normal(size=clean.xs.shape)
    fits = (
        lambda: jax.vmap(train(sfl.Trajectories(ts, xs), jax.random.key(seed))),
        lambda: neural_ode.fit(ts, xs, seed),
    )
    errors = [clean.error(fit()) for fit in fits]
    return *errors, *(seconds(lambda fit=fit: fit()(xs[0])) for fit in fits)


def run(shrink):
    with jax.enable_x64(False):
        ours, theirs = parameter_errors(max(SUBJECTS // shrink, 2))
        header("RMSE of the parameter", "Shooting from the truth")
        row(ours, theirs)
        verdict(f"1.1 times shooting's RMSE ({ours / theirs:.2f})", ours <= 1.1 * theirs)
        print()
        header("Seed", "Field error", "Shooting", "Warm, s", "Shooting")
        figures = [network_rows(seed) for seed in range(max(3 // shrink, 1))]
    for seed, each in enumerate(figures):
        row(seed, *each)
    error, their_error, time, their_time = np.exp(np.mean(np.log(figures), axis=0))
    verdict(
        f"shooting's error in half its time ({error / their_error:.2f} of its error, "
        f"{time / their_time:.2f} of its time)",
        error <= their_error and time <= their_time / 2,
    )
