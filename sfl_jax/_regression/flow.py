"""Regression in flow space, and the two ways from a flow to a field."""

from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._data import InputMode, Trajectories
from .._filters import AbstractFilter
from .._kernels import AbstractKernel, Points
from .._models import Field
from .._models.field import with_channels
from .._numerics.compiling import compiled
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import ArrayLike, aligned, fixed, floating, log_positive, replace, times
from .._solvers import AbstractSolver, Expansion, Noise
from .._stencils import AbstractStencil, CentredAdams
from .._windows import Chain, Windows, windows_on
from .._windows.laws import StepLaw
from .flow_rows import FlowKernel, flow_rows
from .linear import expect, solve

# Steps that differ by less than this share of the longest count as one step size.
_LEAST_STEP_SPREAD = 0.01


class Flow(eqx.Module):
    """A learned flow `x + h ψ(x, h, u)`, reliable for steps like those it was trained on.

    Attributes:
        rate: `ψ`, as a field whose inputs are `u`, then `h`, then any log step ratios.
        law: The training steps.
    """

    rate: Field
    input_mode: InputMode | None = eqx.field(static=True)
    law: StepLaw = fixed()

    @property
    def kernel(self) -> FlowKernel:
        assert isinstance(self.rate.kernel, FlowKernel)
        return self.rate.kernel

    @property
    def ratios(self) -> int:
        """How many step ratios the regression saw."""
        return len(self.rate.input_names) - self.kernel.inputs - 1

    @property
    def ok(self) -> Bool[Array, ""]:
        """False only for a flow solved under `jit` or `vmap`, where a failure cannot raise."""
        return self.rate.ok

    @property
    def message(self) -> str:
        """Why `ok` is false."""
        return self.rate.message

    def __call__(
        self,
        x: ArrayLike,
        h: ArrayLike,
        u: ArrayLike | None = None,
        *,
        ratios: ArrayLike | None = None,
    ) -> Float[Array, "*batch n"]:
        """The state a time `h` after `x`, with `u` held. Leading batch axes broadcast.

        `ratios` are the step ratios that lead up to `h`, oldest first; by default all 1.
        """
        self.rate.require_usable()
        inputs = self.kernel.inputs
        if (u is None) != (inputs == 0):
            call = "flow(x, h, u)" if inputs else "flow(x, h)"
            raise ValueError(f"This flow has {inputs} inputs: call it as `{call}`.")
        x = with_channels(floating(x), len(self.rate.state_names), "x", "states")
        u = with_channels(floating(np.zeros(0) if u is None else u), inputs, "u", "inputs")
        logs = log_positive(np.ones(self.ratios) if ratios is None else ratios, "ratios")
        logs = with_channels(logs, self.ratios, "ratios", "step ratios")
        return _advance(self.rate, x, floating(h), u, logs)

    def lift(
        self,
        method: Literal["windows", "limit"] = "windows",
        *,
        stencil: AbstractStencil | None = None,
        filter: AbstractFilter | None = None,
        solver: AbstractSolver | None = None,
    ) -> Field:
        """The field that generates this flow.

        Args:
            method: `"windows"` composes the flow into short runs and calls `solve` on them. It
                works on any grid, at the stencil's order. `"limit"` is `ψ(x, 0)`: it needs no
                stencil and no second solve, but it extrapolates in `h`, so it needs varied steps
                and amplifies noise.
            stencil: For `"windows"`: `CentredAdams(4)` by default.
            filter: For `"windows"`: by default the flow's own, with the flow's `noise`.
            solver: For `"windows"`: as in `solve`.
        """
        self.rate.require_usable()
        if method == "windows":
            expect(stencil, AbstractStencil | None, "stencil", "such as `sfl.CentredAdams(4)`")
            windows, recipe = _composed_windows(self, stencil or CentredAdams(4)), self.rate.recipe
            filter = filter or recipe.filter
            field = solve(windows, self.kernel.state, filter, noise=recipe.noise, solver=solver)
        elif method != "limit":
            raise ValueError(f"`method` must be 'windows' or 'limit', got {method!r}.")
        elif any(option is not None for option in (stencil, filter, solver)):
            raise ValueError(
                "The 'limit' lift solves nothing: it takes no stencil, filter or solver."
            )
        else:
            steps = self.law.steps
            varied = jnp.ptp(steps) >= _LEAST_STEP_SPREAD * jnp.max(steps)
            status = first_failure(self.rate.status, failure_unless(varied, Status.ONE_STEP_SIZE))
            raise_on_failure(status)
            field = replace(self.rate, expansion=_at_zero_step(self), status=status)
        # A posterior would treat the flow as data, and so understate the uncertainty.
        names = self.rate.input_names[: self.kernel.inputs]
        return replace(field, posterior=None, input_mode=self.input_mode, input_names=names)


def solve_flow(
    data: Trajectories,
    kernel: AbstractKernel,
    filter: AbstractFilter | None = None,
    *,
    ratios: int = 0,
    step_kernel: AbstractKernel | None = None,
    ratio_kernel: AbstractKernel | None = None,
    noise: Noise | None = None,
    solver: AbstractSolver | None = None,
) -> Flow:
    """Learn the flow by one spectral regression of `(x[k+1] - x[k]) / h` on state and step.

    No stencil is involved, so the labels have no truncation error. A smooth input is replaced by
    its mean over each step, which errs by `O(h²)`. A failure raises. Under `jit` or `vmap` it
    cannot, and the flow has `ok` false instead.

    Args:
        data: The trajectories.
        kernel: The prior over states and inputs. A flow is not affine in `u` even if its field
            is, so `ControlAffine` is an approximation here.
        filter: As in `solve`.
        ratios: How many of the step ratios before each step to regress on. A true flow ignores
            them, so the default is none.
        step_kernel: Acts on `(h - mean step) / longest step`; `Polynomial(2)` by default.
        ratio_kernel: Acts on the logarithms of the ratios; `RBF()` by default.
        noise: As in `solve`.
        solver: As in `solve`.
    """
    rows, product, law = flow_rows(data, kernel, ratios, step_kernel, ratio_kernel)
    return Flow(solve(rows, product, filter, noise=noise, solver=solver), data.input_mode, law)


@compiled
def _advance(rate: Field, x: Array, h: Array, u: Array, log_ratios: Array) -> Array:
    parts = u, h[..., None], log_ratios
    batch = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    timed = jnp.concatenate([jnp.broadcast_to(z, batch + z.shape[-1:]) for z in parts], axis=-1)
    return jnp.add(*aligned(x, times(h[..., None].astype(x.dtype), rate(x, timed.astype(x.dtype)))))


@compiled
def _at_zero_step(flow: Flow) -> Expansion:
    """The timing factors are scalars, so fixing the step only reweights each section."""
    kernel, centres = flow.kernel, flow.rate.expansion.centres
    coefficients = flow.rate.expansion.coefficients
    weights = kernel.timing_gram(Points(centres.x[:1], jnp.zeros_like(centres.u[:1])), centres)[0]
    weights = jnp.repeat(weights, coefficients.shape[1] // len(weights))[None, :, None]
    return Expansion(kernel.state, kernel.without_timing(centres), coefficients * weights, False)


@compiled
def _composed_windows(flow: Flow, stencil: AbstractStencil) -> Windows:
    """Runs of one window each, from evenly spread samples, with the step and input seen there."""
    law, width, inputs = flow.law, stencil.nodes, flow.kernel.inputs
    runs = -(-len(law.steps) // (width - 1))  # As many steps in all as the data has.
    seen = jnp.cumsum(law.valid).astype(float)
    picked = jnp.searchsorted(seen, (np.arange(runs) + 0.5) / runs * seen[-1])
    starts, steps = law.points[picked], law.steps[picked]

    def advance(x: Array, _: None) -> tuple[Array, Array]:
        return flow(x, steps, starts.u if inputs else None), x

    xs = lax.scan(advance, starts.x, length=width)[1].swapaxes(0, 1).reshape(runs * width, -1)
    linked = jnp.arange(runs * width) % width < width - 1
    chain = Chain(xs, jnp.repeat(starts.u, width, axis=0), jnp.repeat(steps, width), linked)
    windows = windows_on(chain, stencil, "smooth" if inputs else None, fallback=False)
    return replace(
        windows,
        status=first_failure(flow.rate.status, windows.status),
        state_names=flow.rate.state_names,
        input_names=flow.rate.input_names[:inputs],
    )
