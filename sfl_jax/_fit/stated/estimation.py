"""The steps from a stated model and data to parameters with intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._data import Trajectories
from ..._judging.assessment import Doubt, assess, whiteness
from ..._kernels import Points
from ..._laws import Symbolic
from ..._models import Field
from ..._models.following import fastest_rate
from ..._numerics.trees import replace
from ..._shooting.batches import descend_all, restarted
from ..._shooting.descent import Member, Task
from ..._shooting.tracking import part
from ..intervals import intervals
from ..law_model import fitted_law, law_field, training_replay
from ..polishing import Fit, with_enough_substeps, with_pooling, with_relative_noise
from .grey_box import with_correction
from .posing import Posed, course_for
from .search import GAINS, resolution, search

Pose = Callable[[Trajectories], Posed]

# Starts are tried on at most this many runs and samples.
_SEARCHED_RUNS, _SEARCHED_SAMPLES = 8, 1500
# A miss of this share of the spread may mean that whole runs are not predictable.
_LOST, _FOLDS_PER_PIECE = 0.3, 30.0


def finished(posed: Posed, fit: Fit, doubts: list[Doubt], tick: Callable[[], Any]) -> Field:
    law = fit.task.law
    if isinstance(law, Symbolic) and law.system.open_rows and misfit(posed, fit):
        rows = np.isin(posed.state_names, law.system.open_rows)
        fit = with_correction(fit, posed.first, rows, tick)
    fit, is_accurate = with_enough_substeps(with_pooling(with_relative_noise(fit)))
    doubts += [Doubt.INACCURATE] * (not is_accurate)
    uncertainty = intervals(fit, posed.names)
    assessment = assess(posed.data, training_replay(fit, posed.data), None, fit.freedom, doubts)
    given = posed.data, posed.state_names, uncertainty, assessment
    return law_field(fit, fitted_law(fit), *given, "stated")


def misfit(posed: Posed, fit: Fit) -> float:
    """The worst output's RMS miss over its spread; zero if the misses are noise."""
    spread = (
        np.nanstd(posed.data.xs, axis=(0, 1)) + 1e-6 * np.nanmax(np.abs(posed.data.xs)) + 1e-300
    )
    error, _, is_misfit = whiteness(training_replay(fit, posed.data), spread, fit.freedom)
    return float(np.max(error * is_misfit))


def best_fit(
    data: Trajectories, pose: Pose, tick: Callable[[], Any], is_complete: bool = True
) -> tuple[Posed, Fit, list[Doubt]]:
    """Unless the model `is_complete`, a large misfit is no sign of chaos."""
    runs, counts = np.arange(len(data)), np.sum(data.present, axis=1)
    data = part(data, runs, 0 * runs, np.maximum(counts, 1))
    posed, fit = _searched(data, pose, tick)
    law = fit.task.law
    is_whole = law.start_time is not None or law.jump_times or law.taps or fit.task.per_run
    is_whole = is_whole or not is_complete or (isinstance(law, Symbolic) and law.system.open_rows)
    if is_whole or misfit(posed, fit) < _LOST or max(law.measured_states) < 0:
        return posed, fit, []
    nudged = nudged_fit(fit, posed.first, fit.member)
    if not np.isfinite(nudged.end.at.cost):
        return posed, fit, []
    seen, course = nudged.seen.any(axis=2), nudged.task.course
    points = Points(nudged.end.at.path.states[seen][:512], course.us[seen][:512, 0])
    duration = _FOLDS_PER_PIECE / fastest_rate(fitted_law(nudged), points)
    if len(pieces := _cut(data, duration)) < 2 * len(data):
        return posed, fit, []
    short = _searched(pieces, pose, tick, nudged.member.shared)
    return (posed, fit, []) if misfit(*short) else (*short, [Doubt.CHAOTIC])


def nudged_fit(fit: Fit, *members: Member) -> Fit:
    ends = descend_all(fit.task, [restarted(each, gain=GAINS[0]) for each in members], 50)
    return Fit(fit.task, min(ends, key=lambda end: end.at.cost))


def _cut(data: Trajectories, duration: float) -> Trajectories:
    counts, least = np.sum(data.present, axis=1), 10
    parts = np.clip(
        np.round(data.elapsed.max(axis=1) / duration), 1, np.maximum(counts // least, 1)
    )
    runs = np.repeat(np.arange(len(data)), parts.astype(int))
    number = np.arange(len(runs)) - np.searchsorted(runs, runs)
    first, end = ((k * counts[runs] / parts[runs]).astype(int) for k in (number, number + 1))
    return part(data, runs, first, end)


def _searched(
    data: Trajectories, pose: Pose, tick: Callable[[], Any], guess: np.ndarray | None = None
) -> tuple[Posed, Fit]:
    whole, counts = pose(data), np.sum(data.present, axis=1)
    runs = np.unique(np.linspace(0, len(data) - 1, _SEARCHED_RUNS).astype(int))
    ends = np.minimum(counts[runs], _SEARCHED_SAMPLES // len(runs))
    is_small = whole.task.course.steps.size <= 2 * _SEARCHED_SAMPLES
    some = whole if is_small else pose(part(data, runs, 0 * runs, ends))

    def finer(task: Task, posed: Posed = some) -> Task:
        return replace(
            task, course=course_for(posed.data, task.law, 3 * task.course.steps.shape[1])
        )

    first = some.first if guess is None else some.first._replace(shared=guess)
    task, found = search(some.task, first, finer, tick)
    if not found:
        raise RuntimeError(
            "The equations are not finite at any start that was tried. Look for a division by zero "
            "or the logarithm of a state that starts at zero, and give bounds or guesses."
        )
    ties = [end for end in found if end.at.cost < found[0].at.cost + resolution(found[0])]
    space = task.space
    fit = Fit(task, min(ties, key=lambda end: np.sum((end.member.shared - space.guess) ** 2)))
    if not is_small:
        member = restarted(whole.first, shared=fit.member.shared)
        fit = Fit(whole.task, fit.end).with_member(member)
        for gain in GAINS[1:] if max(task.law.measured_states) >= 0 else ():
            fit = fit.descended(10, 1e-2, gain=gain)
    return whole, fit.descended()
