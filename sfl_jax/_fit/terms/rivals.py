"""The equations that nearly won: how sure each term is, and what the bands must allow for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .variables import (
    TERM_SLOTS,
    VARIABLE_SLOTS,
    Table,
    Term,
    Terms,
    form_of,
    substituted,
    variables_of,
)

# An equation whose score is this much worse has odds of one in 150.
CLOSE = 10.0
CERTAIN, _LEAST_PROBABILITY = 0.95, 0.02


class Rival(NamedTuple):
    """An equation for one output, with coefficients in units of that output's amplitude."""

    score: float
    terms: Terms
    coefficients: np.ndarray

    def values(self, table: Table) -> np.ndarray:
        return self.coefficients @ _values(self.terms, table)


class Doubts(NamedTuple):
    """Attributes:
    terms: Those that were chosen, then the runners-up, each with one of `probabilities`. All
        of those are zero if the chosen terms were not among the equations compared.
    differences: Of the rivals from the winner, as coefficients of `terms`. With standard normal
        weights, they have the variance of the model average.
    """

    terms: list[Term]
    probabilities: list[float]
    differences: np.ndarray


def _values(terms: Sequence[Term], table: Table) -> np.ndarray:
    return np.array([term.values(table) for term in terms]).reshape(len(terms), table.w.shape[1])


def doubts(chosen: Terms, rivals: Sequence[Rival], table: Table, most: int) -> Doubts:
    """About one output's `chosen` terms, with at `most` this many differences."""
    forms = [form_of(rival.terms) for rival in rivals]
    if form_of(chosen) not in forms:
        return Doubts(list(chosen), [0.0] * len(chosen), np.zeros((0, len(chosen))))
    winner, scores = forms.index(form_of(chosen)), np.array([rival.score for rival in rivals])
    odds = np.exp((scores.min() - scores) / 2)
    shares, terms = odds / odds.sum(), list(chosen)
    for k in np.argsort(-shares)[: np.count_nonzero(shares > _LEAST_PROBABILITY)]:
        placed = {each.form: each for each in variables_of(terms)}
        same = {v: placed[v.form] for v in variables_of(rivals[k].terms) if v.form in placed}
        new = [t for t in substituted(rivals[k].terms, same) if not form_of([t]) <= form_of(terms)]
        if len(terms + new) <= TERM_SLOTS and len(variables_of(terms + new)) <= VARIABLE_SLOTS:
            terms += new
    probabilities = [float(shares @ [form_of([t]) <= form for form in forms]) for t in terms]
    best = rivals[winner].values(table)
    gaps = np.sqrt(shares)[:, None] * np.array([each.values(table) - best for each in rivals])
    # The principal components stand for all the rivals, as far as the terms can express them.
    lengths, axes = np.linalg.svd(gaps, full_matrices=False)[1:]
    gaps = (lengths[:, None] * axes)[lengths > 1e-12 * np.linalg.norm(best)][:most]
    values = _values(terms, table)
    sizes = np.linalg.norm(values, axis=1)
    differences = np.linalg.lstsq(values.T / sizes, gaps.T, rcond=1e-6)[0].T / sizes
    return Doubts(terms, probabilities, differences)
