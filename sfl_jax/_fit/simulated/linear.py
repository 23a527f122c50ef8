"""The linear candidates, from one that starts at rest to one with delays and offsets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._judging.assessment import sensor_limits
from ..._laws import Network
from ..._numerics.trees import replace
from ..._shooting.batches import BATCH, restarted
from ..._shooting.descent import Member, Task
from ..._shooting.law import Space, values_of
from ..contest import bounds_of
from ..polishing import Fit, is_supported, likeliest_drift, with_pooling
from .trials import GAINS, LOOSE, OFF, ROUND_STEPS, Trials, marks

_MOST_DELAYS, _ROUNDS = 4, 3
# The precision of the first prior on each run's offset, in spreads.
_OFFSETS = 4.0


def network_task(
    trials: Trials, centre: np.ndarray, units: int, degree: int, delays: bool
) -> tuple[Task, np.ndarray]:
    """And which rows are learned."""
    recording = trials.contest.recording
    states, measured, scales = len(recording.spread), recording.measured, recording.scales
    is_derived = np.arange(states) < (trials.order - 1) * measured
    network = Network.zero(
        centre,
        scales.spread,
        recording.spread / recording.timescale,
        units=units,
        degree=degree,
        affine=scales.affine,
        measured=measured,
        map_units=2 * bool(units and recording.hidden and trials.order == 1),
        shift=np.eye(states, k=measured) * is_derived[:, None],
        delay_unit=recording.timescale if delays else None,
    )
    if network.output_map.size:
        limits = (sensor_limits(trials.data) - centre[:measured]) / scales.spread[:measured]
        network = replace(network, limits=np.where(np.isnan(limits), network.limits, limits))
    space = Space.linear(values_of(network), 1.0, recording.spread)
    space = replace(space, low=np.where(marks(network, delay=1, before=1), 0, space.low))
    space = replace(space, high=np.where(marks(network, before=1), 1, space.high))
    may_differ = trials.has_whole_runs and len(trials.data) > 1 and trials.is_driven
    per_run = np.flatnonzero(
        marks(network, offset=may_differ and recording.followed[:measured].all())
    )
    return trials.task(network, space, tuple(per_run.tolist())), ~is_derived[:, None]


def _rest(trials: Trials) -> np.ndarray:
    """The runs' first state, with the inputs off."""
    recording = trials.contest.recording
    firsts = recording.guess[bounds_of(recording.runs)[0]].mean(axis=0)
    firsts[recording.measured : trials.order * recording.measured] = 0
    return np.pad(firsts, (0, len(trials.data.input_names)))


def _first_weights(trials: Trials, network: Network, is_free: np.ndarray) -> Iterator[np.ndarray]:
    """A regression on the first guess of the states, and then damped rotations at random."""
    recording, rng = trials.contest.recording, np.random.default_rng(0)
    samples, states, measured = recording.samples, len(is_free), recording.measured
    z = (np.hstack([recording.guess, samples.us]) - network.centre) / network.spread
    at = np.flatnonzero(samples.linked & (samples.steps > 0) & ~trials.contest.is_held_out)
    rates = (z[at + 1] - z[at])[:, :states] / samples.steps[at, None] * recording.timescale
    design = np.column_stack([np.ones(len(at)), z[at]]) * is_free[-1]
    regression = np.linalg.solve(
        design.T @ design + 1e-3 * len(at) * np.eye(design.shape[1]), design.T @ rates
    ).T
    yield regression * is_free
    for count in range(1, BATCH):
        turn = rng.standard_normal((states, states)) * (0.1, 0.5, 1.0)[count % 3]
        drawn = np.hstack(
            [
                np.zeros((states, 1)),
                turn - turn.T - (0.2, 1.0)[count % 2] * np.eye(states),
                0.3 * rng.standard_normal((states, z.shape[1] - states)),
            ]
        )
        if derived := (trials.order - 1) * measured:
            # A velocity is pulled back by its position, or the start would diverge.
            pull = (0.3, 1, 2)[count % 3]
            drawn[derived : derived + measured, 1 : 1 + measured] = -pull * np.eye(measured)
        yield drawn * is_free


def _starts(trials: Trials, rests: bool) -> tuple[Task, list[Member]]:
    """A model that `rests` has no constant terms, and its runs start at rest."""
    centre = _rest(trials) if rests else trials.contest.recording.scales.centre
    task, rows = network_task(
        trials, centre, 0, 1, 0 < len(trials.data.input_names) <= _MOST_DELAYS
    )
    network: Any = task.law
    is_free = rows & (np.arange(network.linear_count) >= rests)
    free, members = marks(network, weights=is_free) > 0, []
    for weights in _first_weights(trials, network, is_free):
        values = values_of(replace(network, weights=weights, before=network.before * (not rests)))
        member = trials.member(task, values)
        members.append(member._replace(free=free, precision=LOOSE * free, gain=GAINS[0]))
    if rests:
        count, size = len(task.per_run), task.space.start_size
        own = 0 * members[0].own + np.append(np.zeros(count), centre[: len(size)] / size)
        precision = np.where(np.arange(own.shape[1]) < count, _OFFSETS, OFF)
        members = [m._replace(own=own, own_mean=own, own_precision=precision) for m in members]
    return task, members


def _family(trials: Trials, rests: bool, drifts: bool) -> list[Fit]:
    """For each gain, the best fit; and then with delays and with offsets, if they are supported."""
    task, members = _starts(trials, rests)
    network: Any = task.law

    def converged(members: list[Member]) -> list[Fit]:
        for _ in range((_ROUNDS - 1) * drifts):
            fits = trials.descended(task, members)
            members = [restarted(fit.member, drift=likeliest_drift(fit)) for fit in fits]
        return trials.descended(task, members, ROUND_STEPS * (1 if drifts else _ROUNDS))

    fits, found = trials.descended(task, members), []
    for gain in trials.gains:
        fits = converged([restarted(fit.member, gain=gain) for fit in fits])
        found += [min(fits, key=lambda fit: fit.end.at.cost)] if fits else []
    if found and len(network.delay):
        best, is_delay = found[0].member, marks(network, delay=1) > 0
        free = best.free | (marks(network, delay=1, before=not rests) > 0)
        delayed = [
            restarted(best, shared=best.shared + d * is_delay, free=free)
            for d in (0.02, 0.1, 0.3, 1)
        ]
        found += _best_if_supported(converged(delayed), found[0])
    if found and task.per_run and not rests:
        best = found[-1].member
        precision = np.where(best.own_precision < OFF, best.own_precision, _OFFSETS)
        shifted = converged([restarted(best, own_precision=precision)])
        found += _best_if_supported([with_pooling(fit) for fit in shifted], found[-1])
    return found


def _best_if_supported(fits: list[Fit], simpler: Fit) -> list[Fit]:
    best = sorted(fits, key=lambda fit: fit.end.at.cost)[:1]
    return [fit for fit in best if is_supported(fit, simpler)]


def linear_fits(trials: Trials) -> list[Fit]:
    """From the simplest to the richest that is supported. With inputs, they allow for drift."""
    if not trials.is_driven:
        return steady_fits(trials)
    resting = _family(trials, rests=True, drifts=True) if trials.has_whole_runs else []
    free = _family(trials, rests=False, drifts=True)
    if resting and free:
        likeliest = (min(fits, key=lambda fit: fit.end.at.misfit) for fits in (free, resting))
        free = free if is_supported(*likeliest) else []
    return resting + free


def steady_fits(trials: Trials) -> list[Fit]:
    """With constant terms, and no drift to excuse their slow misses."""
    return _family(trials, rests=False, drifts=False)
