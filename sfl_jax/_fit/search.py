"""Bayesian selection of a few groups of columns, on the host.

The model is `labels = design @ weights + unit noise`, with standard normal weights on the chosen
columns. The score is `-2 log evidence` plus each chosen group's cost.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri  # pyright: ignore[reportAttributeAccessIssue]

Selection = frozenset[int]

# A linearised parameter may move this far before the linearisation means another function.
LONGEST_MOVE = 0.6


class Groups(NamedTuple):
    """Attributes:
    columns: Three per group: a function and its two slopes, or -1 where there is none.
    slot: Groups that share a slot number compete for `room[slot]` places.
    slope_weight: The prior deviation of a slope's coefficient over that of the function's.
    """

    columns: np.ndarray
    cost: np.ndarray
    slot: np.ndarray
    room: np.ndarray
    slope_weight: float


class Search:
    """Local search by adding, dropping and swapping. It caches what it has computed."""

    def __init__(self, design: np.ndarray, labels: np.ndarray, groups: Groups):
        """`design` has one *row* per column of the model."""
        self.design, self.groups = design, groups
        self.energy = float(labels @ labels)
        self.projected = np.append(design @ labels, 0)  # Column -1 is zero.
        self.own = np.zeros((len(groups.columns), 3, 3))
        # A group's columns are neighbours, so three diagonals of the products hold all its own.
        for lag in range(1 + np.max(groups.columns - groups.columns[:, :1], initial=0)):
            diagonal = np.einsum("ij,ij->i", design[lag:], design[: len(design) - lag])
            for k in range(3 - lag):
                real = groups.columns[:, k + lag] >= 0
                products = diagonal[groups.columns[real, k]]
                self.own[real, k, k + lag] = self.own[real, k + lag, k] = products
        self.own += np.eye(3)
        self.products: dict[int, np.ndarray] = {}
        self._factorised = functools.lru_cache(256)(self._factorise)

    def prefetch(self, chosen: Iterable[int]) -> np.ndarray:
        """The columns of these groups, with their products with all others made ready."""
        columns = self.groups.columns[sorted(chosen)].ravel()
        columns = columns[columns >= 0]
        if missing := [column for column in columns.tolist() if column not in self.products]:
            products = np.pad(self.design[missing] @ self.design.T, ((0, 0), (0, 1)))
            self.products.update(zip(missing, products, strict=True))
        return columns

    def _factorise(self, chosen: Selection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns = self.prefetch(chosen)
        products = np.array([self.products[k] for k in columns]).reshape(-1, len(self.projected))
        normal = products[:, columns]
        normal.flat[:: len(normal) + 1] += 1 + 1e-13 * normal.diagonal()
        inverse = dtrtri(np.linalg.cholesky(normal), lower=True)[0] if len(normal) else normal
        return products, inverse, inverse @ self.projected[columns]

    def score(self, chosen: Selection) -> float:
        _, inverse, explained = self._factorised(chosen)
        fit = self.energy - explained @ explained - 2 * np.log(np.diag(inverse)).sum()
        return fit + self.groups.cost[list(chosen)].sum()

    def additions(self, chosen: Selection, pool: np.ndarray) -> np.ndarray:
        """The change in score from adding each group of `pool`."""
        groups = self.groups
        products, inverse, explained = self._factorised(chosen)
        columns = groups.columns[pool]
        cross = (inverse @ products[:, columns.ravel()]).T.reshape(len(pool), 3, -1)
        own, left = self.own[pool] - cross @ cross.mT, self.projected[columns] - cross @ explained
        change, weights = _block_terms(own, left)
        moves = groups.slope_weight * np.abs(weights[1:]).max(axis=0)
        taken = np.bincount(groups.slot[list(chosen)], minlength=len(groups.room))
        allowed = (taken < groups.room)[groups.slot[pool]] & ~np.isin(pool, list(chosen))
        allowed &= moves <= LONGEST_MOVE * np.abs(left[:, 0]) / np.maximum(own[:, 0, 0], 1)
        return np.where(allowed, change + groups.cost[pool], np.inf)

    def removals(self, chosen: Selection) -> np.ndarray:
        """The change in score from dropping each group, in sorted order."""
        _, inverse, explained = self._factorised(chosen)
        real = self.groups.columns[sorted(chosen)] >= 0
        index = np.where(real, np.cumsum(real).reshape(real.shape) - 1, -1)
        rows = np.vstack([inverse.T, np.zeros(len(inverse))])[index]
        covariance = rows @ rows.mT + np.eye(3) * ~real[:, None]
        weights = rows @ explained
        change, solved = _block_terms(covariance, weights, least=1e-300)
        return change + 2 * np.sum(solved * weights.T, axis=0) - self.groups.cost[sorted(chosen)]

    def descend(self, chosen: Selection, pool: np.ndarray, swaps: bool = True) -> Selection:
        best = self.score(chosen)
        while True:
            for trial in self._moves(chosen, pool, swaps):
                if (score := self.score(trial)) < best - 1e-3:
                    chosen, best = trial, score
                    break
            else:
                return chosen

    def _moves(self, chosen: Selection, pool: np.ndarray, swaps: bool) -> Iterable[Selection]:
        """The most promising drop, addition and swap, each computed only if it is needed."""
        members = sorted(chosen)
        drops = self.removals(chosen) if chosen else np.zeros(0)
        taken = np.bincount(self.groups.slot[members], minlength=len(self.groups.room))
        if chosen and drops.min() < 0:
            yield chosen - {members[drops.argmin()]}
        if (adds := self.additions(chosen, pool)).min() < 0:
            yield chosen | {int(pool[adds.argmin()])}
        if swaps and (taken <= self.groups.room).all():
            for member, drop in zip(members, drops, strict=True):
                adds = self.additions(chosen - {member}, pool)
                if drop + adds.min() < -1e-3:
                    yield chosen - {member} | {int(pool[adds.argmin()])}

    def trimmed(self, chosen: Selection) -> Selection:
        """Drop the least useful groups until the rest have room."""
        while True:
            members = sorted(chosen)
            slots = self.groups.slot[members]
            crowded = (np.bincount(slots, minlength=len(self.groups.room)) > self.groups.room)[
                slots
            ]
            if not crowded.any():
                return chosen
            chosen -= {members[np.where(crowded, self.removals(chosen), np.inf).argmin()]}

    def beam(self, start: Selection, pool: np.ndarray, width: int, depth: int) -> list[Selection]:
        """Add `depth` groups in turn, keeping the best `width` selections. The best comes first."""
        leaders = {start: 0.0}
        for _ in range(depth):
            grown = {}
            for chosen, score in leaders.items():
                changes = self.additions(chosen, pool)
                for k in np.argsort(changes)[:width]:
                    grown[chosen | {int(pool[k])}] = score + changes[k]
            leaders = dict(sorted(grown.items(), key=lambda item: item[1])[:width])
        return list(leaders)

    def best_of(
        self, starts: Sequence[Selection], pool: np.ndarray, polished: int = 3
    ) -> Selection:
        """Descend from every start, and try swaps on the best few."""
        self.prefetch(frozenset().union(*starts))
        rough = {self.descend(self.trimmed(start), pool, swaps=False) for start in set(starts)}
        leaders = sorted(rough, key=self.score)[:polished]
        return min((self.descend(leader, pool) for leader in leaders), key=self.score)


def _block_terms(
    matrix: np.ndarray, rhs: np.ndarray, least: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """`log det M - rᵀ M⁻¹ r` and `M⁻¹ r` for a stack of 3 x 3 systems, by elimination.

    Pivots are known to be at least `least`, whatever rounding has done to them.
    """
    (a, b, c), (_, d, e), (_, _, f) = matrix.transpose(1, 2, 0)
    r0, r1, r2 = rhs.T
    a = np.maximum(a, least)
    d, e, r1 = np.maximum(d - b * b / a, least), e - b * c / a, r1 - b * r0 / a
    f, r2 = np.maximum(f - c * c / a - e * e / d, least), r2 - c * r0 / a - e * r1 / d
    w2 = r2 / f
    w1 = (r1 - e * w2) / d
    terms = np.log(a) + np.log(d) + np.log(f) - r0**2 / a - r1**2 / d - r2**2 / f
    return terms, np.array([(r0 - b * w1 - c * w2) / a, w1, w2])
