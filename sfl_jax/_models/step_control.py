"""The choice of the next adaptive step: its length, and whether it is explicit or implicit."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .steps import TSIT5_ERROR_ORDER, implicit_order

# A step times the Jacobian's spectral radius. Above the first, the fastest mode must have died
# out. Below the second, an explicit step is stable.
_STIFF, _STABLE = 0.8, 3.0
# How many more steps must speak for the other method than against it.
_EXPLICIT_PATIENCE, _IMPLICIT_PATIENCE = 50, 8
# Implicit steps cost more and stop at every output, so they must replace this many explicit ones.
_STEPS_PER_INTERVAL, _STEPS_LEFT = 4, 500
# A state that moves by fewer tolerances than this passes the error test with almost any step.
_LEAST_MOTION = 100
_MOST_STALLS = 50


class Outcome(NamedTuple):
    """What a step of length `h` showed.

    Attributes:
        error: In tolerances; NaN if the step is not finite.
        radius: The Jacobian's spectral radius; NaN if the step does not show it.
        motion: The largest change of a state, in tolerances.
        stalled: It is not finite although it hardly moves: the field's domain ends here.
        at_rest: Every rate is exactly zero.
        settled: Some state has moved and come to rest, so that no step shows its mode any more.
    """

    h: Array
    error: Array
    radius: Array
    motion: Array
    stalled: Array
    at_rest: Array
    settled: Array

    @property
    def accepted(self) -> Array:
        return self.error < 1


class Control(NamedTuple):
    """The next step, and what is remembered of earlier ones."""

    h: Array
    implicit: Array
    radius: Array
    peak_radius: Array
    votes: Array
    stalls: Array
    started: Array
    diverged: Array

    def after(self, step: Outcome, gap: Array, left: Array, span: Array) -> "Control":
        """`gap` lies between the nearest outputs, and `left` of the run's `span` remains."""
        is_new = step.accepted & ~jnp.isnan(step.radius)
        radius = jnp.where(is_new, step.radius, self.radius)
        peak = jnp.where(self.implicit, radius, jnp.maximum(self.peak_radius, radius))
        radius = jnp.where(step.settled, peak, radius)
        pays = (gap > _STEPS_PER_INTERVAL * step.h) & (left > _STEPS_LEFT * step.h)
        other_is_better = jnp.where(
            self.implicit, step.h * radius < _STABLE, pays & (step.h * radius > _STIFF)
        )
        vote = jnp.where(step.accepted, jnp.where(other_is_better, 1, -1), 0)
        votes, wary = jnp.maximum(self.votes + vote, 0), _EXPLICIT_PATIENCE // 2
        change = votes >= jnp.where(self.implicit, _IMPLICIT_PATIENCE, _EXPLICIT_PATIENCE)

        # Two kinds of step must resolve the fastest mode. Barely stable ones would keep a fast
        # oscillation alive, and long ones near rest would ruin the derivatives of the solution.
        still = step.accepted & (step.settled | (step.motion < _LEAST_MOTION))
        resolve = jnp.where(
            self.implicit,
            still & (span * radius < _STEPS_LEFT),
            still | ~is_new | ((votes >= wary) & other_is_better),
        )
        longest = jnp.maximum(1 / radius, jnp.where(is_new | step.settled, step.h / 4, step.h))
        h = jnp.minimum(self._proposal(step), jnp.where(resolve, longest, jnp.inf))
        # At rest only the Jacobian shows the radius, so a short implicit step comes first.
        probe = ~self.started & step.at_rest

        # Steps shrink without end only where the solution blows up.
        eps = float(jnp.finfo(h.dtype).eps)
        least = min(eps / 16, 1e-12) * (span - left + eps * span)
        stalls = self.stalls + jnp.where(step.stalled, 1, 0)
        return Control(
            h=jnp.where(probe, h / 1000, h),
            implicit=self.implicit ^ (change | probe),
            radius=radius,
            peak_radius=peak,
            votes=jnp.where(change, jnp.where(self.implicit, wary, 0), votes),
            stalls=stalls,
            started=jnp.array(True),
            diverged=(h <= least) | (stalls > _MOST_STALLS),
        )

    def _proposal(self, step: Outcome) -> Array:
        """Integral control of the error."""
        order = jnp.where(self.implicit, implicit_order(step.h.dtype), TSIT5_ERROR_ORDER)
        factor = 0.9 * step.error ** (-1 / order.astype(step.h.dtype))
        h = step.h * jnp.clip(jnp.nan_to_num(factor), 0.2, 10)
        # A step that was cut short at an output says nothing against a longer one.
        return jnp.where(step.accepted, jnp.maximum(self.h, h), h)


def first_control(h: Array) -> Control:
    no, none, zero = jnp.array(False), jnp.zeros((), int), jnp.zeros_like(h)
    h = jnp.maximum(h, jnp.finfo(h.dtype).tiny)
    return Control(h, no, zero, zero, votes=none, stalls=none, started=no, diverged=no)
