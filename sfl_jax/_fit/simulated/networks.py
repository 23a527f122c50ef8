"""Networks, which add units, quadratic terms and an output map to the best linear candidate."""

from typing import Any

import numpy as np

from ..._numerics.trees import replace
from ..._shooting.batches import is_small, restarted
from ..._shooting.descent import Member, Task
from ..._shooting.law import values_of
from ..contest import Entry, winner
from ..law_model import fitted_law
from ..polishing import Fit, is_supported, likeliest_drift, relevant
from .linear import linear_fits, network_task, steady_fits
from .trials import LOOSE, ROUNDS, Trials, marks

UNITS = 6
# The most states for a linear model, for units, and for quadratic terms.
MOST_STATES, _MOST_BENT_STATES, _MOST_SQUARED = 12, 8, 3
# Larger misses than these shares of the spread may look like noise, or like drift, and not be.
_SMALL_MISS, _MOST_DRIFT = 0.1, 0.25
# So many variants, for so many rounds, test whether what looks like drift is a nonlinearity.
_PROBES, _PROBING_ROUNDS = 3, 4
# Whether each start has quadratic terms, units and an output map; and its `Member.caution`.
# Units never come with quadratic terms: they cancel on the data, and then extrapolate wildly.
_VARIANTS = [(True, False, False, 1.0)] + [
    (False, True, count % 2 == 1, caution)
    for count, caution in enumerate((1.0, 1.0, 0.6, 0.6, 0.3, 0.3, 0.3))
]


def _starts(trials: Trials, linear: Fit, equation: bool) -> tuple[Task, list[Member], np.ndarray]:
    """And the groups of weights that share a prior."""
    start: Any = fitted_law(linear)
    degree = 2 if equation or len(start.rate_unit) <= _MOST_SQUARED else 1
    task, rows = network_task(
        trials, start.centre, 0 if equation else UNITS, degree, bool(start.delay.any())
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
    groups = marks(network, weights=np.where(is_unit, 1, 2 * ~is_linear), inner=1, output_map=1)
    return task, members, groups.astype(int) - 1


def _trained(
    trials: Trials, task: Task, members: list[Member], groups: np.ndarray, rounds: int
) -> list[Fit]:
    fits = []
    for count in range(rounds):
        fits = trials.descended(task, members)
        if count and not is_small(task):  # So much data is not overfitted, and is slow.
            fits = sorted(fits, key=lambda fit: fit.end.at.misfit)[: max(len(fits) - 2, 2)]
        members = [
            relevant(fit, groups)._replace(drift=likeliest_drift(fit))
            if np.any(fit.member.drift)
            else relevant(fit, groups)
            for fit in fits
        ]
    return fits


def _probes(trials: Trials, linear: Fit, equation: bool) -> list[Entry]:
    """A few networks that allow for drift as `linear` does, and explain clearly more."""
    task, members, groups = _starts(trials, linear, equation)
    fits = _trained(trials, task, members[:_PROBES], groups, _PROBING_ROUNDS)
    return trials.entries("network", [fit for fit in fits if is_supported(fit, linear)], groups)


def _networks(trials: Trials, linear: list[Fit], equation: bool) -> list[Entry]:
    """For each gain, those that explain clearly more than its linear fit."""
    (task, members, groups), entries = _starts(trials, linear[0], equation), []
    for simpler in linear:
        members = [member._replace(gain=simpler.member.gain) for member in members]
        fits = _trained(trials, task, members, groups, max(ROUNDS // len(linear), 3))
        members = [relevant(fit, groups) for fit in fits]
        entries += trials.entries("network", [f for f in fits if is_supported(f, simpler)], groups)
    return entries


def rivals(trials: Trials, equation: bool, only_linear: bool = False) -> list[Entry]:
    states = len(trials.contest.recording.spread)
    if states > MOST_STATES or not (linear := linear_fits(trials)):
        return []
    entries, bends = (
        trials.entries("linear", linear),
        states <= _MOST_BENT_STATES and not only_linear,
    )
    best, linear = linear[-1], linear[-len(trials.gains) :]
    if np.any(best.member.drift):
        # Units would fit a slow disturbance as readily as a nonlinearity, and then mislead.
        if best.redundancy == 1 and winner(entries).error < _MOST_DRIFT:
            if not (bends and (probes := _probes(trials, best, equation))):
                return entries
            entries += probes
        found = trials.entries("linear", steady := steady_fits(trials))
        linear = [fit for fit, entry in zip(steady, found, strict=True) if entry is winner(found)]
        entries += found
    elif best.redundancy == 1 and not best.member.gain and best.end.at.level.max() < _SMALL_MISS:
        return entries  # It leaves only noise.
    return entries + (_networks(trials, linear, equation) if bends and linear else [])
