"""Error against sample count, for targets with a known source exponent."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl

from .common import slope, table, with_labels

EXPONENTS = (0.5, 1.0, 2.0)
FILTERS = {
    "Tikhonov": sfl.Tikhonov,
    "iterated Tikhonov, 3": lambda lam: sfl.IteratedTikhonov(lam, 3),
    "gradient flow": sfl.GradientFlow,
}
COUNTS = 256 * 4 ** np.arange(5)
NOISE = 0.5
SCALE = 0.1  # Of the schedule.
LAMS = np.geomspace(1e-5, 1, 41)


class Circle(sfl.AbstractKernel):
    """`Σ cos(j (x - x')) / j²`, whose eigenvalues under the uniform law are `1 / (2 j²)`."""

    modes: int = eqx.field(static=True, default=48)

    def waves(self, points):
        j = np.arange(1.0, self.modes + 1)[None]
        return jnp.hstack([jnp.cos(j * points.x) / j, jnp.sin(j * points.x) / j])

    def gram(self, a, b):
        return self.waves(a) @ self.waves(b).T

    def features(self, points, centres):
        return sfl.Features.of(self.waves(points))

    def is_finite(self, states, inputs):
        return True


class Result(NamedTuple):
    """Mean squared errors at each count."""

    r: float
    filter: str
    counts: np.ndarray
    scheduled: np.ndarray
    best: np.ndarray

    @property
    def stated(self):
        r = min(self.r, FILTERS[self.filter](1.0).qualification)
        return 2 * r / (2 * r + 1)

    @property
    def rates(self):
        return -slope(self.counts, self.scheduled), -slope(self.counts, self.best)


def measure(counts=COUNTS, draws=16, filters=tuple(FILTERS), padded=False):
    """`padded` gives every count the largest one's shape: more arithmetic, but one compilation."""
    rng, kernel = np.random.default_rng(0), Circle()
    circle = np.linspace(0, 2 * np.pi, 4 * kernel.modes, endpoint=False)[:, None]
    targets = [
        sfl.theory.source_target(kernel, circle, r=r, key=jax.random.key(0)) for r in EXPONENTS
    ]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *targets)
    errors = np.zeros((len(EXPONENTS), len(filters), len(counts), 1 + len(LAMS)))
    for k, count in enumerate(counts):
        size = 1 + (max(counts) if padded else count)
        paths = [
            FILTERS[f](np.array([[_scheduled(count, r, f), *LAMS] for r in EXPONENTS]).ravel())
            for f in filters
        ]
        for _ in range(draws):
            xs, noise = rng.uniform(0, 2 * np.pi, size), rng.uniform(-1, 1, (size, 1))
            xs[count + 1 :] = np.nan
            data = sfl.Trajectories(np.arange(size), xs)
            draw = _errors(data, 3**0.5 * NOISE * noise, stacked, kernel, paths, circle)
            draw = np.reshape(draw, (len(EXPONENTS), len(filters), len(EXPONENTS), -1))
            errors[:, :, k] += np.einsum("rfrl->rfl", draw) / draws
    return [
        Result(r, f, np.array(counts), errors[i, j, :, 0], errors[i, j, :, 1:].min(axis=1))
        for i, r in enumerate(EXPONENTS)
        for j, f in enumerate(filters)
    ]


def _scheduled(count, r, filter):
    return sfl.theory.schedule(count, r, filter=FILTERS[filter](1.0), scale=SCALE)


@eqx.filter_jit
def _errors(data, noise, targets, kernel, filters, circle):
    """Euler's windows evaluate the field at one sample each, so they make a plain regression."""
    windows = sfl.make_windows(data, sfl.AdamsBashforth(1))

    def errors(target):
        # The target in the kernel's features costs far less than in its sections.
        expansion = target.expansion
        weights = kernel.waves(expansion.centres).T @ expansion.coefficients[0]
        labelled = with_labels(windows, kernel.waves(windows.nodes) @ weights + noise)
        path = sfl.solve_path(labelled, kernel, filters, solver=sfl.LowRank(1))
        learned = jax.vmap(lambda k: path[k](circle))(jnp.arange(len(path)))
        return jnp.mean((learned - target(circle)[None]) ** 2, axis=(1, 2))

    return jax.vmap(errors)(targets)


def report(results):
    header = ["r", "filter", "stated rate", "on the schedule", "at the best lam", "last error²"]
    rows = [
        [r.r, r.filter, *(f"{s:.2f}" for s in (r.stated, *r.rates)), float(r.scheduled[-1])]
        for r in results
    ]
    return table(header, rows)


def plot(results, figure):
    panels = dict(zip(EXPONENTS, figure.subplots(1, len(EXPONENTS), sharey=True), strict=True))
    for result in results:
        panels[result.r].loglog(result.counts, result.scheduled, "o-", label=result.filter)
    for r, axes in panels.items():
        counts, start = results[0].counts, max(x.scheduled[0] for x in results if x.r == r)
        guide = start * (counts / counts[0]) ** (-2 * r / (2 * r + 1))
        axes.loglog(counts, guide, "k:", label="2r / (2r + 1)")
        axes.set(title=f"r = {r:g}", xlabel="samples")
    panels[EXPONENTS[0]].set(ylabel="squared error")
    panels[EXPONENTS[0]].legend()
