"""A model in the making. The host drives the engine's compiled step and its evidence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from .._engine.evidence import Hyperparameters, Scored, scored
from .._engine.local import Shared
from .._engine.measurements import outliers
from .._engine.problem import Point, Problem, State
from .._engine.step import step
from .._kernels import AbstractKernel, ControlAffine, Points
from .._kernels.coordinates import AbstractScaledKernel
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .._solvers.centres import farthest_points
from .layout import Layout, adapted_layout
from .optimise import Trial, minimise
from .prior import Prior
from .tuning import Space, flat, noise_floor, noise_from_shares, noise_shares

# A solve about another field's Jacobians moves the states by this share, unless they move by less
# than `_SMALL_MOVE` spreads.
_RESTART_SHARE, _SMALL_MOVE = 0.6, 0.02
_FIRST_RADIUS = 1.0

_outliers, _farthest_points = cold_program(outliers), cold_program(farthest_points)


@dataclass(frozen=True)
class Candidate:
    """Attributes:
    expansion: The field of `weights`.
    cost: The negative log prior of its hyperparameters.
    terms_cost: That of its selected terms.
    is_cut_short: Whether longer equations scored better, but were refused as patchwork.
    radius: How far one round of tuning may move a hyperparameter.
    tick: Called after each compiled step, for the progress bar.
    """

    prior: Prior
    layout: Layout
    problem: Problem
    space: Space
    tick: Callable[[], Any]
    states: np.ndarray
    weights: Any = None
    expansion: Any = None
    posterior: Any = None
    neg_log_evidence: float = np.inf
    cost: float = 0.0
    terms_cost: float = 0.0
    is_cut_short: bool = False
    radius: float = np.inf

    @cached_property
    def score(self) -> float:
        """The negative log posterior odds, for measurements in units of their spread."""
        counts = np.asarray(self.layout.grid.counts).sum(axis=0)
        value = self.neg_log_evidence + self.cost + self.terms_cost
        value -= float(counts @ np.log(self.layout.recording.spread))
        return value if np.isfinite(value) else np.inf

    @cached_property
    def point(self) -> Point:
        """The linearisation about its states and its field; without weights, the given field."""
        point = Shared.of(self.problem, self.weights).point(self.layout.segment, self.states)
        decays = self.layout.recording.decays
        if self.weights is None and decays.any():
            # Without a slope, a stiff state's equations on long steps would count as exact.
            return point._replace(jacobians=np.asarray(point.jacobians) - np.diag(decays))
        return point

    @cached_property
    def outliers(self) -> np.ndarray:
        problem = replace(self.problem, dynamics=None, penalty=None)
        return np.asarray(_outliers(problem, self.layout.grid, self.states))

    @cached_property
    def freedom(self) -> float:
        """How many of the weights the data determines."""
        precision = np.asarray(self.posterior.precision)
        return float(np.sum(1 - np.diagonal(np.linalg.inv(precision), axis1=1, axis2=2)))

    @property
    def negligible(self) -> float:
        """A change in the score, in nats, that is not worth another step."""
        return 0.1 + 1e-4 * self.layout.recording.samples.xs.size

    @property
    def hyper(self) -> Hyperparameters:
        return Hyperparameters.of(self.problem)

    @property
    def centres(self) -> Any:
        return self.problem.dynamics.centres

    @property
    def noise_share(self) -> float:
        """The typical noise per sample, of every kind, over the spread."""
        recording = self.layout.recording
        shares = noise_shares(self.problem.noise, recording)[:, : recording.measured]
        return float(np.sqrt(np.mean(np.sum(shares**2, axis=0))))

    def with_hyper(self, **changes: Any) -> "Candidate":
        return replace(self, problem=replace(self.hyper, **changes).put_in(self.problem))

    def with_dynamics(self, **changes: Any) -> "Candidate":
        dynamics = replace(self.problem.dynamics, **changes)
        return replace(self, problem=replace(self.problem, dynamics=dynamics))

    def loosened(self) -> "Candidate":
        """With as much process noise as it has noise of any kind, which widens the basin."""
        recording = self.layout.recording
        shares = noise_shares(self.problem.noise, recording)
        shares[1] = np.maximum(shares[1], self.noise_share)
        return self.with_hyper(noise=noise_from_shares(shares, recording))

    def scored(self, point: Point) -> Scored:
        self.tick()
        return scored(self.problem, self.layout.segment, point)

    def restarted(self, point: Point, solution: Scored | None = None) -> "Candidate":
        """Solved about `point`, which is how it gets weights in a basis that has changed."""
        solution = self.scored(point) if solution is None else solution
        start = np.asarray(point.states)
        move = np.asarray(solution.states) - start
        size = np.max(np.abs(move) / self.layout.recording.spread)
        share = 1.0 if size < _SMALL_MOVE else min(_RESTART_SHARE, 1 / size)
        return self._with_result(solution, start + share * move, solution.weights)

    def _with_result(self, result: Any, states: np.ndarray, weights: Any) -> "Candidate":
        return replace(
            self,
            states=states,
            weights=np.asarray(weights),
            expansion=result.expansion,
            posterior=result.posterior,
            neg_log_evidence=float(result.neg_log_evidence),
        )

    def settled(self, steps: int) -> "Candidate":
        """Gauss-Newton steps, until the objective stops falling."""
        current = self
        segments = jax.tree.map(lambda x: np.asarray(x)[None], self.layout.segment)
        for _ in range(steps):
            self.tick()
            state = State(current.states[None], current.weights)
            result = step(current.problem, segments, state, averages=True)
            states, weights = result.state
            if not np.isfinite(result.neg_log_evidence):
                return replace(current, neg_log_evidence=np.inf) if current is self else current
            current = current._with_result(result, np.asarray(states)[0], weights)
            # After a whole step that gained little, the next would gain far less.
            if result.gain < (20 if result.share == 1 else 2) * self.negligible:
                break
        return current

    def tuned(
        self, evaluations: int, kernel: bool = True, noise: bool = True, coarse: bool = False
    ) -> "Candidate":
        """Raise the evidence of the current linearisation, and solve that."""
        space, unpack, point = self.space, self.space.unpacker(self.hyper), self.point
        start = space.vector(self.hyper)
        held = space.in_kernel & (not kernel)
        held[space.noise] = not noise

        def objective(vector: np.ndarray) -> Trial:
            trial = replace(self, problem=unpack(vector).put_in(self.problem))
            solution, (cost, slope) = trial.scored(point), space.penalty(vector, kernel)
            value, gradient = float(solution.neg_log_evidence) + cost, flat(solution.gradient)
            extra = replace(trial, cost=cost), solution
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                return Trial(vector, np.inf, gradient, gradient, extra)
            curvature = space.curvature(gradient, trial.problem.noise, self.layout, point, solution)
            return Trial(vector, value, gradient + slope, curvature, extra)

        # This evidence holds the Jacobians fixed, so under process noise it tunes damping away.
        absolute, process, relative = noise_shares(self.problem.noise, self.layout.recording)
        is_driven = self.problem.coupled and bool(np.any(process > np.hypot(absolute, relative)))
        low, high = (np.where(held, start, bound) for bound in space.bounds(start, is_driven))
        down, up = space.within(self.radius)
        low, high = np.clip(start + down, low, high), np.clip(start + up, low, high)
        tolerance = self.negligible * (10 if coarse else 1 if kernel else 3)
        best = minimise(objective, start, low, high, space.longest, evaluations, tolerance)
        if not np.isfinite(best.value):
            return replace(self, neg_log_evidence=np.inf)
        return best.extra[0].restarted(point, best.extra[1])

    def improved(
        self,
        settle: Callable[["Candidate"], "Candidate"],
        evaluations: int,
        kernel: bool = True,
        coarse: bool = False,
    ) -> "Candidate":
        """Tuned and settled, if the score then falls.

        Tuning trusts one linearisation, so it may go too far. Its move is then cut short, and
        later ones are kept within that radius until they succeed.
        """
        tuned = self.tuned(evaluations, kernel, coarse=coarse)
        trial = settle(tuned) if np.isfinite(tuned.score) else tuned
        if trial.score < self.score + self.negligible:
            return replace(trial, radius=2 * self.radius)
        space, radius = self.space, min(self.radius / 2, _FIRST_RADIUS)
        start = space.vector(self.hyper)
        vector = start + np.clip((space.vector(tuned.hyper) - start) / 2, *space.within(radius))
        trial = replace(self, problem=space.unpacker(self.hyper)(vector).put_in(self.problem))
        trial = replace(trial, cost=space.penalty(vector, kernel)[0])
        best = min(self, settle(trial.restarted(self.point)), key=lambda one: one.score)
        return replace(best, radius=radius)

    def on(self, layout: Layout) -> "Candidate":
        """The same field on other nodes, with their first guess of the states."""
        return replace(self, layout=layout, states=np.asarray(layout.grid.chain.xs))

    def unlearned(self) -> "Candidate":
        """At the layout's first guess, with no learned field."""
        return replace(self.on(self.layout), weights=None)

    def regridded(self, most_nodes: int | None) -> "Candidate":
        """With the nodes placed anew, unless there is no budget for that."""
        if most_nodes is None:
            return self
        tolerance, jacobians = max(self.noise_share / 100, noise_floor()), self.point.jacobians
        layout = adapted_layout(
            self.layout, self.states, np.asarray(jacobians), tolerance, most_nodes
        )
        return self if layout is self.layout else self.on(layout)

    def recentred(self, rank: int | None = None) -> "Candidate":
        """Solved on centres that cover its present states."""
        nodes = self.layout.nodes(self.states)
        centres = pick_centres(*nodes, rank or len(self.centres), self.hyper.kernel)
        return self.with_dynamics(centres=centres).restarted(self.point)


def pick_centres(nodes: Points, used: np.ndarray, rank: int, kernel: AbstractKernel) -> Points:
    kinds = (ControlAffine, AbstractScaledKernel)
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: isinstance(part, kinds))
    if {isinstance(part, ControlAffine) for part in parts if isinstance(part, kinds)} == {True}:
        # The kernels see the states only, so the inputs must not steer the choice.
        nodes = Points(nodes.x, 0 * nodes.u + nodes.u.mean(axis=0))
    return _farthest_points(nodes, used, rank)
