"""Bayesian selection of a few columns of a linear model.

The model is `labels = design @ weights + unit noise`, with standard normal weights on the chosen
columns. The score is `-2 log evidence` plus each chosen column's cost, less `orders`.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri  # pyright: ignore[reportAttributeAccessIssue]

Subset = frozenset[int]

_UNSEEN, _UNSEEN_COST = 1e-3, 30.0


def inverse_factor(normal: np.ndarray) -> np.ndarray:
    """`L⁻¹` for `L Lᵀ = normal + I`, with a ridge that covers the rounding in `normal`."""
    if not len(normal):
        return normal
    ridged = normal + np.diag(1 + 1e-13 * normal.diagonal())
    return dtrtri(dpotrf(ridged, lower=True)[0], lower=True)[0]


def ignoring(nuisance: np.ndarray) -> np.ndarray:
    """The axes for `ignored` that integrate out standard normal weights of these rows."""
    spectrum, axes = np.linalg.svd(nuisance, full_matrices=False)[1:]
    return axes * np.sqrt(1 - 1 / np.sqrt(1 + spectrum**2))[:, None]


def ignored(rows: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    return rows if axes is None else rows - rows @ axes.T @ axes


def orders(outputs: Sequence[int]) -> float:
    """What a set of terms costs less than a sequence: each output's could come in any order."""
    return 2 * sum(math.lgamma(outputs.count(each) + 1) for each in set(outputs))


def unseen_costs(design: np.ndarray) -> np.ndarray:
    """A column that the data cannot see, such as a potential's constant, is no close rival."""
    return _UNSEEN_COST * (np.einsum("ij,ij->i", design, design) < _UNSEEN)


class Search:
    """Local search by adding, dropping and swapping. It caches what it has computed.

    Args:
        design: One *row* for each column of the model.
        output: Columns with the same number here compete for `room` places.
    """

    def __init__(
        self,
        design: np.ndarray,
        labels: np.ndarray,
        cost: np.ndarray,
        output: np.ndarray,
        room: int,
    ):
        self.design, self.output, self.room = design, output, room
        self.cost = cost + unseen_costs(design)
        self.energy, self.projected = float(labels @ labels), design @ labels
        self.own = 1 + np.einsum("ij,ij->i", design, design)
        self._products: dict[int, np.ndarray] = {}
        self._factors: dict[Subset, tuple[np.ndarray, np.ndarray, float]] = {}

    def products(self, chosen: Iterable[int]) -> np.ndarray:
        """Of these columns, in sorted order, with all others."""
        columns = sorted(chosen)
        if missing := [k for k in columns if k not in self._products]:
            self._products.update(zip(missing, self.design[missing] @ self.design.T, strict=True))
        return np.array([self._products[k] for k in columns]).reshape(-1, len(self.own))

    def _factorised(self, chosen: Subset) -> tuple[np.ndarray, np.ndarray, float]:
        if chosen not in self._factors:
            columns = sorted(chosen)
            inverse = inverse_factor(self.products(chosen)[:, columns])
            explained = inverse @ self.projected[columns]
            fit = self.energy - explained @ explained - 2 * np.log(inverse.diagonal()).sum()
            cost = self.cost[columns].sum() - orders(self.output[columns].tolist())
            self._factors[chosen] = inverse, explained, fit + cost
        return self._factors[chosen]

    def score(self, chosen: Subset) -> float:
        return self._factorised(chosen)[2]

    def _taken(self, chosen: Subset) -> np.ndarray:
        """How many places each column's output has filled."""
        return np.bincount(self.output[list(chosen)], minlength=self.output.max() + 1)[self.output]

    def removals(self, chosen: Subset) -> np.ndarray:
        """The change in score from dropping each column, in sorted order."""
        inverse, explained, _ = self._factorised(chosen)
        variance = np.einsum("ij,ij->j", inverse, inverse)
        members = sorted(chosen)
        saved = self.cost[members] - 2 * np.log(self._taken(chosen)[members])
        return (explained @ inverse) ** 2 / variance + np.log(variance) - saved

    def additions(self, chosen: Subset, swaps: bool = False) -> np.ndarray:
        """The change from adding each column; with `swaps`, once each member has been dropped."""
        inverse, explained, _ = self._factorised(chosen)
        cross, members = inverse @ self.products(chosen), sorted(chosen)
        own = self.own - np.einsum("ij,ij->j", cross, cross)
        left, taken = self.projected - explained @ cross, self._taken(chosen)
        if swaps:
            duals = inverse.T / np.linalg.norm(inverse, axis=0)[:, None]
            freed = duals @ cross
            own, left = own + freed**2, left + (duals @ explained)[:, None] * freed
            taken = taken - (self.output[members, None] == self.output)
        own = np.maximum(own, 1 + 1e-13 * self.own)
        changes = np.log(own / (taken + 1) ** 2) - left**2 / own + self.cost
        changes[taken >= self.room] = np.inf
        changes[..., members] = np.inf
        return changes

    def descend(self, chosen: Subset, swaps: bool = True) -> Subset:
        while True:
            limit = self.score(chosen) - 1e-3
            better = (trial for trial in self._moves(chosen, swaps) if self.score(trial) < limit)
            if (trial := next(better, None)) is None:
                return chosen
            chosen = trial

    def _moves(self, chosen: Subset, swaps: bool) -> Iterable[Subset]:
        """The most promising drop, addition and swap, each computed only if it is needed."""
        members, drops = sorted(chosen), self.removals(chosen)
        if chosen and drops.min() < 0:
            yield chosen - {members[drops.argmin()]}
        if (adds := self.additions(chosen)).min() < 0:
            yield chosen | {int(adds.argmin())}
        if swaps and chosen:
            changes = drops[:, None] + self.additions(chosen, swaps=True)
            old, new = divmod(int(changes.argmin()), len(self.own))
            if changes[old, new] < 0:
                yield chosen - {members[old]} | {new}

    def weights(self, chosen: Subset) -> np.ndarray:
        """Their posterior mean, in sorted order."""
        inverse, explained, _ = self._factorised(chosen)
        return explained @ inverse

    def neighbours(self, chosen: Subset, within: float, most: int) -> list[list[Subset]]:
        """For each output, the best subsets one move away whose score is `within` this one's."""
        members, drops = np.array(sorted(chosen), int), self.removals(chosen)
        swaps = drops[:, None] + self.additions(chosen, swaps=True)
        swaps[self.output[members, None] != self.output] = np.inf
        adds = self.additions(chosen)
        moves = [(drops[i], [members[i]]) for i in np.flatnonzero(drops < within)]
        moves += [(adds[k], [k]) for k in np.flatnonzero(adds < within)]
        moves += [(swaps[i, k], [members[i], k]) for i, k in np.argwhere(swaps < within)]
        found: list[list[Subset]] = [[] for _ in range(self.output.max() + 1)]
        for _, columns in sorted(moves):
            if len(own := found[self.output[columns[0]]]) < most:
                own.append(chosen ^ frozenset(map(int, columns)))
        return found

    def trimmed(self, chosen: Subset) -> Subset:
        """Without the least useful columns of any output that has too many."""
        while (crowded := self._taken(chosen)[sorted(chosen)] > self.room).any():
            chosen -= {sorted(chosen)[np.where(crowded, self.removals(chosen), np.inf).argmin()]}
        return chosen

    def beam(self, start: Subset, width: int, depth: int) -> list[Subset]:
        """Add `depth` columns in turn, keeping the best `width` subsets. The best comes first."""
        leaders = {start: 0.0}
        for _ in range(depth):
            grown = {}
            for chosen, score in leaders.items():
                changes = self.additions(chosen)
                for k in np.argsort(changes)[:width]:
                    grown[chosen | {int(k)}] = score + changes[k]
            leaders = dict(sorted(grown.items(), key=lambda item: item[1])[:width])
        return list(leaders)

    def best_of(self, starts: Sequence[Subset], polished: int = 3) -> Subset:
        """Descend from every start, and try swaps on the best few."""
        self.products(frozenset().union(*starts))
        rough = {self.descend(self.trimmed(start), swaps=False) for start in set(starts)}
        leaders = sorted(rough, key=self.score)[:polished]
        return min(map(self.descend, leaders), key=self.score)
