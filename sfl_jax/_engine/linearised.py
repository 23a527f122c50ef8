"""The objective of one segment, linearised in the states.

With `z` the estimate, `x` the anchors, `J = ∂F/∂x` at `z` and `D = A - B J`, the equations read
`A z + D (x - z) = B F(z) + noise`, and that noise has covariance `C = D Σ Dᵀ + Q`. This is the
linear problem of `solve` with better labels and weights.
"""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.band import pad_axis
from .._numerics.conjugate import descend
from .._numerics.trees import precise, replace
from .._solvers import LinearProblem
from .._solvers.whitener import Columns, Whitener
from .._windows import Windows
from .dynamics import Jacobians
from .grid import States
from .measurements import Measurements
from .problem import Point, Problem, Segment

# Every sweep brings the states closer, so they need not converge within one step.
_SWEEPS, _TOLERANCE = 30, 1e-4


class AbstractLinearised(eqx.Module):
    """Attributes:
    windows: With their nodes at the estimate.
    process: The diagonal of `Q`.
    """

    regression: LinearProblem
    windows: Windows
    measurements: Measurements
    process: States
    labels: States
    jacobians: Jacobians

    def whitener(self) -> Whitener:
        assert self.regression.covariance is not None
        return self.regression.covariance.whitener()

    def regression_without(self, rates: Float[Array, "points n"]) -> LinearProblem:
        """For what a part of the field with these rates leaves of the labels."""
        labels = (self.labels - self.windows.forcing(rates)) / self.label_units()
        return replace(self.regression, labels=self._padded(labels))

    def normaliser(self) -> Float[Array, ""]:
        """What turns the Gaussian exponent of the labels into the density of the measurements."""
        # A label is a rate, so it changes by one over the step with the state that it predicts.
        unit = 2 * jnp.pi * self.windows.steps[:, None] ** 2 * self.label_units() ** 2
        logs = jnp.sum(jnp.log(unit), where=self.windows.valid[:, None])
        return logs / 2 + self.measurements.constant

    def allowance(self) -> States:
        """The diagonal of `Q` as the duals meet it: with the factor's jitter, if they use that."""
        return self.process

    def label_units(self) -> Float[Array, "1 n"]:
        return jnp.ones_like(self.labels[:1])

    @abc.abstractmethod
    def stacked(self, residuals: States) -> Columns:
        """Residuals of the equations, as the whitener takes them."""

    @abc.abstractmethod
    def solve(self, residuals: States, whiten: Whitener) -> States:
        """The residuals over the covariance that `whiten` factorises."""

    @abc.abstractmethod
    def is_exact(self) -> bool:
        """Whether that covariance is as good as `C`."""

    def pulls(self, duals: States) -> States:
        """`Dᵀ duals`: how hard the equations pull each entry from its anchor."""
        return jax.linear_transpose(self._sensitivity, duals)(duals)[0]

    def states(self, duals: States) -> States:
        return self.measurements.anchors - self.measurements.times(self.pulls(duals))

    def duals(self, residuals: States, whiten: Whitener) -> States:
        """`C⁻¹ residuals`; by conjugate gradients, unless the factor is exact."""
        if self.is_exact():
            return self.solve(residuals, whiten)
        added = jnp.where(self.windows.valid[:, None], self.process, self.label_units() ** 2)

        def times(duals: States) -> States:
            return self._sensitivity(self.measurements.times(self.pulls(duals))) + added * duals

        def on_columns(fn: Callable[[States], States]) -> Callable[[Array], Array]:
            return lambda columns: fn(columns.reshape(residuals.shape)).reshape(columns.shape)

        def iterate(times: Callable[[States], States], rhs: States) -> States:
            operators = on_columns(times), on_columns(lambda v: self.solve(v, whiten))
            return descend(*operators, rhs.reshape(1, -1, 1), _TOLERANCE, _SWEEPS)[0].reshape(
                rhs.shape
            )

        return lax.custom_linear_solve(precise(times), residuals, precise(iterate), symmetric=True)

    def _sensitivity(self, errors: States) -> States:
        """`D errors`."""
        windows = self.windows
        at_nodes = jnp.repeat(errors, windows.nodes_per_sample, axis=0)
        moved = jnp.sum(self.jacobians * at_nodes[:, None], axis=-1)
        return windows.label_map(errors) - windows.forcing(moved)

    def _padded(self, residuals: States) -> Float[Array, "rows n"]:
        return pad_axis(residuals, len(self.regression.labels) - len(residuals))


def labels_about(
    problem: Problem, segment: Segment, point: Point, anchors: States
) -> Float[Array, "nodes n"]:
    """For the part of the field that is not given."""
    windows, moves = segment.windows, segment.nodes(anchors - point.states).x
    given = problem.dynamics.given(segment.nodes(point.states))
    expected = given + jnp.sum(point.jacobians * moves[:, None], axis=-1)
    return windows.label_map(anchors) - windows.forcing(expected)


def process_variance(problem: Problem, segment: Segment) -> States:
    windows = segment.windows
    variance = jnp.where(windows.valid[:, None], problem.noise.rate_variance(windows.steps), 0)
    return jnp.broadcast_to(variance, (len(variance), len(problem.scale)))


class Coupled(AbstractLinearised):
    """All states share one banded covariance."""

    @classmethod
    def about(cls, problem: Problem, segment: Segment, point: Point) -> "Coupled":
        measurements = Measurements.about(problem, segment.grid, point)
        windows = replace(segment.windows, nodes=segment.nodes(point.states))
        process = process_variance(problem, segment)
        labels = labels_about(problem, segment, point, measurements.anchors)
        regression = _regression(windows, labels, point.jacobians, measurements.root, process)
        regression = replace(regression, penalty=problem.penalty)
        return cls(regression, windows, measurements, process, labels, point.jacobians)

    def allowance(self) -> States:
        if not self.is_exact():
            return self.process
        assert self.regression.covariance is not None
        return self.process + self.regression.covariance.jitter()[: len(self.process), 0]

    def noise_with(self, jacobians: Jacobians) -> LinearProblem:
        """The same regression with the covariance that other Jacobians would give it."""
        root = self.measurements.root
        return _regression(self.windows, self.labels, jacobians, root, self.process)

    def stacked(self, residuals: States) -> Columns:
        return self._padded(residuals).reshape(1, -1, 1)

    def solve(self, residuals: States, whiten: Whitener) -> States:
        return whiten.solve(self.stacked(residuals)).reshape(-1, residuals.shape[1])[
            : len(residuals)
        ]

    def is_exact(self) -> bool:
        """In float32, the jitter that keeps the factor positive would act as process noise."""
        return self.labels.dtype == jnp.float64


def state_variances(windows: Windows, jacobians: Jacobians, root: Array, process: States) -> States:
    """Given all the data: the diagonal of `Σ - Σ Dᵀ C⁻¹ D Σ`, where `Σ = root rootᵀ`."""
    identity = jnp.eye(root.shape[1], dtype=root.dtype)[None]
    root = root[..., None] * identity if root.ndim == 2 else root

    def log_determinant(factors: Array) -> Float[Array, ""]:
        covariance = _regression(windows, process, jacobians, root @ factors, process).covariance
        assert covariance is not None
        return covariance.whitener().log_determinant(1)

    # Each node's block of `rootᵀ Dᵀ C⁻¹ D root` is a slope of this, which takes one sweep.
    explained = jax.grad(log_determinant)(jnp.broadcast_to(identity, root.shape)) / 2
    return jnp.sum(root @ (identity - explained) * root, axis=2)


def _regression(
    windows: Windows, labels: States, jacobians: Jacobians, root: Array, process: States
) -> LinearProblem:
    identity = jnp.eye(labels.shape[1], dtype=labels.dtype)[None, None]
    a, b = windows.a[..., None, None], windows.b[..., None, None]
    sensitivity, root = a * identity - b * jacobians[windows.index], root[windows.samples]
    sources = sensitivity * root[:, :, None] if root.ndim == 3 else sensitivity @ root
    return LinearProblem.from_windows(windows, labels, sources[:, :, None], process[:, None])
