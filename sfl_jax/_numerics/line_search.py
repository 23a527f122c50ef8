"""How much of a Newton step to take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .compiling import cold_program
from .trees import is_traced

Scalar = Float[Array, ""]

_LEAST_SHARE = 1e-3


class _Search(NamedTuple):
    share: Any
    best_share: Any
    best_value: Any
    is_done: Any


def backtrack(
    objective: Callable[[Scalar], Scalar],
    start: Scalar,
    promise: Scalar,
    terms: Scalar,
    whole: Scalar | None = None,
) -> tuple[Scalar, Scalar]:
    """The share of the step and the objective there. The share is zero if nothing is lower.

    It halves the step until that keeps half of what a parabola promises, or stops improving.

    Args:
        start: The objective at a share of zero.
        promise: The fall that is expected of the whole step.
        terms: How many numbers of order one the objective sums, which sets its rounding error.
        whole: The objective after the whole step, if that is known already.
    """

    def attempt(now: _Search) -> _Search:
        return _next(now, objective(now.share), start, promise, terms)

    zero, one = np.arange(2, dtype=start.dtype)
    now = _Search(one, zero, start, np.zeros((), bool))
    now = now if whole is None else _next(now, whole, start, promise, terms)
    if is_traced(start):
        now = lax.while_loop(lambda now: ~now.is_done, attempt, now)
    else:  # The objective may then stream its data from the host.
        while not (now := jax.device_get(now)).is_done:
            now = attempt(now)
    return now.best_share, now.best_value


@cold_program
def _next(now: _Search, value: Scalar, start: Scalar, promise: Scalar, terms: Scalar) -> _Search:
    share, rounding = now.share, float(jnp.finfo(start.dtype).eps) ** 0.6 * (terms + jnp.abs(start))
    is_enough = start - value >= share * (2 - share) * jnp.maximum(promise, 0) / 2 - rounding
    is_better = is_enough | (value < now.best_value)
    return _Search(
        # A step that does far more harm than it promised good is far too long.
        share=jnp.where(value < start + 10 * promise, share / 2, share / 8),
        best_share=jnp.where(is_better, share, now.best_share),
        best_value=jnp.where(is_better, value, now.best_value),
        is_done=is_enough | (~is_better & (now.best_share > 0)) | (share < _LEAST_SHARE),
    )
