"""The flow of a known field, and what separates a lifted field from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._kernels import Points
from .._models import simulate
from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, as_module, floating
from .._windows import Windows, residual
from .._windows.observability import observability
from .._windows.operators import FlowMap, node_lags, states_at


class _ExactFlow(eqx.Module):
    field: Callable[..., Any]

    @compiled
    def __call__(self, x: ArrayLike, h: Array | float, u: Any = None) -> Float[Array, " n"]:
        x = jnp.atleast_1d(floating(x))
        inputs = x[:0] if u is None else jnp.atleast_1d(floating(u))

        def scaled(state: Array) -> Array:  # In units of `h`, so that `h` may be negative.
            return Points(state[None], inputs[None]).evaluate(self.field)[0] * h

        rtol = max(1e-13, 2 * float(jnp.finfo(x.dtype).eps))
        return simulate(scaled, x, [0, 1], None, inputs=0, input_mode=None, rtol=rtol).xs[1]


def exact_flow(field: Callable[..., Any]) -> FlowMap:
    """The flow `(x, h)` or `(x, h, u)` of a field, by Diffrax at tight tolerance.

    It takes one state and a time of either sign, and holds `u`. As in a rollout, a state that a
    solution blows up before reaching is NaN.
    """
    flow = _ExactFlow(as_module(field))
    return lambda x, h, u=None: flow(floating(x), floating(h), u if u is None else floating(u))


class LiftTerms(NamedTuple):
    """Root mean squares over the windows, in rate form.

    Attributes:
        lifting: Between the lifted field's forcing and the learned flow's labels.
        flow: Between the labels of the learned flow and of the true one.
        truncation: Between the true flow's labels and the true field's forcing.
        observability: Of the subspace.
    """

    lifting: float
    flow: float
    truncation: float
    observability: float

    @property
    def value(self) -> float:
        """A bound on the time-weighted error of the lifted field."""
        total = self.lifting + self.flow + self.truncation
        return total / self.observability if self.observability else np.inf


def lift_terms(
    windows: Windows,
    flow: FlowMap,
    lifted: Callable[..., Any],
    truth: Callable[..., Any],
    basis: Callable[..., Any],
) -> LiftTerms:
    """Split the error of a field lifted from a flow, when the truth is known.

    `windows` must hold noise-free samples of `truth`, and `lifted - truth` must lie in the span of
    `basis`. It is a decomposition and no guarantee: it reads the flow at lags before the anchor,
    where `flow_bound` says nothing.
    """
    seen = float(observability(windows, basis))
    if windows.input_mode == "smooth":
        raise ValueError("A flow holds its input, so `lift_terms` needs held inputs or none.")
    flow_error = np.asarray(_flow_labels(windows, as_module(flow)) - windows.labels)
    lifting = flow_error + np.asarray(residual(windows, lifted))
    terms = lifting, flow_error, np.asarray(residual(windows, truth))
    lifting, flow_error, defect = (float(np.sqrt(np.sum(t**2) / int(windows.count))) for t in terms)
    return LiftTerms(lifting, flow_error, defect, seen)


@compiled
def _flow_labels(windows: Windows, flow: FlowMap) -> Float[Array, "rows n"]:
    stride = windows.nodes_per_sample
    anchors = windows.nodes[stride - 1 :: stride]
    states = jax.vmap(lambda x, lags, u: states_at(flow, x, lags, u if len(u) else None))(
        anchors.x, node_lags(windows), anchors.u
    )
    return jnp.einsum("iw,iwn->in", windows.a, states)
