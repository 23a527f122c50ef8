"""Predictions that need no model: the mean, the last value, and a linear autoregression."""

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .._data import Trajectories
from .._numerics.trees import Stored

NAMES = ("mean", "last value", "linear")
_LAGS = 3
_ROWS_PER_WEIGHT, _MOST_ROWS, _MOST_RUNS = 5, 20_000, 200
_FARTHEST = 10.0


class Baselines(eqx.Module):
    """Attributes:
    centre: Of the outputs and then the inputs, as `spread` is.
    weights: Of each scaled output on one, on the next inputs, and on the last few rows.
    step: Between the rows of the autoregression.
    """

    centre: Float[Stored, " columns"]
    spread: Float[Stored, " columns"]
    weights: Float[Stored, "k regressors"]
    step: Float[Stored, ""]

    @classmethod
    def of(cls, data: Trajectories) -> "Baselines":
        present, outputs = np.asarray(data.present), data.xs.shape[-1]
        table = np.ma.masked_invalid(_table(data)[present])
        centre, spread = np.ma.filled(table.mean(axis=0), 0), np.ma.filled(table.std(axis=0), 0)
        spread = np.where(spread > 1e-12 * np.abs(centre), spread, np.abs(centre) + (centre == 0))
        steps = np.diff(np.asarray(data.elapsed, float))[present[:, 1:] & present[:, :-1]]
        steps = steps[steps > 0]
        step = max(np.median(steps), steps.mean() / 4) if len(steps) else 1.0
        width = 1 + len(centre) - outputs + _LAGS * len(centre)
        blank = cls(centre, spread, np.zeros((outputs, width)), np.asarray(step))
        rows = [blank._resampled(data, k)[1][:_MOST_ROWS] for k in range(len(data))[:_MOST_RUNS]]
        regressors = np.vstack([_regressors(z, outputs, np.arange(1, len(z))) for z in rows])
        targets = np.vstack([z[1:, :outputs] for z in rows])
        some = slice(None, None, len(targets) // _MOST_ROWS + 1)
        lags = int(np.clip(len(targets) // (_ROWS_PER_WEIGHT * len(centre)), 1, _LAGS))
        used = regressors[some, : width - (_LAGS - lags) * len(centre)]
        normal = used.T @ used + (1e-8 * len(used) + 1e-8) * np.eye(used.shape[1])
        blank.weights[:, : used.shape[1]] = np.linalg.solve(normal, used.T @ targets[some]).T
        return blank

    def _resampled(self, data: Trajectories, run: int, anchor: int = 0) -> tuple[np.ndarray, ...]:
        """Even times through the sample `anchor`, and the scaled columns there."""
        present = np.asarray(data.present[run])
        ts, table = np.asarray(data.elapsed[run], float)[present], _table(data, run)[present]
        table = (table - self.centre) / self.spread
        ts = ts if len(ts) else np.zeros(1)
        step = max(float(self.step), (ts[-1] - ts[0]) / (64 * len(ts)))
        back, ahead = (ts[anchor] - ts[0]) / step + 1e-6, (ts[-1] - ts[anchor]) / step - 1e-6
        grid = ts[anchor] + step * np.arange(-np.floor(back), np.ceil(ahead) + 1)
        columns = [
            np.interp(grid, ts[column == column], column[column == column])
            if np.isfinite(column).any()
            else 0 * grid
            for column in table.T
        ]
        return grid, np.stack(columns, axis=1), ts

    def predict(self, data: Trajectories, lead: np.ndarray) -> np.ndarray:
        """For each of `NAMES`, an array like `data.xs`. The runs have their samples first."""
        (runs, length, outputs), found = data.xs.shape, np.zeros((3, *data.xs.shape))
        given = np.where((np.arange(length) < lead[:, None])[..., None], data.xs, np.nan)
        latest = np.where(given == given, np.arange(length)[:, None], 0).max(axis=1)
        last = np.take_along_axis(given, latest[:, None], axis=1)
        found[1] = np.nan_to_num((last - self.centre[:outputs]) / self.spread[:outputs])
        known = eqx.tree_at(lambda data: data.xs, data, given)
        lead = np.minimum(lead, np.sum(data.present, axis=1))
        parts = [self._resampled(known, run, max(lead[run] - 1, 0)) for run in range(runs)]
        starts = [
            np.searchsorted(g, ts[max(n - 1, 0)]) for (g, _, ts), n in zip(parts, lead, strict=True)
        ]
        longest = max(len(z) - int(start) for (_, z, _), start in zip(parts, starts, strict=True))
        rows = np.arange(1 - _LAGS, longest)
        z = np.stack(
            [
                z[np.clip(s + rows, 0, len(z) - 1)]
                for (_, z, _), s in zip(parts, starts, strict=True)
            ],
            1,
        )
        weights, inputs = np.asarray(self.weights, float), z.shape[2] - outputs
        forced = weights[:, 0] + z[..., outputs:] @ weights[:, 1 : 1 + inputs].T
        memory = weights[:, 1 + inputs :].reshape(outputs, _LAGS, -1)[:, ::-1]
        for k in range(_LAGS, len(z)):
            z[k, :, :outputs] = forced[k] + np.einsum("olc,lrc->ro", memory, z[k - _LAGS : k])
            z[k].clip(-_FARTHEST, _FARTHEST, out=z[k])
        for run, ((grid, _, ts), start) in enumerate(zip(parts, starts, strict=True)):
            for k, column in enumerate(z[_LAGS - 1 :, run, :outputs].T):
                found[2, run, : len(ts), k] = np.interp(
                    ts, grid[start:], column[: len(grid) - start]
                )
        return self.centre[:outputs] + self.spread[:outputs] * found


def _table(data: Trajectories, run: int | slice = slice(None)) -> np.ndarray:
    parts = (data.xs,) if data.us is None else (data.xs, data.us)
    return np.concatenate([np.asarray(part[run], float) for part in parts], axis=-1)


def _regressors(z: np.ndarray, outputs: int, rows: np.ndarray) -> np.ndarray:
    earlier = [z[np.maximum(rows - lag, 0)] for lag in range(1, _LAGS + 1)]
    return np.hstack([np.ones((len(rows), 1)), z[rows, outputs:], *earlier])
