"""The best few of a list of terms that have no parameters."""

from typing import NamedTuple

import numpy as np

from .library import Columns
from .rivals import CLOSE
from .subsets import Search, Subset
from .variables import TERM_DEVIATION
from .whitened import LinearMap

_FEW, _BEAM_WIDTH = 5, 32
_MOST_RIVALS = 12


class Row(NamedTuple):
    """One output's columns, with their coefficients and the score of the whole."""

    score: float
    columns: list[int]
    coefficients: np.ndarray


# For each output, its best row and then the close ones; and the gain in score over `before`.
Chosen = tuple[list[list[Row]], float]


def chosen_together(
    whole: LinearMap, columns: Columns, room: int, before: list[list[int]]
) -> Chosen:
    """From one search over all outputs."""
    count, outputs = len(columns.keys), np.arange(len(before))
    design = np.vstack([whole.image(int(o), TERM_DEVIATION * columns.values) for o in outputs])
    cost, rank = (np.tile(each, len(outputs)) for each in (columns.cost, columns.rank))
    search = Search(design, whole.labels, cost, np.repeat(outputs, count), room)
    old = frozenset(o * count + k for o, row in enumerate(before) for k in row)
    starts = [frozenset(np.flatnonzero(rank < limit).tolist()) for limit in range(5)]
    new = search.best_of([*starts, old])
    return _rows(search, new, columns), search.score(old) - search.score(new)


def chosen_one_by_one(
    each: list[LinearMap], columns: Columns, room: int, before: list[list[int]]
) -> Chosen:
    """For states that are not coupled. Their terms are many, so the starts are small."""
    constant = frozenset(np.flatnonzero(columns.rank == 0).tolist())
    forced = each[0].forcing @ (TERM_DEVIATION * columns.values.T)
    rows, gain = [], 0.0
    for own, old in zip(each, map(frozenset, before), strict=True):
        if not own.mixing.any():
            rows.append([Row(0.0, [], np.zeros(0))])
            continue
        design = own.image_of_forced(0, forced)
        search = Search(design, own.labels, columns.cost, np.zeros_like(columns.rank), room)
        new = search.best_of([constant, old or constant], polished=1)
        if len(new) > _FEW:  # One wrong first choice draws in many more to make up for it.
            starts = search.beam(constant, _BEAM_WIDTH, _FEW)[:3]
            new = search.best_of([new, *starts], polished=1)
        rows += _rows(search, new, columns)
        gain += search.score(old) - search.score(new)
    return rows, gain


def _rows(search: Search, best: Subset, columns: Columns) -> list[list[Row]]:
    def row(subset: Subset, output: int) -> Row:
        outputs, own = np.divmod(np.array(sorted(subset), int), len(columns.keys))
        coefficients = search.weights(subset) * TERM_DEVIATION / columns.sizes[own]
        return Row(
            search.score(subset), own[outputs == output].tolist(), coefficients[outputs == output]
        )

    close = search.neighbours(best, CLOSE, _MOST_RIVALS)
    return [[row(subset, output) for subset in (best, *own)] for output, own in enumerate(close)]
