"""Why a rollout ended."""

import enum


class Stop(enum.IntEnum):
    FINISHED = 0
    DIVERGED = 1
    OUT_OF_STEPS = 2
    BAD_TIMES = 3
    COARSE_TIMES = 4


REASONS = {
    Stop.DIVERGED: (
        "the solution blew up, or the start, field or input was not finite. A learned field is "
        "only reliable near its training data"
    ),
    Stop.OUT_OF_STEPS: (
        "it ran out of steps. The field may be diverging or discontinuous; otherwise raise "
        "`max_steps`"
    ),
    Stop.BAD_TIMES: "`ts` must be finite, and either increasing or decreasing",
    Stop.COARSE_TIMES: (
        "float32 is too coarse for times this large. Keep `ts`, and any time inside `us(t, x)`, "
        "as NumPy float64 or Python numbers that are not arguments of `jit`, and give `us` "
        "its own copy of each NumPy array; or subtract the first time from all of them"
    ),
}
