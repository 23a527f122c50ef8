"""The parameters of derived variables, from the weights of their slopes.

A step gives each output's slopes weights of their own. Where outputs share a variable, those are
tied here, by restricting the step's Gaussian posterior.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, DerivedTerms, terms_of, with_terms
from .._numerics.trees import replace
from .._solvers import Solution
from .._solvers.low_rank import LowRankPosterior, LowRankSystem

# In prior deviations. Further off, the slopes describe another function.
_LONGEST_STEP = 0.15
_STEPS = 4


class Restricted(NamedTuple):
    """Attributes:
    held: The best weights if those of the slopes are zero.
    cost: What that costs in nats, less the Occam factors that sharing saves.
    change: Of the parameters in one Gauss-Newton step, and `gain` what the whole step would save.
    """

    held: Any
    cost: Any
    change: Any
    gain: Any

    def moved(self, terms: DerivedTerms, share: float = 1.0) -> DerivedTerms:
        outputs, slots = terms.coefficients.shape
        own = self.held.reshape(outputs, -1)[:, -terms.weights.shape[1] :] * terms.weights
        parameters = terms.parameters + share * self.change
        return replace(terms, parameters=parameters, coefficients=own[:, :slots])


def restricted(xp: Any, terms: DerivedTerms, weights: Any, precision: Any) -> Restricted:
    """`xp` is NumPy or `jax.numpy`. The slopes come last among each output's `weights`."""
    (outputs, slots), flat = terms.slope_of.shape, weights.ravel()
    places = np.arange(flat.size).reshape(outputs, -1)
    own, rest = places[:, -slots:].ravel(), places[:, :-slots].ravel()
    cross = precision[rest][:, own]
    following = xp.linalg.solve(precision[rest][:, rest], cross)
    marginal = precision[own][:, own] - cross.T @ following
    held = (flat[rest] + following @ flat[own]).reshape(outputs, -1)

    # The same direction of the same variable is one weight, which its first slope stands for.
    is_on, variable = terms.has_slopes, xp.asarray(terms.slope_of)
    earlier = xp.sum(xp.tril(variable[:, :, None] == variable[:, None], -1), axis=2)
    key = xp.where(is_on, slots * variable + earlier, -1).ravel()
    are_tied = key[:, None] == key[None]
    leads = is_on.ravel() & (xp.argmax(are_tied, axis=1) == np.arange(len(own)))
    deviations = xp.where(is_on, terms.weights[:, -slots:], 1).reshape(1, -1)
    ties = xp.where(are_tied & leads[:, None], 1 / deviations, 0)
    tied = ties @ marginal @ ties.T + xp.diag(~leads).astype(marginal.dtype)
    pull = marginal @ flat[own]
    steps = xp.linalg.solve(tied, ties @ pull)
    saved = xp.linalg.slogdet(marginal)[1] - xp.linalg.slogdet(tied)[1]
    changes = steps[:, None] * terms.directions.reshape(len(own), -1)
    members = np.arange(len(terms.links))[:, None] == variable.reshape(1, -1)
    return Restricted(
        held=xp.pad(held, ((0, 0), (0, slots))).reshape(weights.shape),
        cost=(flat[own] @ pull - saved) / 2,
        change=members.astype(changes.dtype)
        @ changes
        / xp.maximum(abs(steps) / _LONGEST_STEP, 1).max(),
        gain=steps @ ties @ pull / 2,
    )


def without_slopes(kernel: AbstractKernel) -> AbstractKernel:
    """With the columns of its terms alone."""
    if not isinstance(terms := terms_of(kernel), DerivedTerms):
        return kernel
    is_term = np.arange(terms.weights.shape[1]) < terms.coefficients.shape[1]
    return with_terms(
        kernel, replace(terms, weights=terms.weights * is_term.astype(terms.weights.dtype))
    )


def solved_as_terms(
    assemble: Callable[[AbstractKernel], Any],
    kernel: AbstractKernel,
    filter: AbstractFilter,
    is_low_rank: bool,
) -> Solution:
    """A solution that is exactly its terms. In a finite basis, their parameters are fitted too."""
    terms = terms_of(kernel)
    if not (isinstance(terms, DerivedTerms) and len(terms.links) and is_low_rank):
        return assemble(without_slopes(kernel)).solve(filter)

    def solved(terms: DerivedTerms) -> tuple[Solution, Restricted]:
        system: LowRankSystem = assemble(with_terms(kernel, terms))
        solution = system.solve(filter)
        assert isinstance(solution.posterior, LowRankPosterior) and isinstance(filter, Tikhonov)
        projected = system.sums.projected / (system.count * filter.lam)
        weights = solution.posterior.times_covariance(projected)
        found = restricted(jnp, terms, weights, solution.posterior.precision[0])
        return solution._replace(expansion=system.basis.expansion(found.held)), found

    def fitted(terms: DerivedTerms) -> DerivedTerms:
        return lax.fori_loop(0, _STEPS, lambda _, now: solved(now)[1].moved(now), terms)

    return solved(lax.cond(terms.has_slopes.any(), fitted, lambda same: same, terms))[0]
