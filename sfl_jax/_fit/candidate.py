"""A model in the making, and the moves that improve it: settling, tuning and screening."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from .._estimators.separated import SWEEPS
from .._kernels import AbstractKernel, ControlAffine, Points
from .._kernels.coordinates import AbstractScaledKernel
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .._solvers import Expansion
from .._solvers.centres import farthest_points
from .layout import Layout, adapted_layout
from .marginal import log_volume, noise_log_determinant, tilted_step
from .optimise import Trial, minimise
from .parts import Part
from .step import Estimate, Hyperparameters, Scored, linearise, scored_step
from .tuning import Space, flat, noise_floor, noise_shares

OUTLIER_DEVIATIONS = 4.5
# Smaller misses than this share of the spread are the model's own, however clean the data.
LEAST_OUTLIER = 0.01
# The tilt follows its latest value by this share, because whole steps overshoot.
_TILT_SHARE = 0.4
_CORRECTION_SHARES = (1.0, 1 / 4, 1 / 16)


@dataclass(frozen=True)
class Candidate:
    """Attributes:
    part: The part of the kernel that is on.
    scored: The last step, which produced `estimate.expansion`.
    cost: The negative log prior of its hyperparameters.
    terms_cost: That of its selected terms.
    tilt: That of the last step, if steps average over the states; see `marginal`.
    tick: Called after each compiled step, for the progress bar.
    """

    layout: Layout
    estimate: Estimate
    space: Space
    part: Part
    tick: Callable[[], Any]
    scored: Any = None
    cost: float = 0.0
    terms_cost: float = 0.0
    tilt: Any = None

    @cached_property
    def score(self) -> float:
        """The negative log posterior odds, comparable between candidates on one layout."""
        value = float(self.scored.neg_log_evidence) + self.cost + self.terms_cost
        return value - self._log_volume() if np.isfinite(value) else np.inf

    def _log_volume(self) -> float:
        """It is constant while tuning, but without it a comparison would penalise damping."""
        slopes = np.asarray(self.estimate.slopes)
        if self.estimate.units is not None:  # Each state's equations count on their own.
            slopes = np.diagonal(slopes, axis1=1, axis2=2)[..., None, None]
        return log_volume(self.layout.windows, slopes)

    @cached_property
    def freedom(self) -> float:
        """How many of the weights the data determines."""
        precision = np.asarray(self.scored.posterior.precision)
        return float(np.sum(1 - np.diagonal(np.linalg.inv(precision), axis1=1, axis2=2)))

    @property
    def negligible(self) -> float:
        """A change in the score, in nats, that is not worth another step."""
        return 0.1 + 1e-4 * self.layout.recording.samples.xs.size

    @property
    def hyper(self) -> Hyperparameters:
        return self.estimate.hyper

    @property
    def noise_share(self) -> float:
        """The typical noise per sample, of every kind, over the spread."""
        recording = self.layout.recording
        shares = noise_shares(self.hyper.noise, recording)[:, : recording.measured]
        return float(np.sqrt(np.mean(np.sum(shares**2, axis=0))))

    def changed(self, **changes: Any) -> "Candidate":
        return replace(self, estimate=replace(self.estimate, **changes))

    def with_hyper(self, **changes: Any) -> "Candidate":
        return self.changed(hyper=replace(self.hyper, **changes))

    def evaluate(self, sweeps: int = SWEEPS) -> Scored:
        self.tick()
        layout, estimate = self.layout, replace(self.estimate, expansion=None)
        return scored_step(estimate, layout.grid, layout.windows, self.part, np.asarray(sweeps))

    def at(self, states: np.ndarray, expansion: Expansion, loosen: bool = True) -> "Candidate":
        """Linearised about these states and this field. An empty field must not `loosen`."""
        estimate = replace(
            self.estimate, states=states, expansion=expansion, slopes=None, slack=None
        )
        slopes, slack = linearise(estimate, self.layout.windows)
        estimate = replace(
            estimate, slopes=slopes, slack=slack if loosen else np.zeros(slack.shape)
        )
        return replace(self, estimate=estimate)

    def unlearned(self) -> "Candidate":
        """Linearised about the layout's first guess, and no learned field."""
        expansion = self.estimate.expansion
        nothing = replace(expansion, coefficients=np.zeros(expansion.coefficients.shape))
        return self.at(np.asarray(self.layout.grid.chain.xs), nothing, loosen=False)

    def averaging(self) -> "Candidate":
        """From here on, its steps average over the states."""
        if self.estimate.units is not None:
            return self
        return replace(self, tilt=np.zeros(self.estimate.slopes.shape))

    def corrected(self, scored: Scored) -> tuple["Candidate", Scored]:
        """The step after any averaging over the states, and this candidate with its new tilt."""
        if self.tilt is None or not np.isfinite(scored.neg_log_evidence):
            return self, scored
        layout, posterior = self.layout, scored.posterior
        if self.part is not Part.WHOLE:
            posterior = self.part.posterior_in_whole(posterior, scored.expansion)
        estimate = replace(self.estimate, expansion=scored.expansion)
        place = estimate, layout.grid, layout.windows, scored.whitener
        expansion, states, cost, tilt = tilted_step(
            *place, posterior.precision, self.tilt, np.asarray(_TILT_SHARE)
        )
        plain, cost = scored.expansion, float(cost)

        def partly(share: float) -> Expansion:
            weights = _between(plain.coefficients, expansion.coefficients, share)
            return replace(plain, coefficients=weights)

        share = 1.0
        if not cost < scored.posterior.precision.shape[-1] / 2:  # Further than a posterior draw.
            share = self._descending_share(partly, cost)
        if share == 0:
            return self.averaging(), scored
        scored = scored._replace(
            neg_log_evidence=float(scored.neg_log_evidence) + share**2 * cost,
            expansion=partly(share),
            states=_between(scored.states, states, share),
        )
        return replace(self, tilt=share * np.asarray(tilt)), scored

    def _descending_share(self, field: Callable[[float], Expansion], cost: float) -> float:
        """The share of a correction that lowers the averaged objective.

        The tilt is only that objective's slope. Where the data holds the weights loosely, a whole
        step along it leads far past the minimum, and the next slope is steeper still.
        """

        def objective(share: float) -> float:
            estimate, layout = replace(self.estimate, expansion=field(share)), self.layout
            value, slopes = noise_log_determinant(estimate, layout.grid, layout.windows)
            return share**2 * cost + float(value) / 2 - log_volume(layout.windows, slopes)

        without = objective(0.0)
        return next((share for share in _CORRECTION_SHARES if objective(share) < without), 0.0)

    def moved(self, scored: Scored, share: float) -> "Candidate":
        """Take the new field, and `share` of the way to the new states."""
        states = np.asarray(self.estimate.states)
        move = np.asarray(scored.states) - states
        share = min(share, 1 / max(np.max(np.abs(move) / self.estimate.spread), 1e-30))
        return replace(self.at(states + share * move, scored.expansion), scored=scored)

    def settled(
        self, steps: int, after_step: Callable[["Candidate"], "Candidate"] = lambda same: same
    ) -> "Candidate":
        """Gauss-Newton steps, damped while they overshoot, until the evidence stops changing."""
        current, share, previous = self, 0.6, None
        last_value = np.inf if self.scored is None else float(self.scored.neg_log_evidence)
        for _ in range(steps):
            current, scored = current.corrected(current.evaluate())
            value = float(scored.neg_log_evidence)
            if not np.isfinite(value):
                return replace(current, scored=scored) if previous is None else current
            move = (np.asarray(scored.states) - current.estimate.states) / self.estimate.spread
            if previous is not None:
                overshot = np.vdot(move, previous) < -0.3 * np.vdot(previous, previous)
                share = share / 2 if overshot else min(1.0, 2 * share)
            small = np.abs(move).max() < 0.02
            current = after_step(
                current.moved(scored, 1.0 if small and previous is None else share)
            )
            if abs(value - last_value) < 2 * self.negligible:
                break
            previous, last_value = move, value
        return current

    def tuned(
        self, evaluations: int, kernel: bool = True, noise: bool = True, coarse: bool = False
    ) -> "Candidate":
        """Raise the evidence of the current linearisation, and take its step."""
        space, unpack = self.space, self.space.unpacker(self.hyper)
        start = space.vector(self.hyper)
        held = space.in_kernel & (not kernel)
        held[space.noise] = not noise

        def objective(point: np.ndarray) -> Trial:
            trial = self.changed(hyper=unpack(point))
            scored = trial.evaluate(sweeps=0)
            cost, slope = space.penalty(point, kernel)
            value, gradient = float(scored.neg_log_evidence) + cost, flat(scored.gradient)
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                return Trial(point, np.inf, gradient, gradient, replace(trial, scored=scored))
            curvature = space.curvature(gradient, trial.estimate, self.layout, scored)
            trial = replace(trial, scored=scored, cost=cost)
            return Trial(point, value, gradient + slope, curvature, trial)

        # The evidence lacks the tilt, so under process noise it would tune away any damping.
        absolute, process, relative = noise_shares(self.hyper.noise, self.layout.recording)
        is_driven = self.tilt is not None and bool(np.any(process > np.hypot(absolute, relative)))
        low, high = (np.where(held, start, bound) for bound in space.bounds(start, is_driven))
        tolerance = self.negligible * (10 if coarse else 1 if kernel else 3)
        best = minimise(objective, start, low, high, space.longest, evaluations, tolerance)
        if not np.isfinite(best.value):
            return replace(self, scored=best.extra.scored)
        tuned = best.extra
        scored = tuned.scored if self.estimate.units is None else tuned.evaluate()
        tuned, scored = tuned.corrected(scored)
        return tuned.moved(scored, 0.6)

    def screened(self) -> "Candidate":
        """Distrust measurements that the rest of the data contradicts, and forgive the others."""
        seen = np.asarray(self.layout.grid.counts) > 0
        pulls, distrust = np.asarray(self.scored.pulls), np.asarray(self.estimate.distrust)
        # The evidence's slope in an entry's variance gives its leave-one-out precision for free.
        precision = 2 * np.asarray(self.scored.variance_gradient) + pulls**2
        informed = seen & (precision > 0)
        precision = np.where(informed, precision, 1)
        misses = np.where(informed, pulls / precision, 0)
        nominal = np.asarray(self.scored.variance) - distrust
        surprise = np.abs(misses) / np.sqrt(np.maximum(1 / precision - distrust, nominal))
        suspect = np.zeros_like(seen)
        for state in range(self.layout.recording.measured):
            rows = np.flatnonzero(informed[:, state])
            if len(rows) < 30:
                continue
            sizes = np.pad(surprise[rows, state], 1)
            # Outliers inflate the tuned noise, so they are judged against the median instead.
            limit = OUTLIER_DEVIATIONS * max(np.median(sizes) / 0.6745, 0.8)
            peak = (sizes[1:-1] >= np.maximum(sizes[:-2], sizes[2:])) | (distrust[rows, state] > 0)
            suspect[rows, state] = peak & (sizes[1:-1] > limit)
        suspect &= np.abs(misses) > LEAST_OUTLIER * self.estimate.spread
        return self.changed(distrust=np.where(suspect, misses**2, 0))

    @property
    def sample_distrust(self) -> np.ndarray:
        return np.asarray(self.estimate.distrust)[self.layout.position]

    def on(self, layout: Layout, sample_distrust: np.ndarray | None = None) -> "Candidate":
        """The same model on other nodes: by default for the same samples."""
        distrust = np.zeros(layout.grid.measured.shape)
        distrust[layout.position] = (
            self.sample_distrust if sample_distrust is None else sample_distrust
        )
        moved = replace(self, layout=layout).changed(distrust=distrust)
        moved = moved.at(np.asarray(layout.grid.chain.xs), self.estimate.expansion)
        return moved if self.tilt is None else moved.averaging()

    def regridded(self, most_nodes: int | None) -> "Candidate":
        """With the nodes placed anew, unless there is no budget for that."""
        if most_nodes is None:
            return self
        tolerance = max(self.noise_share / 100, noise_floor())
        states, slopes = np.asarray(self.estimate.states), np.asarray(self.estimate.slopes)
        layout = adapted_layout(self.layout, states, slopes, tolerance, most_nodes)
        return self if layout is self.layout else self.on(layout)

    def recentred(self, rank: int | None = None) -> "Candidate":
        nodes, used = self.layout.nodes(self.estimate.states)
        rank = rank or len(self.estimate.centres)
        return self.changed(centres=pick_centres(nodes, used, rank, self.hyper.kernel))


def _between(start: Any, end: Any, share: float) -> np.ndarray:
    return (1 - share) * np.asarray(start) + share * np.asarray(end)


def pick_centres(nodes: Points, used: np.ndarray, rank: int, kernel: AbstractKernel) -> Points:
    kinds = (ControlAffine, AbstractScaledKernel)
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: isinstance(part, kinds))
    if {isinstance(part, ControlAffine) for part in parts if isinstance(part, kinds)} == {True}:
        # The kernels see the states only, so the inputs must not steer the choice.
        nodes = Points(nodes.x, 0 * nodes.u + nodes.u.mean(axis=0))
    return _farthest_points(nodes, used, rank)


_farthest_points = cold_program(farthest_points)
