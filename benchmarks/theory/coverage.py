"""How often each bound holds over repeated draws, and how loose it is."""

import math
from typing import NamedTuple

import jax
import numpy as np

import sfl_jax as sfl

from .common import CUBIC, SYSTEM, SYSTEM_NORM, grid, rms, table, with_labels, with_noise

CONFIDENCE = 0.9
STEP = 0.05


class Result(NamedTuple):
    name: str
    errors: np.ndarray
    bounds: np.ndarray

    @property
    def held(self):
        return float(np.mean(self.errors <= self.bounds))

    @property
    def looseness(self):
        """The typical bound over the quantile of the error that it claims to cover."""
        return float(np.median(self.bounds) / np.quantile(self.errors, CONFIDENCE))


def _in_disc(rng, radius, count):
    angles, radii = rng.uniform(0, 2 * np.pi, count), radius * np.sqrt(rng.uniform(size=count))
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def flow(draws, make_filter=sfl.Tikhonov, count=64):
    """A falling body, whose `(flow - x) / h = (v - h/2, -1)` has a norm in closed form."""
    rng, kernel, noise, draw = np.random.default_rng(0), sfl.Polynomial(1), 0.2, []
    filter = make_filter(sfl.theory.schedule(count, 0.5))

    def sample(size):
        x, h = rng.uniform(-1, 1, (size, 2)), rng.uniform(0.1, 0.3, size)
        return x, h, np.stack([x[:, 1] - h / 2, -np.ones(size)], axis=1)

    fresh_x, fresh_h, fresh_rates = sample(2048)
    for _ in range(draws):
        x, h, rates = sample(count)
        ends = x + h[:, None] * (rates + _in_disc(rng, noise, count))
        data = sfl.Trajectories(np.outer(h, [0, 1]), np.stack([x, ends], axis=1))
        radius = math.sqrt(2 + h.mean() ** 2 / 4 + h.max() ** 2 / 8)
        bound = sfl.theory.flow_bound(data, kernel, filter, radius=radius, label_noise=noise)
        learned = np.asarray(sfl.solve_flow(data, kernel, filter)(fresh_x, fresh_h))
        draw.append((rms((learned - fresh_x) / fresh_h[:, None] - fresh_rates), bound.value))
    return Result(f"flow_bound, {make_filter.__name__}", *np.transpose(draw))


def field(draws, basis=None, count=64):
    """Van der Pol under AB2, which leaves the nodes exact if only the newest sample is noisy."""
    rng, stencil, noise, draw = np.random.default_rng(0), sfl.AdamsBashforth(2), 0.2, []
    filter = sfl.Tikhonov(sfl.theory.schedule(count, 0.5))
    # The law is uniform on this pool, so the error and the derivative bound are exact under it.
    pool = sfl.reference.sample(SYSTEM, rng.uniform(-1, 1, (2048, 2)), STEP * np.arange(3))
    lemma = sfl.theory.truncation(sfl.make_windows(pool, stencil, fallback=False), SYSTEM)
    derivative = lemma.bound.max() / (5 / 12 * STEP**2)
    law, states = sfl.theory.design_law(pool), np.asarray(pool.xs)
    for _ in range(draws):
        xs = states[rng.integers(len(states), size=count)]
        xs[:, 2] += STEP * _in_disc(rng, noise, count)
        windows = sfl.make_windows(sfl.Trajectories(STEP * np.arange(3), xs), stencil)
        given = {"radius": SYSTEM_NORM, "label_noise": noise, "derivative": derivative}
        bound = sfl.theory.field_bound(windows, CUBIC, filter, basis=basis, **given)
        draw.append((float(law.distance(sfl.solve(windows, CUBIC, filter), SYSTEM)), bound.value))
    return Result(f"field_bound, {'subspace' if basis else 'whole space'}", *np.transpose(draw))


def cubics(x):
    powers = [x[0] ** i * x[1] ** j for i in range(4) for j in range(4 - i)]
    return jax.numpy.kron(jax.numpy.stack(powers)[:, None], np.eye(2))


def certificate(draws, system="van_der_pol", exact_nodes=True, estimated=False):
    """Overlapping windows along four trajectories, with Gaussian noise on every sample."""
    rng, level, stencil = np.random.default_rng(0), 0.01, sfl.CentredAdams(4)
    if system == "van_der_pol":
        truth, kernel, radius = SYSTEM, CUBIC, SYSTEM_NORM
    else:
        kernel = sfl.RBF(1.5)
        truth = sfl.theory.source_target(kernel, grid(), r=0.5, radius=4, key=jax.random.key(0))
        radius = float(truth.kernel_norm)
    steps = STEP * rng.uniform(0.5, 1.5, (4, 48))
    clean = sfl.reference.sample(truth, rng.uniform(-2, 2, (4, 2)), np.cumsum(steps, axis=1))
    exact, noise = (
        sfl.make_windows(clean, stencil),
        sfl.Noise(level, stiffness=0.0 if exact_nodes else 2.0),
    )
    queries = np.reshape(clean.xs, (-1, 2))[::3]
    given = {}
    if not estimated:
        given = {"radius": radius, "derivative": _largest_derivative(exact, truth)}
    true, draw, bound = np.asarray(truth(queries)), [], None
    for _ in range(draws):
        noisy = with_noise(clean, level * rng.standard_normal(clean.xs.shape))
        windows = sfl.make_windows(noisy, stencil)
        windows = with_labels(exact, windows.labels) if exact_nodes else windows
        if bound is None or estimated or not exact_nodes:  # Otherwise it ignores the draw.
            bound = sfl.theory.certificate(windows, kernel, x=queries, noise=noise, **given)
        draw.append((rms(sfl.solve(windows, kernel, noise=noise)(queries) - true), bound.value))
    nodes = "exact nodes" if exact_nodes else "noisy nodes"
    label = f"certificate, {system}, {nodes}" + (", estimated constants" if estimated else "")
    return Result(label, *np.transpose(draw))


def _largest_derivative(windows, truth):
    per_unit = sfl.theory.truncation(windows, truth, 1.0).bound
    return float(np.max(sfl.theory.truncation(windows, truth).bound / per_unit))


def measure(draws=200):
    return [
        flow(draws),
        flow(draws, sfl.SpectralCutoff),
        field(draws),
        field(draws, cubics),
        *(
            certificate(draws, system, exact_nodes, estimated)
            for system in ("van_der_pol", "RBF target")
            for exact_nodes, estimated in ((True, False), (False, False), (False, True))
        ),
    ]


def report(results):
    header = ["bound", "held", "90% quantile of the error", "median bound", "ratio"]
    rows = []
    for r in results:
        held = f"{round(r.held * len(r.errors))} of {len(r.errors)}"
        quantile = float(np.quantile(r.errors, CONFIDENCE))
        rows.append([r.name, held, quantile, float(np.median(r.bounds)), r.looseness])
    return table(header, rows)


def plot(results, figure):
    axes = figure.subplots()
    ratios = [result.errors / result.bounds for result in results]
    axes.boxplot(ratios, orientation="horizontal", tick_labels=[r.name for r in results])
    axes.axvline(1, color="k")
    axes.set(xscale="log", xlabel="error / bound")
