"""L-BFGS with bounds, driven from the host so that the objective compiles only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import LbfgsInvHessProduct

_MEMORY = 16


class Trial(NamedTuple):
    """Attributes:
    curvature: An estimate of the Hessian's diagonal, which the past steps correct.
    """

    point: np.ndarray
    value: float
    gradient: np.ndarray
    curvature: np.ndarray
    extra: Any


def minimise(
    objective: Callable[[np.ndarray], Trial],
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    longest: np.ndarray,
    evaluations: int,
    tolerance: float,
) -> Trial:
    """The best point found. No coordinate moves by more than `longest` at a time.

    It stops when the last step gained less than `tolerance`, and the next promises no more.
    """
    best = objective(np.clip(start, low, high))
    history: list[tuple[np.ndarray, np.ndarray]] = []
    gained = 0.0
    while evaluations > 0 and np.isfinite(best.value):
        x, gradient = best.point, best.gradient
        free = ~((x <= low) & (gradient >= 0) | (x >= high) & (gradient <= 0))
        move = np.clip(_direction(best, free, history), -longest, longest)
        move = np.clip(x + move, low, high) - x
        is_downhill = move @ gradient < 0
        if history and not is_downhill:
            history = []
            continue
        if not is_downhill or max(gained, -move @ gradient) < tolerance:
            break
        while True:
            trial, expected, evaluations = objective(x + move), move @ gradient, evaluations - 1
            if np.isfinite(trial.value):
                history = [*history[-_MEMORY:], (move, trial.gradient - gradient)]
            if trial.value < best.value + 1e-4 * expected:
                break
            excess = trial.value - best.value - expected
            move = move * np.clip(-expected / (2 * excess), 0.2, 0.5)
            if evaluations == 0 or -move @ gradient < tolerance / 10:
                return best
        best, gained = trial, best.value - trial.value
    return best


def _direction(at: Trial, free: np.ndarray, history: list[Any]) -> np.ndarray:
    unit = at.curvature**-0.5
    pairs = [(free * move / unit, free * change * unit) for move, change in history]
    pairs = [(s, y) for s, y in pairs if s @ y > 1e-3 * np.linalg.norm(s) * np.linalg.norm(y)]
    downhill = -(free * at.gradient * unit)
    if not pairs:
        return unit * downhill
    moves, changes = map(np.array, zip(*pairs, strict=True))
    scale = np.clip(moves[-1] @ changes[-1] / (changes[-1] @ changes[-1]), 0.2, 10)
    return unit * LbfgsInvHessProduct(moves, scale * changes).matvec(scale * downhill)
