"""Where a data set spends its time, and which steps it takes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data import Trajectories
from .._kernels import Points
from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, as_module, floating, require_count
from .._stencils import AdamsBashforth
from .make import make_windows
from .windows import Windows

# A query is tested against the balls of this many times `neighbours` nearest samples.
_BALLS_PER_NEIGHBOUR = 4


class DesignLaw(eqx.Module):
    """The share of time spent near each sample. Nothing is identified off its support.

    Attributes:
        points: The states and inputs.
        weights: Half of the steps on either side of each point, scaled to sum to one.
    """

    points: Points
    weights: Float[Array, " points"]

    def norm(self, field: Callable[..., Any]) -> Float[Array, ""]:
        """The time-weighted root mean square of `|field(x)|`, or of `|field(x, u)|`."""
        return _distance(self, as_module(field), None)

    def distance(self, field: Callable[..., Any], other: Callable[..., Any]) -> Float[Array, ""]:
        """The norm of `field - other`."""
        return _distance(self, as_module(field), as_module(other))

    def contains(
        self, x: ArrayLike, u: ArrayLike | None = None, *, neighbours: int = 5
    ) -> Bool[np.ndarray, "*batch"]:
        """Whether each query lies inside the support. It runs on the host.

        The support is a union of balls in standardised coordinates: each sample's ball reaches its
        `neighbours`-th nearest sample. Unlike a convex hull, it leaves out the inside of a cycle.
        """
        from scipy.spatial import KDTree  # Slow to import, and needed only here.

        require_count(neighbours, "neighbours")
        batch, queries = points_like(self.points, x, u)
        samples = np.hstack([self.points.x, self.points.u]).astype(float)
        samples = np.unique(samples[np.asarray(self.weights) > 0], axis=0)
        # A coordinate that never varies tolerates only rounding.
        rounding = np.finfo(self.points.x.dtype).eps * np.abs(samples).max(axis=0)
        spread = np.maximum(samples.std(axis=0), 1e3 * rounding + 1e-30)
        tree = KDTree(samples / spread)
        radii = np.max(tree.query(tree.data, _first(neighbours + 1, samples))[0], axis=1)
        balls = _first(_BALLS_PER_NEIGHBOUR * neighbours, samples)
        distances, nearest = tree.query(np.hstack([queries.x, queries.u]) / spread, balls)
        return np.any(distances <= radii[nearest], axis=1).reshape(batch)


def _first(count: int, samples: np.ndarray) -> Any:
    return list(range(1, min(count, len(samples)) + 1))


def points_like(known: Points, x: ArrayLike, u: ArrayLike | None) -> tuple[tuple[int, ...], Points]:
    """A caller's concrete batch of queries: its shape, and its points in a row."""
    if (u is None) != (known.u.shape[1] == 0):
        raise ValueError(f"The data has {known.u.shape[1]} inputs: pass `u` if and only if it has.")
    parts = []
    for name, given, like in (("x", x, known.x), ("u", np.zeros(0) if u is None else u, known.u)):
        values, width = np.asarray(given, like.dtype), like.shape[1]
        values = values[..., None] if width == 1 and values.shape[-1:] != (1,) else values
        if values.shape[-1:] != (width,) or not np.isfinite(values).all():
            raise ValueError(
                f"`{name}` must be finite, with {width} entries on its last axis like the data; "
                f"got shape {values.shape}."
            )
        parts.append(values)
    batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    size = int(np.prod(batch))
    flat = (np.broadcast_to(z, batch + z.shape[-1:]).reshape(size, z.shape[-1]) for z in parts)
    return batch, Points(*map(floating, flat))


@compiled
def _distance(law: DesignLaw, field: Callable[..., Any], other: Any) -> Array:
    values = law.points.evaluate(field) - (0 if other is None else law.points.evaluate(other))
    return safe_root(law.weights @ jnp.sum(values**2, axis=1))


def safe_root(square: Array) -> Array:
    """A square root whose gradient is zero at zero."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


class StepLaw(eqx.Module):
    """The joint law of state, step and step ratio, with equal mass on each step.

    Attributes:
        points: The state at the start of each step, and the input across it: the held value, or
            the mean of a smooth input's values at the two ends.
        steps: Their lengths. Rows that are not `valid` repeat the mean.
        ratios: Each step over the one before it, or 1 where there is none.
        valid: Which rows hold a step.
    """

    points: Points
    steps: Float[Array, " rows"]
    ratios: Float[Array, " rows"]
    valid: Bool[Array, " rows"]

    @property
    def follows(self) -> Bool[Array, " rows"]:
        """Which steps have one before them."""
        return self.valid & jnp.roll(self.valid, 1)

    def moment(self, power: Array | float) -> Float[Array, ""]:
        """`E[H^power]`, which is not `E[H]^power` on an irregular grid."""
        return _mean(self.steps**power, self.valid)

    @property
    def ratio_bounds(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The least and largest ratio; both are 1 if no step follows another."""
        ratios = jnp.where(self.follows, self.ratios, self.ratios[jnp.argmax(self.follows)])
        return ratios.min(), ratios.max()


def _mean(values: Array, where: Array) -> Array:
    return jnp.sum(values, where=where) / jnp.maximum(where.sum(), 1).astype(values.dtype)


def design_law(data: Trajectories | Windows) -> DesignLaw:
    """The design law of trajectories, or of the intervals that some window spans."""
    return _design_law(_as_windows(data))


def step_law(data: Trajectories | Windows) -> StepLaw:
    """The step law of trajectories, or of the intervals that some window spans."""
    return _step_law(_as_windows(data))


def _as_windows(data: Trajectories | Windows) -> Windows:
    return data if isinstance(data, Windows) else make_windows(data, AdamsBashforth(1))


def _intervals(windows: Windows) -> tuple[Bool[Array, " rows"], Array, Array]:
    """Which intervals a valid row spans, and the node at the start and at the end of each."""
    samples, stride = windows.samples, windows.nodes_per_sample
    advances = (jnp.diff(samples, axis=1) > 0) & windows.valid[:, None]
    spanned = jnp.zeros_like(windows.valid).at[samples[:, :-1]].max(advances)
    start = stride * jnp.arange(len(spanned)) + stride - 1
    return spanned, start, jnp.where(spanned, start + 1, start)


@compiled
def _design_law(windows: Windows) -> DesignLaw:
    spanned, start, end = _intervals(windows)
    steps = jnp.where(spanned, windows.steps, 0)
    weights = jnp.zeros(len(windows.nodes), steps.dtype).at[start].add(steps).at[end].add(steps)
    return DesignLaw(windows.nodes, weights / jnp.where(spanned.any(), weights.sum(), 1))


@compiled
def _step_law(windows: Windows) -> StepLaw:
    valid, start, end = _intervals(windows)
    typical = jnp.where(valid.any(), _mean(windows.steps, valid), 1)
    steps = jnp.where(valid, windows.steps, typical)
    ratios = jnp.where(valid & jnp.roll(valid, 1), steps / jnp.roll(steps, 1), 1)
    xs, us = windows.nodes.x, windows.nodes.u
    return StepLaw(Points(xs[start], (us[start] + us[end]) / 2), steps, ratios, valid)
