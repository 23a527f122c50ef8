"""The cost of the measurements, and its quadratic model about an estimate of the states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels import Points
from .._numerics import heavy_tails
from .grid import Grid, States
from .problem import Point, Problem

Measured = Float[Array, "nodes measured"]

_LEAST_OUTLIER = 0.01
# If the states are too many to couple, an unmeasured entry has this many times a measurement's
# variance. Any looser, and each state's own equations would precondition the whole poorly.
SEPARATED_LOOSENESS = 100.0


def predicted(problem: Problem, grid: Grid, states: States) -> Measured:
    if problem.observe is None:
        return states
    return Points(states, grid.chain.us).evaluate(problem.observe, grid.measured.shape[1])


def _variance(problem: Problem, grid: Grid, expected: Measured) -> Measured:
    """Of one sample."""
    return jnp.broadcast_to(problem.noise.sample_variance(expected), grid.measured.shape)


def _misses(problem: Problem, grid: Grid, expected: Measured) -> Measured:
    """Of the mean at each node, in units of its noise; zero where nothing was measured."""
    misses = problem.noise.standardised(
        jnp.where(grid.counts > 0, grid.measured, expected), expected
    )
    return jnp.sqrt(grid.counts) * misses


def outlier_weights(problem: Problem, grid: Grid, states: States) -> Measured:
    return heavy_tails.weights(_misses(problem, grid, predicted(problem, grid, states)) ** 2)


def outliers(problem: Problem, grid: Grid, states: States) -> Bool[Array, "nodes n"]:
    """The measurements that count less than half, and are off by a visible share of the scale."""
    is_visible = jnp.abs(grid.measured - states) > _LEAST_OUTLIER * problem.scale[None]
    return is_visible & (outlier_weights(problem, grid, states) < 0.5)


class Measurements(NamedTuple):
    """As a Gaussian for the states at each node, with mean `anchors` and covariance `Σ`.

    An entry that the data does not fix is tied loosely to its estimate, which only damps a step.

    Attributes:
        root: `Σ = root rootᵀ`. With two axes, it is the diagonal.
        ties: The precision of each entry's tie.
        constant: The negative log density of the measurements less that of this Gaussian.
    """

    anchors: States
    root: Float[Array, "nodes n *n"]
    ties: States
    constant: Float[Array, ""]

    @classmethod
    def about(
        cls, problem: Problem, grid: Grid, point: Point, loose: Array | None = None
    ) -> "Measurements":
        """`loose` is the variance of each state's ties, as one row. By default it suits a step."""
        states, seen, active = point.states, grid.counts > 0, grid.active[:, None]
        expected = predicted(problem, grid, states)
        single, at_data = (_variance(problem, grid, at) for at in (expected, grid.measured))
        nominal = single / jnp.maximum(grid.counts, 1)
        variance, misses = nominal / point.outlier_weights, _misses(problem, grid, expected)
        misses = misses * jnp.sqrt(nominal)
        constant = heavy_tails.excess(point.outlier_weights) + _repeat_costs(grid, at_data)
        constant = jnp.sum(constant + jnp.log(at_data / single) / 2, where=seen & active)
        if problem.observe is None:
            if loose is None:
                loose = _loose_variance(problem, grid, nominal / problem.scale[None] ** 2)
            constant -= jnp.sum(jnp.where(~seen & active, jnp.log(2 * jnp.pi * loose), 0)) / 2
            root, ties = jnp.sqrt(jnp.where(seen, variance, loose)), jnp.where(seen, 0, 1 / loose)
            return cls(states + misses, root, ties, constant)

        slopes = jax.jacfwd(lambda shift: predicted(problem, grid, states + shift))(states[:1] * 0)
        slopes = slopes[:, :, 0]
        sizes = jnp.mean(slopes**2 @ problem.scale**2, axis=0, keepdims=True)
        if loose is None:
            loose = _loose_variance(problem, grid, nominal / jnp.where(sizes > 0, sizes, 1))
        move, root, cost = jax.vmap(_conditioned, (None, 0, 0, 0))(
            jnp.diag(jnp.sqrt(loose[0])), slopes, misses, jnp.where(seen, 1 / variance, 0)
        )
        cost += jnp.sum(jnp.log(2 * jnp.pi * variance), axis=1, where=seen) / 2
        constant += jnp.sum(cost - jnp.log(2 * jnp.pi * loose).sum() / 2, where=grid.active)
        ties = jnp.broadcast_to(1 / loose, states.shape)
        return cls(states + move, root, ties, constant)

    def times(self, values: States) -> States:
        """`Σ values`."""
        if self.root.ndim == 2:
            return self.root**2 * values
        return jnp.einsum("pab,pcb,pc->pa", self.root, self.root, values)

    def cost(self, problem: Problem, grid: Grid, point: Point, states: States) -> Float[Array, ""]:
        """Of other states, with the point's outlier weights."""
        misses = _misses(problem, grid, predicted(problem, grid, states))
        ties = self.ties * (states - point.states) ** 2
        return (jnp.sum(point.outlier_weights * misses**2) + jnp.sum(ties)) / 2


def _repeat_costs(grid: Grid, variance: Measured) -> Measured:
    """What repeated measurements add to the cost of their mean."""
    counts = jnp.maximum(grid.counts, 1)
    scatter = grid.scatter / variance
    return ((counts - 1) * jnp.log(2 * jnp.pi * variance) + jnp.log(counts) + scatter) / 2


def _loose_variance(problem: Problem, grid: Grid, shares: Measured) -> Float[Array, "1 n"]:
    """As loose as the precision allows beside measurements with these relative variances."""
    scale = problem.scale
    drift = problem.noise.process**2 * _mean(grid.chain.steps, grid.chain.linked)
    level = _mean(shares, grid.counts > 0) + jnp.mean(drift / scale**2)
    if not problem.coupled:
        return (scale**2 * level * SEPARATED_LOOSENESS)[None]
    rounding = 10 * float(jnp.finfo(scale.dtype).eps) ** 0.5
    return (scale**2 * level / (level / problem.loosest_tie + rounding))[None]


def _mean(values: Array, where: Array) -> Float[Array, ""]:
    """One if there are none, as in a segment of padding."""
    count = jnp.maximum(where.sum(), 1).astype(values.dtype)
    return jnp.where(where.any(), jnp.sum(values, where=where) / count, 1)


def _conditioned(root: Array, slopes: Array, misses: Array, precision: Array) -> tuple[Array, ...]:
    """A tie updated by one measurement after another, in Potter's square-root form.

    It gives the move of the mean, the new root, and the misfit plus the log of the shrinkage.
    """

    def update(before: tuple[Array, ...], channel: tuple[Array, ...]) -> tuple[Any, None]:
        (move, root, cost), (slope, miss, precision) = before, channel
        seen = slope @ root
        direction, growth, miss = root @ seen, 1 + precision * seen @ seen, miss - slope @ move
        root = root - jnp.outer(direction, seen) * precision / (growth + jnp.sqrt(growth))
        cost = cost + (precision * miss**2 / growth + jnp.log(growth)) / 2
        return (move + direction * precision * miss / growth, root, cost), None

    start = jnp.zeros_like(root[0]), root, jnp.zeros((), root.dtype)
    return lax.scan(update, start, (slopes, misses, precision))[0]
