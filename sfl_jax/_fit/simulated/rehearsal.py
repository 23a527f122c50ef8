"""Fits are simulated on inputs that they have not met, which needs no measurements."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..._numerics.trees import replace
from ..._shooting.batches import descend_all
from ..._shooting.course import Course
from ..polishing import Fit

_LOUDER = 1.15
_DIVERGED = 1e3  # In spreads.


def _other_inputs(course: Course) -> Iterator[np.ndarray]:
    """The recorded ones backwards, upside down, and a little larger from another beginning."""
    us, is_step = np.asarray(course.us), np.asarray(course.steps) > 0
    runs, nodes = np.arange(len(us))[:, None], np.arange(us.shape[1])
    counts, used = (nodes * is_step).max(axis=1, keepdims=True) + 1, us[is_step][:, 0]
    mean = used.mean(axis=0)
    yield us[runs, (counts - 1 - nodes) % counts, ::-1]
    yield np.clip(2 * mean - us, used.min(axis=0), used.max(axis=0))
    yield mean + _LOUDER * (us[runs, (nodes + counts // 3) % counts] - mean)


def _rehearsed(fits: Sequence[Fit]) -> np.ndarray:
    """The outputs of fits of one task, as `(fits, samples, outputs)`; NaN if one diverges."""
    task, members, found = fits[0].task, [fit.member for fit in fits], []
    for us in _other_inputs(task.course):
        ends = descend_all(replace(task, course=replace(task.course, us=us)), members, 0)
        outputs = np.stack([end.at.path.outputs[task.course.steps > 0] for end in ends])
        outputs[[not np.isfinite(end.at.cost) for end in ends]] = np.nan
        found.append(outputs)
    return np.concatenate(found, axis=1)


def dissent(fits: Sequence[Fit], spread: np.ndarray) -> np.ndarray:
    """How far each one's rehearsal is from the median of all, as an RMS over the spread.

    Fits that agree on the data may part elsewhere, and then the odd one is most often wrong. It is
    infinite for one that diverges, and zero for all if there are no inputs to vary.
    """
    if not fits or not fits[0].task.course.us.size:
        return np.zeros(len(fits))
    outputs = (_rehearsed(fits) - np.nanmean(fits[0].task.course.ys, axis=(0, 1))) / spread
    is_sound = np.all(np.abs(outputs) < _DIVERGED, axis=(1, 2))
    found, outputs = np.full(len(fits), np.inf), outputs[is_sound]
    if is_sound.any():
        found[is_sound] = np.sqrt(np.mean((outputs - np.median(outputs, axis=0)) ** 2, axis=(1, 2)))
    return found
