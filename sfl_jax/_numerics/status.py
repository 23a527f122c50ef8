"""Failures as integer codes, so that compiled code reports them without a host callback."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .trees import is_traced


class Status(enum.IntEnum):
    OK = 0
    TIMES_NOT_FINITE = 1
    TIMES_DECREASE = 2
    STATES_INFINITE = 3
    INPUTS_NOT_FINITE = 4
    NO_WINDOWS = 5
    FACTORISATION_FAILED = 6
    NOT_CONVERGED = 7
    ONE_STEP_SIZE = 8
    STATES_NOT_CONVERGED = 9


MESSAGES = {
    Status.OK: "Succeeded.",
    Status.TIMES_NOT_FINITE: "`ts` holds NaN or infinite values. Drop or mask those samples.",
    Status.TIMES_DECREASE: (
        "`ts` must be increasing, but it decreases. Sort the samples by time, pass separate "
        "runs as separate trajectories, or mask the padding."
    ),
    Status.STATES_INFINITE: "`xs` holds infinite values. Use NaN for a missing measurement.",
    Status.INPUTS_NOT_FINITE: (
        "`us` holds NaN or infinite values. The input must be known at every sample: fill it "
        "in, or drop those samples."
    ),
    Status.NO_WINDOWS: (
        "Too few samples: no trajectory has enough consecutive, complete samples at distinct "
        "times for one window. Use a shorter stencil or `fallback=True`; `sfl.fit` also uses "
        "incomplete samples. If float32 has merged large time stamps, pass them as NumPy float64."
    ),
    Status.FACTORISATION_FAILED: (
        "The factorisation failed: the matrix is not finite, or not positive definite at this "
        "precision. Check that the kernel and `known` are finite on the data, raise `lam` or "
        "the noise, rescale the data, or enable float64."
    ),
    Status.NOT_CONVERGED: (
        "The iteration did not converge. Check that the kernel and `known` are finite on the "
        "data. Allow more steps, or raise `lam` or the noise. Give `Iterative` a higher `rank`, "
        "and start `refine` from a better field."
    ),
    Status.ONE_STEP_SIZE: (
        "The 'limit' lift extrapolates to a step of zero, but the data has one step size, so it "
        "would be accurate to first order only. Use `flow.lift('windows')`."
    ),
    Status.STATES_NOT_CONVERGED: (
        "The search for the states did not converge. Check that the field is finite on the data. "
        "If it cannot follow the data, allow it more noise, as in `sfl.Noise(0.1, process=0.1)`. "
        "If states are unmeasured, give a better `start`."
    ),
}
_NUMERICAL = (Status.FACTORISATION_FAILED, Status.NOT_CONVERGED, Status.STATES_NOT_CONVERGED)


def failure_unless(ok: Any, failure: Status) -> Int[Array, ""]:
    return jnp.where(ok, 0, int(failure)).astype(jnp.int32)


def first_failure(*statuses: Any) -> Int[Array, ""]:
    codes = jnp.stack(statuses)
    return codes[jnp.argmax(codes != 0)]


def describe(status: Any) -> str:
    """The message of the worst status in a batch."""
    return MESSAGES[Status(int(np.max(np.asarray(status))))]


def raise_on_failure(status: Any) -> None:
    """Raise if the status is known and bad. A traced status is left for the caller to read."""
    if not is_traced(status) and np.any(np.asarray(status)):
        is_numerical = np.max(np.asarray(status)) in _NUMERICAL
        raise (RuntimeError if is_numerical else ValueError)(describe(status))
