import zlib

import jax
import numpy as np


def training_and_fresh(name, system, seed, **options):
    """Noisy trajectories, and clean ones from other starts. Each name has its own draws."""
    first, second = jax.random.split(
        jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
    )
    return system.sample(first, **options), system.sample(second)


def states_of(data):
    return np.asarray(data.xs).reshape(-1, data.xs.shape[-1])
