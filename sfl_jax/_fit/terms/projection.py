"""The evidence of an equation, and its inner parameters by variable projection."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .faces import crossing_cost
from .reduction import Reduced
from .rivals import CLOSE, Rival
from .subsets import inverse_factor, unseen_costs
from .variables import (
    INNER_DEVIATION,
    TERM_DEVIATION,
    Table,
    Term,
    Terms,
    Variable,
    cost_of,
    form_of,
    substituted,
    term_sizes,
    variables_of,
)

# Of a link's argument, in one step: beyond this, its slopes describe another function.
LONGEST_MOVE = 0.6
_MOST_IMAGES = 3000


class Equation(NamedTuple):
    """Attributes:
    coefficients: Of the terms, in units of each output's amplitude.
    gates: The share of the smooth kernel's deviation that each output keeps as a remainder.
    rivals: For each output, the best equations that were tried.
    """

    terms: Terms
    coefficients: np.ndarray
    gates: np.ndarray
    rivals: Sequence[Sequence[Rival]] = ()


def scaled_images(problem: Reduced, table: Table, terms: Terms) -> tuple[np.ndarray, np.ndarray]:
    """The terms' columns for standard normal weights, and each one's prior deviation."""
    if len(problem.images) > _MOST_IMAGES:  # Each keeps its variables' values alive.
        problem.images.clear()
    missing = [term for term in terms if term not in problem.images]
    for output in {term.output for term in missing}:
        own = [term for term in missing if term.output == output]
        values = np.array([term.values(table) for term in own])
        sizes = term_sizes(values, table.least_size)
        deviations = TERM_DEVIATION / np.where(sizes > 0, sizes, np.inf)
        images = problem.image(output, values) * deviations[:, None]
        problem.images.update(zip(own, zip(images, deviations, strict=True), strict=True))
    found = [problem.images[term] for term in terms]
    images = np.array([each[0] for each in found]).reshape(len(terms), len(problem.labels))
    return images, np.array([each[1] for each in found])


class Fit:
    """The best coefficients of some terms, for their variables as they are."""

    def __init__(self, problem: Reduced, table: Table, terms: Terms):
        self.problem, self.table, self.terms = problem, table, terms
        self.variables = variables_of(terms)
        self.design, self.deviations = scaled_images(problem, table, terms)
        inverse = inverse_factor(self.design @ self.design.T)
        self.weights = inverse @ (self.design @ problem.labels) @ inverse
        self.residual = problem.labels - self.weights @ self.design
        self.misfit = float(self.residual @ self.residual + self.weights @ self.weights)

    @property
    def coefficients(self) -> np.ndarray:
        return self.weights * self.deviations

    def sensitivities(self, variable: Variable) -> dict[int, np.ndarray]:
        """The derivative in one variable of each output that has it."""
        found = {}
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            for k, factor in enumerate(term.derived):
                if factor is variable:
                    part = coefficient * term.values(self.table, omit=k)
                    found[term.output] = found.get(term.output, 0) + part
        return found

    def response(self, variable: Variable, changes: np.ndarray) -> np.ndarray:
        """The images of changes in a variable's values."""
        parts = self.sensitivities(variable).items()
        return np.sum(
            [self.problem.image(output, changes * each) for output, each in parts], axis=0
        )

    @cached_property
    def slopes(self) -> np.ndarray:
        """The columns of the variables' directions."""
        rows = (self.response(each, each.slopes) for each in self.variables if any(each.free))
        return np.vstack([self.design[:0], *rows])

    @cached_property
    def jacobian(self) -> np.ndarray:
        return np.vstack([self.design, self.slopes])

    @cached_property
    def inverse(self) -> np.ndarray:
        """The inverse factor of the precision of the weights and directions."""
        return inverse_factor(self.jacobian @ self.jacobian.T)

    @cached_property
    def score(self) -> float:
        """`-2 log evidence` by Laplace's method, plus the cost of the structure."""
        score = self.misfit - 2 * np.log(self.inverse.diagonal()).sum() + self.problem.offset
        score += unseen_costs(self.design).sum()
        score += crossing_cost(self.terms, self.coefficients, self.table)
        return (
            score + cost_of(self.terms, self.table, self.problem.paid)
            if np.isfinite(score)
            else np.inf
        )

    def places(self, variable: Variable) -> slice:
        """Of its directions in `jacobian`."""
        before = self.variables[: self.variables.index(variable)]
        start = len(self.terms) + sum(sum(each.free) for each in before)
        return slice(start, start + sum(variable.free))

    def additions(self, columns: np.ndarray) -> np.ndarray:
        """The linearised change in score from adding each column, before its cost."""
        cross = self.inverse @ (self.jacobian @ columns.T)
        own = 1 + np.maximum(np.sum(columns**2, axis=1) - np.sum(cross**2, axis=0), 0)
        return np.log(own) - (columns @ self.residual) ** 2 / own

    def row(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        """At the nodes: one output's function, and the rows that span its changes."""
        own = [k for k, term in enumerate(self.terms) if term.output == output]
        values = np.array([self.terms[k].values(self.table) for k in own])
        values = values.reshape(len(own), self.table.w.shape[1]) * self.deviations[own, None]
        slopes = [
            each.slopes * self.sensitivities(each)[output]
            for each in variables_of(self.terms[k] for k in own)
        ]
        return self.weights[own] @ values, np.vstack([values, *slopes])

    def with_terms(self, terms: Sequence[Term], steps: int) -> "Fit":
        return fitted(self.problem, self.table, terms, steps)


def fitted(problem: Reduced, table: Table, terms: Sequence[Term], steps: int) -> Fit:
    """With their variables' parameters improved. `problem` keeps a record of the close ones."""
    fit, tried = _descended(Fit(problem, table, tuple(terms)), steps), problem.tried
    form = form_of(fit.terms)
    if form not in tried or fit.score < tried[form].score:
        tried[form] = Rival(fit.score, fit.terms, fit.coefficients)
        limit = min(each.score for each in tried.values()) + CLOSE
        problem.tried = {key: each for key, each in tried.items() if each.score <= limit}
    return fit


def _descended(fit: Fit, steps: int) -> Fit:
    """Levenberg-Marquardt in the variables' parameters, with the coefficients projected out."""
    damping = 1e-4
    for _ in range(steps):
        if not len(fit.slopes):
            break
        count, normal = len(fit.terms), fit.jacobian @ fit.jacobian.T
        gradient = fit.slopes @ fit.residual
        for _ in range(4):
            added = np.arange(len(normal)) >= count
            inverse = inverse_factor(normal + np.diag(added * damping * fit.misfit))[count:, count:]
            if (whitened := inverse @ gradient) @ whitened < 0.02:
                return fit
            step = np.append(np.zeros(count), whitened @ inverse)
            step /= max(np.abs(step).max() * INNER_DEVIATION / LONGEST_MOVE, 1)
            moved = {each: each.moved(step[fit.places(each)]) for each in fit.variables}
            if all(each.is_valid for each in moved.values()):
                trial = Fit(fit.problem, fit.table, substituted(fit.terms, moved))
                if trial.misfit < fit.misfit:
                    break
            damping = max(30 * damping, 0.3)
        else:
            break
        gain, fit, damping = fit.misfit - trial.misfit, trial, damping / 10
        if gain < 0.1 + 3e-3 * (fit.misfit - len(fit.residual)):
            break
    return fit
