"""Which guess of a variable, times which monomial, would best extend an output's equation."""

from collections.abc import Sequence

import numpy as np

from .projection import Fit
from .reduction import Reduced
from .variables import TERM_DEVIATION, Table, Term, Terms, Variable, likeness


class Screen:
    """The images of every guess times every multiplier, made once for one output's problem."""

    def __init__(self, problem: Reduced, table: Table, guesses: Sequence[Variable]):
        ((self.output, matrix),) = problem.maps.items()
        self.guesses = guesses
        self.multipliers = table.monomials(2 if len(table.w) <= 3 else 1)
        # Single precision is enough to rank them.
        values = np.array([each.values for each in guesses], np.float32)
        factors = np.array([table.monomial(each) for each in self.multipliers], np.float32)
        sizes = np.sqrt(factors**2 @ values.T**2 / values.shape[1]) + np.float32(1e-30)
        matrix = (TERM_DEVIATION * matrix).astype(np.float32)
        images = np.array([values @ (each[:, None] * matrix) for each in factors], float)
        self.images = images / sizes[..., None]
        self.squares = np.einsum("mgk,mgk->mg", self.images, self.images)
        self.plain = factors @ matrix / np.sqrt(np.mean(factors**2, axis=1) + 1e-30)[:, None]
        self.costs = np.array([each.cost + 4 * sum(each.free) for each in guesses])
        problem.budget.spend(images.size * values.shape[1] / 4)

    def extensions(self, base: Fit, count: int) -> list[Terms]:
        """`base` with each of the best guesses: one of each form, and a few of each link.

        A guess comes with its bare multiplier, so that a constant added to it changes nothing.
        """
        span = base.inverse @ base.jacobian
        plain = self.plain - self.plain @ span.T @ span
        plain /= np.sqrt(1 + np.maximum(np.sum(plain * self.plain, axis=1), 0))[:, None]
        shared = np.vstack([base.residual, span])
        products = self.images @ shared.T
        along, taken = (self.images @ plain[..., None])[..., 0], plain @ base.residual
        own = self.squares - np.sum(products[..., 1:] ** 2, axis=-1) - along**2
        own = 1 + np.maximum(own, 1e-12 * self.squares)
        left = products[..., 0] - along * taken[:, None]
        changes = np.log(own) - left**2 / own - taken[:, None] ** 2 + self.costs
        base.problem.budget.spend(self.images.size * len(shared))

        found, kinds = [], []
        for k in np.argsort(changes.min(axis=0)):
            guess, multiplier = self.guesses[k], self.multipliers[changes[:, k].argmin()]
            kind = guess.link, guess.form
            if kind not in kinds and sum(link == guess.link for link, _ in kinds) < count / 3:
                kinds.append(kind)
                new = Term(self.output, multiplier), Term(self.output, multiplier, (guess,))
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
