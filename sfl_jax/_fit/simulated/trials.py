"""Fitting a candidate on the training part, entering it in the contest, and finishing it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._data import Trajectories
from ..._judging.assessment import assess
from ..._laws import Network
from ..._models import Field
from ..._numerics.trees import replace
from ..._shooting.batches import descend_all, is_small, plain_member
from ..._shooting.course import make_course, rounded_nodes
from ..._shooting.descent import Member, Task
from ..._shooting.law import Space, values_of, with_values
from ..._shooting.path import Integrator
from ..._solvers import Noise
from ..contest import Contest, Entry, bounds_of, kept_in, pieces_of
from ..intervals import Uncertainty
from ..law_model import (
    fitted_law,
    habits_of,
    has_offsets,
    law_field,
    may_have_offsets,
    training_replay,
)
from ..polishing import (
    Fit,
    relevant,
    with_enough_substeps,
    with_pooling,
    with_relative_noise,
)
from .rehearsal import dissent

_STEPS_PER_TIMESCALE, _MOST_PARTS = 2.0, 8
ROUND_STEPS, ROUNDS = 15, 8
# Where a model is only approximate, its worst misses are what it has to learn from.
_LENIENCY = 9.0
# A held-out error within this factor may be bad luck.
_NEARLY = 2.0
# The precision of the prior on linear weights and on starts, and that which switches a part off.
LOOSE, OFF = 0.05, 1e10
# Hidden states can be mixed at will, and a draw far along such a mixing is another model.
_WIDEST_DRAW = 0.1
# Without inputs to follow, a path drifts out of phase, so each of these gains gives a candidate.
GAINS = (0.8, 0.1, 0.0)


class Trials(NamedTuple):
    """What the candidates share.

    Attributes:
        data: The contest's recording as runs, and `training` the same without what is held out.
        has_whole_runs: Whether those are the user's own runs, which may each have an offset.
    """

    contest: Contest
    data: Trajectories
    training: Trajectories
    order: int
    has_whole_runs: bool
    state_names: Callable[[int], tuple[str, ...]]
    tick: Callable[[], Any]

    @classmethod
    def of(
        cls, contest: Contest, whole: Trajectories, order: int, names: Any, tick: Any
    ) -> "Trials":
        recording = contest.recording
        bounds = bounds_of(recording.runs)
        xs = np.where(contest.is_held_out[:, None], np.nan, recording.samples.xs)
        rest = recording._replace(samples=replace(recording.samples, xs=xs))
        columns = {"state_names": whole.state_names, "input_names": whole.input_names}
        data, training = (replace(pieces_of(r, *bounds), **columns) for r in (recording, rest))
        is_whole = len(data) == len(whole) and data.present.sum() == np.sum(whole.present)
        return cls(contest, data, training, order, is_whole, names, tick)

    @property
    def is_driven(self) -> bool:
        return self.data.us is not None

    @property
    def gains(self) -> tuple[float, ...]:
        return GAINS[-1:] if self.is_driven else GAINS

    def task(self, law: Any, space: Space, per_run: tuple[int, ...] = ()) -> Task:
        # A state that is measured once in each run, as a dose is, is taken to be nearly exact.
        is_learned = self.contest.recording.followed[: self.data.xs.shape[-1]]
        integrator = Integrator(np.asarray(1), stiff=False)
        course = self.course(self.training, law)
        return Task(law, space, integrator, course, is_learned, per_run, _LENIENCY)

    def course(self, data: Trajectories, law: Any) -> Any:
        recording = self.contest.recording
        mean_step = data.elapsed.max(axis=1).sum() / data.present.sum()
        parts = np.clip(
            np.ceil(_STEPS_PER_TIMESCALE * mean_step / recording.timescale - 0.2), 1, _MOST_PARTS
        )
        return jax.device_get(
            make_course(data, law, rounded_nodes(int(parts) * data.present.shape[1] + 1))
        )

    def member(self, task: Task, shared: np.ndarray) -> Member:
        recording, count = self.contest.recording, len(task.per_run)
        starts = recording.guess[bounds_of(recording.runs)[0]] / recording.spread
        own = np.hstack([np.zeros((len(starts), count)), starts])
        spread = recording.spread[: recording.measured] * np.where(task.is_learned, 1, 1e-3)
        member = plain_member(
            shared, own, jax.device_get(Noise(spread, relative=1e-12 + 0 * spread))
        )
        return member._replace(
            drift=0 * spread if self.is_driven else None,
            own_precision=np.where(np.arange(own.shape[1]) < count, OFF, LOOSE),
        )

    def descended(
        self, task: Task, members: Sequence[Member], steps: int = ROUND_STEPS
    ) -> list[Fit]:
        """Those that stay finite, in order."""
        self.tick()
        ends = descend_all(task, members, steps, 1e-2)
        return [Fit(task, end) for end in ends if np.isfinite(end.at.cost)]

    def _dissent(self, fits: list[Fit]) -> np.ndarray:
        return dissent(fits, self.contest.recording.spread[: self.data.xs.shape[-1]])

    def _entry(self, name: str, fit: Fit) -> Entry:
        law = fitted_law(fit)
        is_equation = not (isinstance(law, Network) and law.is_bent)
        return self.contest.entry(name, law, habits_of(fit.plain), fit.freedom, is_equation)

    def entries(self, name: str, fits: list[Fit], groups: np.ndarray | None = None) -> list[Entry]:
        """Whichever wins, those of its kind that did nearly as well are finished beside it."""
        if name == "network":
            fits = list(itertools.compress(fits, np.isfinite(self._dissent(fits))))
        entries = [self._entry(name, fit) for fit in fits]

        def peers(entry: Entry) -> list[Fit]:
            """Itself first. What the training part found idle, all the data may need."""
            pairs = sorted(zip(fits, entries, strict=True), key=lambda pair: pair[1] is not entry)
            if name == "sparse":
                return [fit for fit, _ in pairs]
            limit = 0 if entry.is_equation else _NEARLY * entry.error
            others = [
                fit for fit, other in pairs[1:] if other.error < limit and not other.is_equation
            ]
            return [pairs[0][0], *others]

        return [
            e._replace(finish=functools.partial(self._finished, e, peers(e), groups))
            for e in entries
        ]

    def _finished(self, entry: Entry, fits: list[Fit], groups: np.ndarray | None) -> Field:
        """On all the data. The held-out runs' starts are found first, with the model as it is."""
        task = replace(fits[0].task, course=self.course(self.data, fits[0].task.law))
        gain, trained = float(fits[0].member.gain), fits[0]
        fits = [Fit(task, fit.end).with_starts_found(max(gain, GAINS[0])) for fit in fits]
        unchanged, members = fits[0].with_starts_found(gain), [fit.member for fit in fits]
        unchanged = unchanged if np.isfinite(unchanged.end.at.cost) else trained
        # Much data is not overfitted, so the steps are better spent on one.
        members, rounds = (members, ROUNDS) if is_small(task) else (members[:1], 3 * ROUNDS)
        # A short while of nudging brings a path back that drifts off over the added samples.
        for trial_gain in (max(gain, GAINS[1] * (not self.is_driven)), *[gain] * rounds):
            fits = self.descended(task, [m._replace(gain=trial_gain) for m in members])
            members = [fit.member if groups is None else relevant(fit, groups) for fit in fits]
            if all(fit.end.gained < 0.01 * fit.redundancy for fit in fits) and trial_gain == gain:
                break
        # Having seen all the data, a model that forecasts it worse has been broken.
        limit = 1.1 * entry.error
        fits = [f for f in fits if self._entry(entry.name, f).error < limit] or [unchanged]
        if entry.name == "network" and self.is_driven:
            risks = np.hypot(self._dissent(fits), [2 * _rms_miss(fit.plain) for fit in fits])
            fit = fits[risks.argmin()] if np.isfinite(risks).any() else unchanged
        else:
            redundancy = min(fit.redundancy for fit in fits)
            fit = min(fits, key=lambda fit: _penalised_misfit(fit, redundancy))
        fit = with_relative_noise(fit) if fit.plain.redundancy == 1 and not gain else fit
        fit = with_enough_substeps(with_pooling(fit) if has_offsets(fit) else fit, ROUND_STEPS)[0]
        return self._model(entry, fit.plain)

    def _model(self, entry: Entry, fit: Fit) -> Field:
        law, varied = fitted_law(fit), fit.member.free
        if isinstance(law, Network):
            # Given what is inside the units the model is linear, so that its draws are sound.
            varied = varied & (marks(law, weights=1, delay=1) > 0)
            has_readout = may_have_offsets(fit) or law.has_output_map
            law = replace(law, has_readout=has_readout)
        variances, directions = np.linalg.eigh(fit.redundancy * fit.covariance(varied).shared)
        uncertainty = Uncertainty(
            directions * np.sqrt(variances.clip(0, _WIDEST_DRAW**2)) * varied[:, None]
        )
        extra = self.data.xs.shape[-1] * (isinstance(law, Network) and law.has_readout)
        names = self.state_names(len(self.contest.recording.spread) + extra)
        training = training_replay(fit, self.data)
        if fit.member.gain:  # A nudged path is no simulation.
            training = self._entry(entry.name, fit).replay._replace(lead=self.contest.lead)
        assessment = assess(
            self.data,
            training,
            entry.replay,
            fit.freedom,
            trained_on=kept_in(self.contest.recording),
        )
        return law_field(fit, law, self.data, names, uncertainty, assessment, entry.name)


def _rms_miss(fit: Fit) -> float:
    """Over the spread."""
    return float(np.sqrt(np.mean(fit.end.at.level**2)))


def _penalised_misfit(fit: Fit, redundancy: float) -> float:
    """Akaike's criterion, where this many measurements count as one."""
    return float(fit.end.at.misfit + fit.freedom * redundancy)


def marks(network: Network, **values: Any) -> np.ndarray:
    """A number for each parameter: as given for these arrays, and otherwise zero."""
    blank = with_values(network, 0 * values_of(network))
    return values_of(replace(blank, **{key: getattr(blank, key) + x for key, x in values.items()}))
