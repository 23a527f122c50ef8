"""Predictions beside the measurements that they were meant to match."""

from typing import NamedTuple

import numpy as np

from .._data import Trajectories
from .._shooting.batches import redundancy

# A miss counts as at most this many spreads, so that one divergence does not hide the rest.
WORST_MISS = 5.0
LEADS = 6


class Replay(NamedTuple):
    """Runs that were each simulated from their first `lead` samples, which are not scored.

    Attributes:
        repeats: How often a sample is scored on average, if the runs are overlapping windows.
    """

    data: Trajectories
    predicted: np.ndarray
    lead: np.ndarray
    repeats: float = 1.0

    @property
    def is_scored(self) -> np.ndarray:
        is_later = np.arange(self.data.xs.shape[1]) >= self.lead[:, None]
        return is_later[..., None] & ~np.isnan(self.data.xs)

    @property
    def lead_times(self) -> np.ndarray:
        """How far ahead each sample was predicted."""
        ts = np.asarray(self.data.elapsed)
        return ts - np.take_along_axis(ts, np.maximum(self.lead - 1, 0)[:, None], axis=1)

    def misses(self, spread: np.ndarray) -> np.ndarray:
        """Over the spread; zero where nothing is scored."""
        with np.errstate(all="ignore"):
            misses = np.nan_to_num((self.data.xs - self.predicted) / spread, nan=WORST_MISS)
        return np.where(self.is_scored, misses.clip(-WORST_MISS, WORST_MISS), 0)

    def independent(self, spread: np.ndarray) -> float:
        """How many independent misses would say as much as these do."""
        is_scored = self.is_scored
        return is_scored.sum() / redundancy(self.misses(spread), is_scored) / self.repeats

    def by_lead(self, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lead times that span those scored, and each output's mean square miss near each."""
        times, is_scored = self.lead_times, self.is_scored
        ahead = times[is_scored.any(axis=2) & (times > 0)]
        ahead = ahead if len(ahead) else np.ones(1)
        leads = np.geomspace(max(ahead.min(), ahead.max() / 100), ahead.max(), LEADS)
        distance = np.log(np.clip(times, leads[0], None)[..., None] / leads)
        weights = np.exp(-2 * distance**2) + 1e-9
        squares, counts = (
            np.einsum("rtl,rtk->lk", weights, each)
            for each in (self.misses(spread) ** 2, 1.0 * is_scored)
        )
        return leads, squares / np.maximum(counts, 1e-300)

    def error(self, spread: np.ndarray) -> float:
        """The RMS miss over the spread, with short and long lead times counting alike."""
        is_used = self.is_scored.any(axis=(0, 1))
        return float(np.sqrt(self.by_lead(spread)[1][:, is_used].mean())) if is_used.any() else 0.0
