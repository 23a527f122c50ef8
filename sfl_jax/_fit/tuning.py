"""Hyperparameters as one vector, with bounds and a weak prior."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from scipy.special import exprel

from .._engine.evidence import Hyperparameters, Scored
from .._engine.problem import Point
from .._kernels import Polynomial
from .._numerics.trees import replace, trainable
from .._solvers import Noise
from .layout import Layout
from .recording import Recording

# Prior standard deviations of the logarithms about their data-driven start.
_VARIANCE_DEVIATION = 6.0
_OTHER_DEVIATION = 2.0
# The usual curvature of the evidence in those logarithms, and the least in a noise level's.
_VARIANCE_CURVATURE = 0.5
_OTHER_CURVATURE = 4.0
_NOISE_CURVATURE = 0.1
# Process and relative noise must earn this many nats per e-fold above a small share of the rest.
_EXTRA_NOISE_COST = 0.5
_NEGLIGIBLE_SHARE = 3e-3
_LEAST_ABSOLUTE_SHARE = 0.03


def noise_floor() -> float:
    """Relative to each state's spread: what the working precision can still tell from zero."""
    return float(np.finfo(jax.dtypes.canonicalize_dtype(float)).eps ** 0.45)


def noise_units(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The measurement, process and relative levels that each equal one spread per sample."""
    spread = recording.spread
    return (
        spread,
        spread / np.sqrt(recording.usual_step),
        spread / np.hypot(spread, recording.centre),
    )


def noise_shares(noise: Noise, recording: Recording) -> np.ndarray:
    """The three levels, one row each, in `noise_units`."""
    logs = (noise.log_measurement, noise.log_process, noise.log_relative)
    levels = [0.0 if log is None else np.exp(np.asarray(log)) for log in logs]
    return np.array([x / unit for x, unit in zip(levels, noise_units(recording), strict=True)])


def noise_from_shares(shares: Any, recording: Recording) -> Noise:
    return jax.device_get(Noise(*np.maximum(shares, noise_floor() / 100) * noise_units(recording)))


def first_noise_shares(recording: Recording) -> np.ndarray:
    """Generous, because what the first levels cannot explain is taken for outliers."""
    rough = np.clip(recording.roughness / recording.spread, 1e-3, 0.5)
    rough[recording.measured :] = rough.max()
    relative = np.minimum(recording.relative_roughness / noise_units(recording)[2], 0.5)
    return np.stack([rough, rough / 3 + 3e-3, np.where(relative > 2 * rough, relative, rough / 3)])


def flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(leaf) for leaf in jax.tree.leaves(tree))])


def _linear_signs(kernel: Any) -> Any:
    def is_linear(part: Any) -> bool:
        return isinstance(part, Polynomial) and part.degree == 1

    def signs(part: Any) -> Any:
        if not is_linear(part):
            return np.zeros(np.shape(part))
        narrowing, widening = -np.ones(part.log_lengthscale.shape), np.ones(part.log_variance.shape)
        return replace(part, log_lengthscale=narrowing, log_variance=widening)

    return jax.tree.map(signs, kernel, is_leaf=is_linear)


class Space(NamedTuple):
    """The trainable leaves of `Hyperparameters`, in order: kernel, noise, known."""

    start: np.ndarray
    least_curvature: np.ndarray
    low: np.ndarray
    high: np.ndarray
    longest: np.ndarray
    deviation: np.ndarray
    in_kernel: np.ndarray
    widens_linear: np.ndarray  # 1 or -1 where raising it widens or narrows a linear part.
    noise: slice
    noise_offset: np.ndarray | None
    least_absolute: np.ndarray  # The log of the least absolute noise, over the relative level.

    @classmethod
    def around(cls, hyper: Hyperparameters, recording: Recording, tune_noise: bool) -> "Space":
        tuned = eqx.filter(hyper, trainable(hyper))
        kernel, noise, known = (flat(part) for part in (tuned.kernel, tuned.noise, tuned.known))

        def prior_deviation(path: Any, leaf: Any) -> np.ndarray:
            is_variance = "variance" in jax.tree_util.keystr(path[-1:])
            return np.full(leaf.shape, _VARIANCE_DEVIATION if is_variance else _OTHER_DEVIATION)

        deviation = flat(jax.tree.map_with_path(prior_deviation, tuned.kernel))
        curvature = np.where(deviation == _OTHER_DEVIATION, _OTHER_CURVATURE, _VARIANCE_CURVATURE)
        low = high = noise
        offset = None
        if tune_noise:
            offset = np.log(noise_units(recording))
            # One reading in each run cannot show its own noise, and is taken at its word.
            unknown = ~recording.followed
            floors = offset + np.log(noise_floor() * np.array([[1], [0.01], [0.01]]))
            pinned = np.array([unknown, np.zeros_like(unknown), unknown]).ravel()
            low, high = (
                np.where(pinned, noise, floors.ravel()),
                np.where(pinned, noise, offset.ravel()),
            )

        def joined(*parts: Any) -> np.ndarray:
            pairs = zip(parts, (kernel, noise, known), strict=True)
            return np.concatenate([np.broadcast_to(part, like.shape) for part, like in pairs])

        known_size = np.where(known == 0, 1, np.abs(known))
        return cls(
            start=joined(kernel, noise, known),
            least_curvature=joined(curvature, _NOISE_CURVATURE, (30 / known_size) ** 2),
            low=joined(kernel - 6 * deviation, low, -np.inf),
            high=joined(kernel + 6 * deviation, high, np.inf),
            longest=joined(deviation / 2, 4.0, known_size),
            deviation=joined(deviation, np.inf, np.inf),
            in_kernel=joined(True, False, False),
            widens_linear=joined(flat(_linear_signs(tuned.kernel)), 0, 0),
            noise=slice(len(kernel), len(kernel) + len(noise)),
            noise_offset=offset,
            least_absolute=np.log(_least_absolute(recording)),
        )

    def curvature(
        self, gradient: np.ndarray, noise: Noise, layout: Layout, point: Point, scored: Scored
    ) -> np.ndarray:
        """An estimate of the diagonal of the evidence's Hessian."""
        curvature = self.least_curvature + 2 * np.abs(gradient) / self.longest
        if self.noise_offset is not None:
            slopes = gradient[self.noise].reshape(3, -1)
            own = _noise_curvature(slopes, noise, layout, point, scored)
            curvature[self.noise] = _NOISE_CURVATURE + own.ravel()
        return curvature

    def bounds(self, vector: np.ndarray, keep_linear: bool) -> tuple[np.ndarray, np.ndarray]:
        """With `keep_linear`, a linear part of the kernel stays at least as wide as it started."""
        signs = keep_linear * self.widens_linear
        low = np.where(signs > 0, self.start, self._low_at(vector))
        return low, np.where(signs < 0, self.start, self.high)

    def within(self, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """The moves that a radius allows. A radius of one lets a noise level change e-fold."""
        most = radius * np.where(self.in_kernel, self.longest, self.longest / 4)
        return -most, most

    def _low_at(self, vector: np.ndarray) -> np.ndarray:
        """Relative noise keeps an absolute part, or values near zero would outweigh all others."""
        low = self.low.copy()
        if self.noise_offset is not None:
            least = vector[self.noise].reshape(3, -1)[2] + self.least_absolute
            absolute = slice(self.noise.start, self.noise.start + len(least))
            low[absolute] = np.clip(least, low[absolute], self.high[absolute])
        return low

    @staticmethod
    def vector(tree: Hyperparameters) -> np.ndarray:
        return flat(eqx.filter(tree, trainable(tree)))

    @staticmethod
    def unpacker(like: Hyperparameters) -> Any:
        tuned, rest = eqx.partition(like, trainable(like))
        leaves, structure = jax.tree.flatten(tuned)
        ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

        def unpack(vector: np.ndarray) -> Hyperparameters:
            pairs = zip(np.split(vector, ends), leaves, strict=True)
            return eqx.combine(structure.unflatten([a.reshape(b.shape) for a, b in pairs]), rest)

        return unpack

    def penalty(self, vector: np.ndarray, kernel_on: bool) -> tuple[float, np.ndarray]:
        """The negative log prior, and its gradient."""
        distance = (vector - self.start) / self.deviation * kernel_on
        value, gradient = distance @ distance / 2, distance / self.deviation
        if self.noise_offset is not None:
            logs = vector[self.noise].reshape(3, -1) - self.noise_offset
            excess = 2 * (logs[1:] - logs[0].max() - np.log(_NEGLIGIBLE_SHARE))
            value += _EXTRA_NOISE_COST * np.logaddexp(0, excess).sum() / 2
            slopes = _EXTRA_NOISE_COST / (1 + np.exp(-excess))
            first = -slopes.sum() * (np.arange(logs.shape[1]) == logs[0].argmax())
            gradient[self.noise] += np.append(first, slopes)
        return float(value), gradient


def _least_absolute(recording: Recording) -> np.ndarray:
    """A state that spends long at small values is measured there as precisely as they are small."""
    typical = np.hypot(recording.spread, recording.centre)
    small = np.maximum(recording.least_size / _LEAST_ABSOLUTE_SHARE, noise_floor() ** 0.5 * typical)
    return _LEAST_ABSOLUTE_SHARE * np.minimum(typical, small)


def _noise_curvature(
    slopes: np.ndarray, noise: Noise, layout: Layout, point: Point, scored: Scored
) -> np.ndarray:
    """The slope in a log level is the misfit that it is expected to explain, less what it does.

    With this curvature, Newton's step scales each level by the root of their ratio, as MacKay's
    rule does. That is exact for a lone source of noise, however far off it starts.
    """
    counts = np.asarray(layout.grid.counts)
    absolute, process, relative = (
        np.exp(2 * np.asarray(log))
        for log in (noise.log_measurement, noise.log_process, noise.log_relative)
    )
    per_count = (counts > 0) / np.maximum(counts, 1) / np.asarray(point.outlier_weights)
    entries = np.stack([absolute * per_count, relative * np.square(point.states) * per_count])
    steps, duals = np.asarray(layout.windows.steps), np.asarray(scored.duals)
    first, last = np.sum(entries * np.square(scored.pulls), axis=1)
    explained = np.stack([first, process * np.sum(duals**2 / steps[:, None], axis=0), last]) + 1e-9
    expected = np.maximum(explained + slopes, 1e-9)
    # A source that shares its entries with others bends the evidence less.
    shares = entries / np.asarray(scored.variance)
    first, last = np.sum(shares**2, axis=1) / (np.sum(shares, axis=1) + 1e-30)
    alone = np.stack([first, 0.7 * np.minimum(expected[1], 1), last])
    return 2 * alone * explained * exprel(np.log(expected / explained))
