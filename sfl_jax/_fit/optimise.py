"""Optax's L-BFGS with bounds, driven from the host so that the objective compiles only once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from .compiling import cold_program

Objective = Callable[[np.ndarray], tuple[float, np.ndarray, Any]]

_DIRECTION = optax.scale_by_lbfgs(memory_size=12)
_start, _update = cold_program(_DIRECTION.init), cold_program(_DIRECTION.update)


def minimise(
    objective: Objective,
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    longest: np.ndarray,
    evaluations: int,
    tolerance: float,
) -> tuple[np.ndarray, float, Any]:
    """The best point found, with its value and the objective's extra output.

    No coordinate moves by more than `longest` at a time. It stops after two steps in a row gain
    less than `tolerance`.
    """
    x = np.clip(start, low, high)
    value, gradient, extra = objective(x)
    padding = (0, -len(x) % 128)  # Problems of different sizes share the compiled update.
    memory, stalled = None, 0
    while evaluations > 0 and stalled < 2 and np.isfinite(value):
        free = ~((x <= low) & (gradient > 0) | (x >= high) & (gradient < 0))
        point, slope = np.pad(x, padding), np.pad(gradient * free, padding)
        if not slope.any():
            break
        fresh = memory is None
        uphill, memory = _update(slope, _start(point) if fresh else memory, point)
        direction = -np.asarray(uphill)[: len(x)] * free
        if not direction @ gradient < 0:
            memory, stalled = None, stalled + fresh
            continue
        direction /= max(1, np.max(np.abs(direction) / longest))
        while evaluations > 0:
            evaluations -= 1
            trial = np.clip(x + direction, low, high)
            result = objective(trial)
            expected = gradient @ (trial - x)
            if result[0] < value + 1e-4 * min(expected, 0):
                break
            excess = result[0] - value - expected
            direction *= np.clip(-expected / (2 * excess), 0.1, 0.5) if excess > 0 else 0.1
            if -direction @ gradient < tolerance / 10:
                return x, value, extra
        else:
            break
        if (result[1] - gradient) @ (trial - x) <= 0:  # Negative curvature would spoil the memory.
            memory = None
        stalled = stalled + 1 if value - result[0] < tolerance and not fresh else 0
        x, (value, gradient, extra) = trial, result
    return x, value, extra
