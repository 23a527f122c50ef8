"""The flow regression as windows and a kernel, so that `solve` can run it.

With `flow(x, h) = x + h ψ(x, h)`, Euler's rule is exact for `ψ`. Its windows are therefore the
rows, once each node carries its step and log step ratios as further inputs.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data import Trajectories
from .._kernels import RBF, AbstractKernel, Points, Polynomial
from .._kernels.base import multiply_grams
from .._numerics.compiling import compiled
from .._numerics.trees import fixed, replace, require_count
from .._stencils import AdamsBashforth
from .._windows import Windows, make_windows
from .._windows.laws import StepLaw, step_law
from .linear import expect


class FlowKernel(AbstractKernel):
    """`state(x, u) * step((h - mean_step) / longest_step) * ratio(log ratios)`."""

    state: AbstractKernel
    step: AbstractKernel
    ratio: AbstractKernel
    inputs: int = eqx.field(static=True)
    mean_step: Float[Array, ""] = fixed()
    longest_step: Float[Array, ""] = fixed()

    def without_timing(self, points: Points) -> Points:
        return Points(points.x, points.u[:, : self.inputs])

    def timing_gram(self, a: Points, b: Points) -> Float[Array, "a b"]:
        """The factors that see the step and its ratios."""

        def factor(kernel: AbstractKernel, left: Array, right: Array) -> Array:
            gram = kernel.gram(Points(left, left[:, :0]), Points(right, right[:, :0]))
            if gram.ndim != 2:
                raise ValueError(
                    "`step_kernel` and `ratio_kernel` must be scalar: give each one variance, and "
                    "put what differs between the outputs in `kernel`."
                )
            return gram

        steps = ((p.u[:, self.inputs, None] - self.mean_step) / self.longest_step for p in (a, b))
        ratios = [p.u[:, self.inputs + 1 :] for p in (a, b)]
        gram = factor(self.step, *steps)
        return gram * factor(self.ratio, *ratios) if ratios[0].shape[1] else gram

    def gram(self, a: Points, b: Points) -> Array:
        states = self.state.gram(self.without_timing(a), self.without_timing(b))
        return multiply_grams(states, self.timing_gram(a, b))


def flow_rows(
    data: Trajectories, kernel: Any, ratios: int, step_kernel: Any, ratio_kernel: Any
) -> tuple[Windows, FlowKernel, StepLaw]:
    """One row per step. `solve_flow` describes the arguments."""
    expect(kernel, AbstractKernel, "kernel", "a kernel such as `sfl.RBF()`")
    expect(step_kernel, AbstractKernel | None, "step_kernel", "such as `sfl.Polynomial(2)`")
    expect(ratio_kernel, AbstractKernel | None, "ratio_kernel", "such as `sfl.RBF()`")
    require_count(ratios, "ratios", 0)
    if ratio_kernel is not None and not ratios:
        raise ValueError("`ratio_kernel` has nothing to act on. Set `ratios` to 1 or more.")
    rows, law, mean_step, longest_step = _with_timing(make_windows(data, AdamsBashforth(1)), ratios)
    factors = kernel, step_kernel or Polynomial(2), ratio_kernel or RBF()
    return rows, FlowKernel(*factors, len(data.input_names), mean_step, longest_step), law


@compiled
def _with_timing(euler: Windows, ratios: int) -> tuple[Windows, StepLaw, Array, Array]:
    law = step_law(euler)
    # Oldest first. A ratio from before the start of a run counts as 1.
    earlier = (jnp.arange(len(law.steps))[:, None] - np.arange(ratios)[None]) % len(law.steps)
    in_run = jnp.cumsum(~law.follows[earlier], axis=1) == 0
    log_ratios = jnp.where(in_run, jnp.log(law.ratios)[earlier], 0)[:, ::-1]
    rows = replace(
        euler,
        nodes=Points(law.points.x, jnp.hstack([law.points.u, law.steps[:, None], log_ratios])),
        index=euler.samples,
        input_mode="smooth",  # One node per sample.
        input_names=(*euler.input_names, "h", *(f"log ratio {k}" for k in range(ratios))),
    )
    return rows, law, law.steps.mean(), law.steps.max()
