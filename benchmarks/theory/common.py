"""The system, the fits and the tables that the experiments share."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl

SYSTEM = sfl.reference.van_der_pol
CUBIC = sfl.Polynomial(3)
# A monomial c x^i v^j adds c² i! j! (3 - i - j)! / 3! to the squared norm in the space of CUBIC.
SYSTEM_NORM = math.sqrt((1 + 1.5**2 + 1 + 1.5**2) / 3)


def short_runs(rng, runs, samples, step, spread=0.0):
    """Noise-free runs from uniform starts, with steps uniform in `step * (1 ± spread)`."""
    steps = step * rng.uniform(1 - spread, 1 + spread, (runs, samples - 1))
    ts = np.pad(np.cumsum(steps, axis=1), ((0, 0), (1, 0)))
    return sfl.reference.sample(SYSTEM, rng.uniform(-2, 2, (runs, 2)), ts)


def grid(side=12, reach=2.0):
    """Cell centres, which stand for the uniform law on the square of starts."""
    axis = reach * (2 * (np.arange(side) + 0.5) / side - 1)
    return np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)


def with_noise(data, noise):
    return eqx.tree_at(lambda data: data.xs, data, np.asarray(data.xs) + noise)


def with_labels(windows, labels):
    """Other labels on the same nodes: the theorems' setting, where regressors are exact."""
    labels = jnp.where(windows.valid[:, None], labels, 0)
    return eqx.tree_at(lambda windows: windows.labels, windows, labels)


def rms(vectors):
    """Over the last axis but one, of the lengths along the last."""
    return np.sqrt(np.mean(np.sum(np.square(vectors), axis=-1), axis=-1))


def slope(x, y):
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def name(stencil):
    short = {"AdamsBashforth": "AB", "AdamsMoulton": "AM", "CentredAdams": "CA", "BDF": "BDF"}
    return short[type(stencil).__name__] + str(getattr(stencil, "steps", stencil.nodes))


def table(header, rows):
    cells = [[f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in r] for r in rows]
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *cells]
    )


true_rates = jax.jit(SYSTEM.__call__)
