"""Candidates fitted on simulation error: linear, with dense units, or a polished equation."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._data import Trajectories
from .._judging.replay import Replay
from .._laws import Network, Symbolic
from .._models import Field
from .._numerics.trees import replace
from .._shooting.batches import BATCH, descend_all, is_batched, plain_member, restarted
from .._shooting.course import make_course, rounded_nodes
from .._shooting.descent import Member, Task
from .._shooting.law import Space, values_of, with_values
from .._shooting.path import Integrator
from .._solvers import Noise
from .contest import Contest, Entry, bounds_of, pieces_of, winner
from .law_model import (
    Uncertainty,
    assessed,
    fitted_law,
    habits_of,
    has_offsets,
    law_field,
    may_have_offsets,
)
from .polishing import Fit, relevant, with_enough_substeps, with_pooling

UNITS, MOST_STATES, _MOST_BENT_STATES, _MOST_DELAYS = 6, 12, 8, 4
_MOST_SQUARED = 3
_STEPS_PER_TIMESCALE, _MOST_PARTS = 2.0, 8
_ROUND_STEPS, _ROUNDS = 15, 8
# Where a model is only approximate, its worst misses are what it has to learn from.
_LENIENCY = 9.0
# A held-out error within this factor may be bad luck.
_NEARLY = 1.5
# The precision of the prior on linear weights and on starts, and that which switches a part off.
_LOOSE, _OFF = 0.05, 1e10
# Hidden states can be mixed at will, and a draw far along such a mixing is another model.
_WIDEST_DRAW = 0.1
# Whether each start has quadratic terms, units and an output map; and its `Member.caution`.
_VARIANTS = [(True, False, False, 1.0), (True, True, False, 1.0)] + [
    (False, True, has_map, caution)
    for caution, maps in ((1.0, (False, True)), (0.3, (False, True, False, True)))
    for has_map in maps
]
# Without inputs to follow, a path drifts out of phase, so each of these gains gives a candidate.
_GAINS = (0.8, 0.1, 0.0)


class Shooting(NamedTuple):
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
    ) -> "Shooting":
        recording = contest.recording
        bounds = bounds_of(recording.runs)
        xs = np.where(contest.is_held_out[:, None], np.nan, recording.samples.xs)
        rest = recording._replace(samples=replace(recording.samples, xs=xs))
        columns = {"state_names": whole.state_names, "input_names": whole.input_names}
        data, training = (replace(pieces_of(r, *bounds), **columns) for r in (recording, rest))
        is_whole = len(data) == len(whole) and data.present.sum() == np.sum(whole.present)
        return cls(contest, data, training, order, is_whole, names, tick)

    @property
    def gains(self) -> tuple[float, ...]:
        return _GAINS if self.data.us is None else _GAINS[-1:]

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
            own_precision=np.where(np.arange(own.shape[1]) < count, _OFF, _LOOSE)
        )

    def descended(
        self, task: Task, members: Sequence[Member], steps: int = _ROUND_STEPS
    ) -> list[Fit]:
        """Those that stay finite, in order."""
        self.tick()
        ends = descend_all(task, members, steps, 1e-2)
        return [Fit(task, end) for end in ends if np.isfinite(end.at.cost)]

    def entries(self, name: str, fits: list[Fit], groups: np.ndarray) -> list[Entry]:
        """Whichever wins, those of its kind that did nearly as well are finished beside it."""
        entries = []
        for fit in fits:
            law = fitted_law(fit)
            is_equation = not (isinstance(law, Network) and law.is_bent)
            if isinstance(law, Network):  # The forecasts begin in the middle of a run.
                law = replace(law, before=np.ones_like(law.before))
            entries.append(self.contest.entry(name, law, habits_of(fit), fit.freedom, is_equation))

        def peers(entry: Entry) -> list[Fit]:
            return [
                fit
                for fit, other in zip(fits, entries, strict=True)
                if other is entry
                or (
                    not (entry.is_equation or other.is_equation)
                    and other.error < _NEARLY * entry.error
                )
            ]

        return [
            e._replace(finish=functools.partial(self._finished, name, peers(e), groups))
            for e in entries
        ]

    def _finished(self, name: str, fits: list[Fit], groups: np.ndarray, held_out: Replay) -> Field:
        """On all the data. The held-out runs' starts are found first, with the model as it is."""
        task = replace(fits[0].task, course=self.course(self.data, fits[0].task.law))
        gain, members = float(fits[0].member.gain), [fit.member for fit in fits]
        held = [restarted(m, free=m.free & False, gain=max(gain, _GAINS[0])) for m in members]
        members = [
            restarted(m, own=end.member.own)
            for m, end in zip(members, descend_all(task, held, 10), strict=True)
        ]
        # A short while of nudging brings a path back that drifts off over the added samples.
        for trial_gain in (max(gain, _GAINS[1] * (self.data.us is None)), *[gain] * _ROUNDS):
            fits = self.descended(task, [m._replace(gain=trial_gain) for m in members]) or fits
            members = [relevant(fit, groups) for fit in fits]
            if all(fit.end.gained < 0.01 * fit.redundancy for fit in fits) and trial_gain == gain:
                break
        redundancy = min(fit.redundancy for fit in fits)
        fit = min(fits, key=lambda fit: _penalised_misfit(fit, redundancy))
        fit = with_enough_substeps(with_pooling(fit) if has_offsets(fit) else fit, _ROUND_STEPS)[0]
        free = fit.member.free
        law, varied = fitted_law(fit), free
        if isinstance(law, Network):
            # Given what is inside the units the model is linear, so that its draws are sound.
            varied = free & (_marks(law, weights=1, delay=1) > 0)
            has_readout = may_have_offsets(fit) or bool(law.output_map[..., 0].any())
            law = replace(law, has_readout=has_readout)
        variances, directions = np.linalg.eigh(fit.redundancy * fit.covariance(varied).shared)
        uncertainty = Uncertainty(
            directions * np.sqrt(variances.clip(0, _WIDEST_DRAW**2)) * varied[:, None]
        )
        extra = self.data.xs.shape[-1] * (isinstance(law, Network) and law.has_readout)
        names = self.state_names(len(self.contest.recording.spread) + extra)
        return law_field(
            fit, law, self.data, names, uncertainty, assessed(fit, self.data, held_out), name
        )


def _penalised_misfit(fit: Fit, redundancy: float) -> float:
    """Akaike's criterion, where this many measurements count as one."""
    return float(fit.end.at.misfit + fit.freedom * redundancy)


def _marks(network: Network, **marks: Any) -> np.ndarray:
    """A number for each parameter: as given for these arrays, and otherwise zero."""
    blank = with_values(network, 0 * values_of(network))
    return values_of(replace(blank, **{key: getattr(blank, key) + x for key, x in marks.items()}))


def _network_task(
    shooting: Shooting, units: int, degree: int, delays: bool
) -> tuple[Task, np.ndarray]:
    """And which rows are learned."""
    recording = shooting.contest.recording
    states, measured, scales = len(recording.spread), recording.measured, recording.scales
    is_derived = np.arange(states) < (shooting.order - 1) * measured
    network = Network.zero(
        scales.centre,
        scales.spread,
        recording.spread / recording.timescale,
        units=units,
        degree=degree,
        affine=scales.affine,
        measured=measured,
        map_units=2 * bool(units and recording.hidden and shooting.order == 1),
        shift=np.eye(states, k=measured) * is_derived[:, None],
        delay_unit=recording.timescale if delays else None,
    )
    space = Space.linear(values_of(network), 1.0, recording.spread)
    space = replace(space, low=np.where(_marks(network, delay=1, before=1), 0, space.low))
    space = replace(space, high=np.where(_marks(network, before=1), 1, space.high))
    may_differ = shooting.has_whole_runs and len(shooting.data) > 1 and shooting.data.us is not None
    per_run = np.flatnonzero(
        _marks(network, offset=may_differ and recording.followed[:measured].all())
    )
    return shooting.task(network, space, tuple(per_run.tolist())), ~is_derived[:, None]


def _linear_starts(shooting: Shooting, network: Network, rows: np.ndarray) -> Iterator[np.ndarray]:
    """A regression on the first guess of the states, and then damped rotations at random."""
    recording, rng = shooting.contest.recording, np.random.default_rng(0)
    samples, scales, states = recording.samples, recording.scales, len(rows)
    z = (np.hstack([recording.guess, samples.us]) - scales.centre) / scales.spread
    at = np.flatnonzero(samples.linked & (samples.steps > 0) & ~shooting.contest.is_held_out)
    rates = (z[at + 1] - z[at])[:, :states] / samples.steps[at, None] * recording.timescale
    design = np.column_stack([np.ones(len(at)), z[at]])
    regression = np.linalg.solve(
        design.T @ design + 1e-3 * len(at) * np.eye(design.shape[1]), design.T @ rates
    ).T
    yield regression * rows
    for count in range(1, BATCH):
        turn = rng.standard_normal((states, states)) * (0.1, 0.5, 1.0)[count % 3]
        drawn = np.hstack(
            [
                np.zeros((states, 1)),
                turn - turn.T - (0.2, 1.0)[count % 2] * np.eye(states),
                0.3 * rng.standard_normal((states, z.shape[1] - states)),
            ]
        )
        if not rows.all():  # A velocity is pulled back by its position, or the start would diverge.
            derived, measured = int(np.sum(~rows)), recording.measured
            drawn[derived : derived + measured, 1 : 1 + measured] = (
                -np.eye(measured) * (0.3, 1, 2)[count % 3]
            )
        yield drawn * rows


def linear_fits(shooting: Shooting) -> list[tuple[Entry, Fit]]:
    """For each gain, the best linear model; and with inputs, also with delays and with offsets."""
    inputs = len(shooting.data.input_names)
    task, rows = _network_task(shooting, 0, 1, delays=0 < inputs <= _MOST_DELAYS)
    network: Any = task.law
    is_weight = _marks(network, weights=rows) > 0
    members = [
        shooting.member(task, values_of(replace(network, weights=weights)))
        for weights in _linear_starts(shooting, network, rows)
    ]
    fits = [
        m._replace(free=is_weight, precision=_LOOSE * is_weight, gain=_GAINS[0]) for m in members
    ]
    fits, found = shooting.descended(task, fits), []
    for gain in shooting.gains:
        fits = shooting.descended(
            task, [restarted(f.member, gain=gain) for f in fits], 3 * _ROUND_STEPS
        )
        found += [min(fits, key=lambda fit: fit.end.at.cost)] if fits else []
    if found and len(network.delay):
        best, is_delay = found[0].member, _marks(network, delay=1) > 0
        free = best.free | (_marks(network, delay=1, before=1) > 0)
        delayed = [
            restarted(best, shared=best.shared + d * is_delay, free=free)
            for d in (0.02, 0.1, 0.3, 1)
        ]
        found += _if_supported(
            shooting.descended(task, delayed, 3 * _ROUND_STEPS), found[0], inputs
        )
    if found and task.per_run:
        best = found[-1].member
        precision = np.where(best.own_precision < _OFF, best.own_precision, 4.0)
        shifted = shooting.descended(
            task, [restarted(best, own_precision=precision)], 3 * _ROUND_STEPS
        )
        found += _if_supported([with_pooling(fit) for fit in shifted], found[-1], len(best.own) - 1)
    groups = np.full(len(is_weight), -1)
    return list(zip(shooting.entries("linear", found, groups), found, strict=True))


def _if_supported(fits: list[Fit], simpler: Fit, added: int) -> list[Fit]:
    """The best of them, if it gains what the Bayesian information criterion asks."""
    best = min(fits, key=lambda fit: fit.end.at.cost, default=simpler)
    gain = (simpler.end.at.misfit - best.end.at.misfit) / best.redundancy
    return [best] if gain > added * np.log(best.seen.sum() / best.redundancy + 1) / 2 else []


def network_entries(shooting: Shooting, linear: Fit, equation: bool) -> list[Entry]:
    """Units, quadratic terms and an output map, added to a linear model in several ways."""
    start: Any = fitted_law(linear)
    if len(start.rate_unit) > _MOST_BENT_STATES:
        return []
    task, rows = _network_task(
        shooting,
        0 if equation else UNITS,
        2 if equation or len(start.rate_unit) <= _MOST_SQUARED else 1,
        bool(start.delay.any()),
    )
    network: Any = task.law
    column, rng = np.arange(network.weights.shape[1]), np.random.default_rng(1)
    is_linear, is_unit = column < network.linear_count, column >= network.term_count
    weights = np.pad(start.weights, ((0, 0), (0, np.sum(~is_linear))))
    kept = {key: getattr(start, key)[: len(network.delay)] for key in ("delay", "before")}
    seen = linear.seen.any(axis=2)
    points = np.hstack([linear.end.at.path.states[seen], linear.task.course.us[seen][:, 0]])
    members = []
    for has_squares, has_units, has_map, caution in _VARIANTS[: 1 if equation else None]:
        output_map = rng.standard_normal(network.output_map.shape) * [0, 1, 1]
        drawn = replace(
            network.with_random_units(points, rng), weights=weights, output_map=output_map, **kept
        )
        columns = is_linear | np.where(is_unit, has_units, has_squares)
        free = (
            _marks(network, weights=rows * columns, inner=has_units, output_map=has_map, delay=1)
            > 0
        )
        precision = np.where(_marks(network, weights=is_linear, delay=1), _LOOSE, 1.0) * free
        changes = {"shared": values_of(drawn), "free": free, "precision": precision}
        members.append(restarted(linear.member, caution=np.asarray(caution), **changes))
    groups = (
        _marks(network, weights=np.where(is_unit, 1, 2 * ~is_linear), inner=1, output_map=1).astype(
            int
        )
        - 1
    )
    entries = []
    for gain in shooting.gains:
        fits = []
        for count in range(max(_ROUNDS // len(shooting.gains), 3)):
            fits = shooting.descended(task, [m._replace(gain=gain) for m in members])
            if count and not is_batched(task):  # So much data is not overfitted, and is slow.
                fits = sorted(fits, key=lambda fit: fit.end.at.misfit)[: max(len(fits) - 2, 2)]
            members = [relevant(fit, groups) for fit in fits]
        entries += shooting.entries("network", fits, groups)
    return entries


def polished_entries(shooting: Shooting, law: Symbolic, is_coefficient: np.ndarray) -> list[Entry]:
    """An equation with its numbers fitted on simulation error, whole or without its idle terms."""
    values = np.asarray(law.values)
    task = shooting.task(
        law, Space.linear(values, np.abs(values), shooting.contest.recording.spread)
    )
    whole = shooting.member(task, task.space.guess)._replace(precision=1e-2 * is_coefficient)
    groups = np.where(is_coefficient, np.arange(len(values)), -1)
    members, entries = [whole, whole], []
    for gain in _GAINS:
        fits = []
        for _ in range(4):
            fits = shooting.descended(task, [m._replace(gain=gain) for m in members])
            members = [
                relevant(fit, groups, prune=True) if k else fit.member for k, fit in enumerate(fits)
            ]
        if gain in shooting.gains:
            entries += shooting.entries("sparse", fits, 0 * groups - 1)
    return entries


def rivals(shooting: Shooting, equation: bool) -> list[Entry]:
    if len(shooting.contest.recording.spread) > MOST_STATES or not (
        linear := linear_fits(shooting)
    ):
        return []
    entries = [entry for entry, _ in linear]
    chosen = linear[
        0 if shooting.data.us is None else [e is winner(entries) for e in entries].index(True)
    ]
    return entries + network_entries(shooting, chosen[1], equation)
