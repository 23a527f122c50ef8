"""The linear candidates, and the networks that start from the best of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._judging.assessment import sensor_limits
from ..._laws import Network
from ..._numerics.trees import replace
from ..._shooting.batches import BATCH, is_small, restarted
from ..._shooting.descent import Task
from ..._shooting.law import Space, values_of
from ..contest import Entry, winner
from ..law_model import fitted_law
from ..polishing import Fit, relevant, with_pooling
from .trials import GAINS, LOOSE, OFF, ROUND_STEPS, ROUNDS, Trials, marks

UNITS, _MOST_DELAYS = 6, 4
# The most states for a linear model, for units, and for quadratic terms.
MOST_STATES, _MOST_BENT_STATES, _MOST_SQUARED = 12, 8, 3
# Larger misses than this share of the spread may look like noise and not be.
_SMALL_MISS = 0.1
# Whether each start has quadratic terms, units and an output map; and its `Member.caution`.
# Units never come with quadratic terms: they cancel on the data, and then extrapolate wildly.
_VARIANTS = [(True, False, False, 1.0)] + [
    (False, True, count % 2 == 1, caution)
    for count, caution in enumerate((1.0, 1.0, 0.6, 0.6, 0.3, 0.3, 0.3))
]


def _network_task(trials: Trials, units: int, degree: int, delays: bool) -> tuple[Task, np.ndarray]:
    """And which rows are learned."""
    recording = trials.contest.recording
    states, measured, scales = len(recording.spread), recording.measured, recording.scales
    is_derived = np.arange(states) < (trials.order - 1) * measured
    network = Network.zero(
        scales.centre,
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
        limits = (sensor_limits(trials.data) - scales.centre[:measured]) / scales.spread[:measured]
        network = replace(network, limits=np.where(np.isnan(limits), network.limits, limits))
    space = Space.linear(values_of(network), 1.0, recording.spread)
    space = replace(space, low=np.where(marks(network, delay=1, before=1), 0, space.low))
    space = replace(space, high=np.where(marks(network, before=1), 1, space.high))
    may_differ = trials.has_whole_runs and len(trials.data) > 1 and trials.data.us is not None
    per_run = np.flatnonzero(
        marks(network, offset=may_differ and recording.followed[:measured].all())
    )
    return trials.task(network, space, tuple(per_run.tolist())), ~is_derived[:, None]


def _linear_starts(trials: Trials, network: Network, rows: np.ndarray) -> Iterator[np.ndarray]:
    """A regression on the first guess of the states, and then damped rotations at random."""
    recording, rng = trials.contest.recording, np.random.default_rng(0)
    samples, scales, states = recording.samples, recording.scales, len(rows)
    z = (np.hstack([recording.guess, samples.us]) - scales.centre) / scales.spread
    at = np.flatnonzero(samples.linked & (samples.steps > 0) & ~trials.contest.is_held_out)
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


def linear_fits(trials: Trials) -> list[tuple[Entry, Fit]]:
    """For each gain, the best linear model; and with inputs, also with delays and with offsets."""
    inputs = len(trials.data.input_names)
    task, rows = _network_task(trials, 0, 1, delays=0 < inputs <= _MOST_DELAYS)
    network: Any = task.law
    is_weight = marks(network, weights=rows) > 0
    members = [
        trials.member(task, values_of(replace(network, weights=weights)))
        for weights in _linear_starts(trials, network, rows)
    ]
    fits = [m._replace(free=is_weight, precision=LOOSE * is_weight, gain=GAINS[0]) for m in members]
    fits, found = trials.descended(task, fits), []
    for gain in trials.gains:
        fits = trials.descended(
            task, [restarted(f.member, gain=gain) for f in fits], 3 * ROUND_STEPS
        )
        found += [min(fits, key=lambda fit: fit.end.at.cost)] if fits else []
    if found and len(network.delay):
        best, is_delay = found[0].member, marks(network, delay=1) > 0
        free = best.free | (marks(network, delay=1, before=1) > 0)
        delayed = [
            restarted(best, shared=best.shared + d * is_delay, free=free)
            for d in (0.02, 0.1, 0.3, 1)
        ]
        found += _if_supported(trials.descended(task, delayed, 3 * ROUND_STEPS), found[0], inputs)
    if found and task.per_run:
        best = found[-1].member
        precision = np.where(best.own_precision < OFF, best.own_precision, 4.0)
        shifted = trials.descended(
            task, [restarted(best, own_precision=precision)], 3 * ROUND_STEPS
        )
        found += _if_supported([with_pooling(fit) for fit in shifted], found[-1], len(best.own) - 1)
    groups = np.full(len(is_weight), -1)
    return list(zip(trials.entries("linear", found, groups), found, strict=True))


def _if_supported(fits: list[Fit], simpler: Fit, added: int) -> list[Fit]:
    """The best of them, if it gains what the Bayesian information criterion asks."""
    best = min(fits, key=lambda fit: fit.end.at.cost, default=simpler)
    gain = (simpler.end.at.misfit - best.end.at.misfit) / best.redundancy
    return [best] if gain > added * np.log(best.seen.sum() / best.redundancy + 1) / 2 else []


def network_entries(trials: Trials, linear: Fit, equation: bool) -> list[Entry]:
    """Units, quadratic terms and an output map, added to a linear model in several ways."""
    start: Any = fitted_law(linear)
    if len(start.rate_unit) > _MOST_BENT_STATES:
        return []
    task, rows = _network_task(
        trials,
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
            marks(network, weights=rows * columns, inner=has_units, output_map=has_map, delay=1) > 0
        )
        precision = np.where(marks(network, weights=is_linear, delay=1), LOOSE, 1.0) * free
        changes = {"shared": values_of(drawn), "free": free, "precision": precision}
        members.append(restarted(linear.member, caution=np.asarray(caution), **changes))
    groups = (
        marks(network, weights=np.where(is_unit, 1, 2 * ~is_linear), inner=1, output_map=1).astype(
            int
        )
        - 1
    )
    entries = []
    for gain in trials.gains:
        fits = []
        for count in range(max(ROUNDS // len(trials.gains), 3)):
            fits = trials.descended(task, [m._replace(gain=gain) for m in members])
            if count and not is_small(task):  # So much data is not overfitted, and is slow.
                fits = sorted(fits, key=lambda fit: fit.end.at.misfit)[: max(len(fits) - 2, 2)]
            members = [relevant(fit, groups) for fit in fits]
        entries += trials.entries("network", fits, groups)
    return entries


def rivals(trials: Trials, equation: bool) -> list[Entry]:
    if len(trials.contest.recording.spread) > MOST_STATES or not (linear := linear_fits(trials)):
        return []
    entries = [entry for entry, _ in linear]
    best = next(fit for entry, fit in linear if entry is winner(entries))
    if best.redundancy == 1 and not best.member.gain and best.end.at.level.max() < _SMALL_MISS:
        return entries  # It leaves only noise.
    start = linear[0][1] if trials.data.us is None else best
    return entries + network_entries(trials, start, equation)
