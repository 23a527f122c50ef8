"""Adam steps through `solve`, with transfers between host and device forbidden.

If nothing waits for the device, queueing the steps takes far less time than running them.
"""

import time

import equinox as eqx
import jax
import numpy as np
import optax

import sfl_jax as sfl

from .common import NOISE, header, row, swings, verdict

STEPS, WINDOWS = 20, 4000


def run(shrink):
    windows = sfl.make_windows(swings(WINDOWS // shrink, np.float32))
    optimiser, queued_first = optax.adam(1e-2), []

    def loss(parameters, windows, solver):
        field = sfl.solve(windows, parameters[0], noise=parameters[1], solver=solver)
        return (sfl.residual(windows, field) ** 2).mean()

    @eqx.filter_jit
    def step(parameters, state, windows, solver):
        updates, state = optimiser.update(eqx.filter_grad(loss)(parameters, windows, solver), state)
        return eqx.apply_updates(parameters, updates), state

    header("Solver", "Queueing, s", "Running, s")
    for solver in (sfl.Exact(), sfl.LowRank(256)):
        parameters = (sfl.RBF(), sfl.Noise(NOISE, 0.1))
        carry = jax.block_until_ready(step(parameters, optimiser.init(parameters), windows, solver))
        start = time.perf_counter()
        with jax.transfer_guard("disallow"):
            for _ in range(STEPS):
                carry = step(*carry, windows, solver)
        queued = time.perf_counter() - start
        jax.block_until_ready(carry)
        total = time.perf_counter() - start
        row(type(solver).__name__, queued, total)
        queued_first.append(queued < total / 2)
    verdict("no host synchronisation", all(queued_first))
