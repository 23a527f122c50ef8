"""A Diffrax neural ODE, trained on short pieces in one compiled scan."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..case import timed

STEPS = 3000
PIECES = 32
PIECE_SAMPLES = 10
LEARNING_RATE = 1e-2
DTYPE = np.float32  # Usual for networks, faster, and far below their error.


def simulate(network, ts, x0):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, x, args: network(x)),
        diffrax.Tsit5(),
        ts[0],
        ts[-1],
        None,
        x0,
        saveat=diffrax.SaveAt(steps=True),
        stepsize_controller=diffrax.StepTo(ts),
        max_steps=PIECE_SAMPLES - 1,
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=PIECE_SAMPLES),
        throw=False,
    ).ys


def piece_loss(network, ts, xs, key):
    row_key, start_key = jax.random.split(key)
    rows = jax.random.randint(row_key, (PIECES, 1), 0, ts.shape[0])
    starts = jax.random.randint(start_key, (PIECES, 1), 0, ts.shape[1] - PIECE_SAMPLES + 1)
    columns = starts + jnp.arange(PIECE_SAMPLES)
    ts, xs = ts[rows, columns], xs[rows, columns]
    predicted = jax.vmap(lambda t, x0: simulate(network, t, x0))(ts, xs[:, 0])
    return jnp.mean((predicted - xs[:, 1:]) ** 2)


@eqx.filter_jit
def train(ts, xs, key):
    network_key, batch_key = jax.random.split(key)
    size = xs.shape[-1]
    network = eqx.nn.MLP(size, size, 64, 2, jax.nn.gelu, dtype=DTYPE, key=network_key)
    weights, structure = eqx.partition(network, eqx.is_array)
    optimiser = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))

    def step(carry, key):
        weights, state = carry
        gradient = eqx.filter_grad(piece_loss)(eqx.combine(weights, structure), ts, xs, key)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(weights, updates), state), None

    start = (weights, optimiser.init(weights))
    (weights, _), _ = jax.lax.scan(step, start, jax.random.split(batch_key, STEPS))
    return eqx.combine(weights, structure)


class CompiledTraining(NamedTuple):
    run: Callable
    compile_seconds: float


@cache
def compiled_training(shape):
    example = (jnp.zeros(shape[:2], DTYPE), jnp.zeros(shape, DTYPE), jax.random.key(0))
    return CompiledTraining(*timed(lambda: train.lower(*example).compile()))


def fit(ts, xs, seed):
    mean, scale = xs.mean(axis=(0, 1)), xs.std(axis=(0, 1))
    time_unit = PIECE_SAMPLES * np.diff(ts).mean()
    scaled = (jnp.asarray(ts / time_unit, DTYPE), jnp.asarray((xs - mean) / scale, DTYPE))
    network = jax.block_until_ready(compiled_training(xs.shape).run(*scaled, jax.random.key(seed)))
    return lambda states: jax.vmap(network)((states - mean) / scale) * scale / time_unit
