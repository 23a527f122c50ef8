"""Which guess of a variable, times which monomial, would best extend an output's equation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .projection import Fit
from .reduction import Reduced
from .variables import TERM_DEVIATION, Table, Term, Terms, Variable, likeness

_MOST_PRODUCTS = 3


class _Products(NamedTuple):
    """Attributes:
    images: Of each multiplier times each guess, and `plain` those of the multipliers.
    """

    multipliers: list[Term]
    images: np.ndarray
    squares: np.ndarray
    plain: np.ndarray


class Screen:
    """The images of every guess times every monomial, made once for one output's problem."""

    def __init__(self, problem: Reduced, table: Table, guesses: Sequence[Variable]):
        ((self.output, matrix),) = problem.maps.items()
        self.guesses, self.table, self.budget = guesses, table, problem.budget
        # Single precision is enough to rank them.
        self.values = np.array([each.values for each in guesses], np.float32)
        self.matrix = (TERM_DEVIATION * matrix).astype(np.float32)
        self.costs = np.array([each.cost + 4 * sum(each.free) for each in guesses])
        monomials = table.monomials(2 if len(table.w) <= 3 else 1)
        self.with_monomials = self._products([Term(self.output, each) for each in monomials])

    def _products(self, multipliers: list[Term]) -> _Products:
        values, matrix = self.values, self.matrix
        factors = np.array([each.values(self.table) for each in multipliers])
        factors /= np.sqrt(np.mean(factors**2, axis=1, keepdims=True)) + 1e-300
        factors = factors.astype(np.float32)
        sizes = np.sqrt(factors**2 @ values.T**2 / values.shape[1]) + np.float32(1e-30)
        images = np.array([values @ (each[:, None] * matrix) for each in factors], float)
        images /= sizes[..., None]
        self.budget.spend(images.size * values.shape[1] / 4)
        squares = np.einsum("mgk,mgk->mg", images, images)
        return _Products(multipliers, images, squares, (factors @ matrix).astype(float))

    def extensions(self, base: Fit, count: int) -> list[Terms]:
        """`base` with each of the best guesses, times a monomial or one of its own terms."""
        found = self._best(self.with_monomials, base, count)
        # A rate is often a product, as of one substrate's saturation and another's inhibition.
        sizes = dict(zip(base.terms, np.abs(base.weights), strict=True))
        own = sorted((t for t in sizes if len(t.derived) == 1), key=lambda t: -sizes[t])
        if own:
            found += self._best(self._products(own[:_MOST_PRODUCTS]), base, count // 3)
        return found

    def _best(self, screened: _Products, base: Fit, count: int) -> list[Terms]:
        """One guess of each form, and a few of each link.

        A guess comes with its bare multiplier, so that a constant added to it changes nothing.
        """
        multipliers, images, squares, bare = screened
        span = base.inverse @ base.jacobian
        plain = bare - bare @ span.T @ span
        plain /= np.sqrt(1 + np.maximum(np.sum(plain * bare, axis=1), 0))[:, None]
        shared = np.vstack([base.residual, span])
        products = images @ shared.T
        along, taken = (images @ plain[..., None])[..., 0], plain @ base.residual
        own = squares - np.sum(products[..., 1:] ** 2, axis=-1) - along**2
        own = 1 + np.maximum(own, 1e-12 * squares)
        left = products[..., 0] - along * taken[:, None]
        changes = np.log(own) - left**2 / own - taken[:, None] ** 2 + self.costs
        self.budget.spend(images.size * len(shared))

        found, kinds = [], []
        for k in np.argsort(changes.min(axis=0)):
            guess, multiplier = self.guesses[k], multipliers[changes[:, k].argmin()]
            kind = guess.link, guess.form
            if kind not in kinds and sum(link == guess.link for link, _ in kinds) < count / 3:
                kinds.append(kind)
                new = multiplier, multiplier._replace(derived=(*multiplier.derived, guess))
                found.append(tuple(dict.fromkeys(base.terms + new)))
                if len(found) == count:
                    break
        return found

    def lookalikes(self, variable: Variable, count: int) -> list[Variable]:
        """The guesses of other forms in its coordinates that are most like it, one of each form."""
        own = set(variable.coordinates)
        rivals = [g for g in self.guesses if set(g.coordinates) == own and g.form != variable.form]
        if not rivals:
            return []
        alike = likeness([variable, *rivals])[0, 1:]
        best = {rivals[k].form: k for k in np.argsort(alike)}
        return [rivals[k] for k in sorted(best.values(), key=lambda k: -alike[k])[:count]]
