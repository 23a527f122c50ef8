"""What stating true port-Hamiltonian structure gains over the default fit, on the same draws."""

import jax.numpy as jnp
import numpy as np
from scipy.stats import gmean

import sfl_jax as sfl
from sfl_jax.reference import System

from .draws import training_and_fresh

COLUMNS = ("System", "Default", "J", "Ratio", "J and R", "Ratio", "Worst damping error")


def henon_heiles(x, y, p, q):
    return p, q, -x - 2 * x * y, -y - x**2 + y**2


def two_generators(a, b, v, w):
    link = 0.7 * jnp.sin(a - b)
    return v, w, 0.5 - 1.2 * jnp.sin(a) - link - 0.15 * v, 0.3 - 0.9 * jnp.sin(b) + link - 0.1 * w


def two_springs(x, y, p, q):
    link = 0.8 * (x - y)
    return p, q / 2, -x - 0.5 * x**3 - link - 0.1 * p, link - 0.6 * y


def morse(x, p):
    return p, 2 * (jnp.exp(-2 * x) - jnp.exp(-x)) - 0.1 * p


# Each with the friction on its momenta.
SYSTEMS = {
    "mass_spring": (sfl.reference.mass_spring, [0.1]),
    "pendulum": (sfl.reference.pendulum, [0.15]),
    "duffing": (sfl.reference.duffing, [0.2]),
    "saturating_spring": (
        System(lambda x, p: (p, -jnp.tanh(2 * x) - 0.2 * p), (-2, -1), (2, 1), 12),
        [0.2],
    ),
    "morse": (System(morse, (-0.4, -0.6), (1.2, 0.6), 10), [0.1]),
    "driven_pendulum": (sfl.reference.driven_pendulum, [0.15]),
    "henon_heiles": (System(henon_heiles, (-0.25,) * 4, (0.25,) * 4, 12), [0, 0]),
    "two_generators": (
        System(two_generators, (-0.8, -0.8, -0.6, -0.6), (1.5, 1.5, 0.6, 0.6), 12),
        [0.15, 0.1],
    ),
    "two_springs": (System(two_springs, (-1.5,) * 4, (1.5,) * 4, 12), [0.1, 0]),
}


def matrices(friction):
    J = np.kron([[0.0, 1.0], [-1.0, 0.0]], np.eye(len(friction)))
    return J, np.diag(np.pad(np.array(friction, float), (len(friction), 0)))


def measure(name, seed, samples):
    """The field errors with nothing, `J`, and both stated; and the largest error in a learned R."""
    system, friction = SYSTEMS[name]
    data, fresh = training_and_fresh(name, system, seed, runs=3, samples=samples, noise=0.03)
    J, R = matrices(friction)
    kernels = None, sfl.PortHamiltonian(J), sfl.PortHamiltonian(J, R)
    models = [sfl.fit(data, kernel=kernel) for kernel in kernels]
    errors = [sfl.reference.field_error(model, system, fresh) for model in models]
    return *errors, np.abs(models[1].kernel.R - R).max()


def rows(seeds, samples=64):
    def row(name, default, learned, given, damping):
        errors = (f"{default:.4f}", f"{learned:.4f}", f"{learned / default:.2f}", f"{given:.4f}")
        return name, *errors, f"{given / default:.2f}", f"{damping:.4f}"

    everything = []
    for name in SYSTEMS:
        results = np.array([measure(name, seed, samples) for seed in seeds])
        everything += list(results)
        yield row(name, *gmean(results[:, :3]), results[:, 3].max())
    results = np.array(everything)
    yield row("all", *gmean(results[:, :3]), results[:, 3].max())


def scarce_rows(seeds):
    return rows(seeds, samples=16)
