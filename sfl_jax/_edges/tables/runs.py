"""Which rows make up each run, and in what order."""

import numpy as np
import pandas as pd

from .columns import Table, bare, is_blank
from .values import refuse

_LABEL_NAMES = {"run", "trajectory", "traj", "trial", "experiment", "subject", "replicate"}
_REMEDY = (
    "Name the column or columns that tell runs apart with `trajectory=`. If these rows are one "
    "run, pass `merge=True`."
)


def split_runs(table: Table, ts: np.ndarray, xs: np.ndarray, merge: bool) -> list[np.ndarray]:
    """The positions of each run's rows, in order of time."""
    run = _run_numbers(table.labels)
    order = np.lexsort((ts, run))
    if not merge:
        _check_restarts(table.states.index, run, ts, order)
        _check_repeats(table.states.index[order], run[order], ts[order], xs[order])
    runs = np.split(order, np.flatnonzero(np.diff(run[order])) + 1)
    if all(len(rows) < 2 for rows in runs):
        raise ValueError("No run has more than one row. Check the table, and `trajectory=`.")
    return runs


def _run_numbers(labels: pd.DataFrame) -> np.ndarray:
    """In order of the labels, so that the order of the rows does not matter."""
    ranks = [np.zeros(len(labels), int)]
    for _, column in labels.items():
        refuse(column, is_blank(column), "names no run. Repeat the label on every row.")
        codes, names = pd.factorize(column.astype("string").str.strip(), sort=True)
        numbers = np.asarray(pd.to_numeric(np.asarray(names, object), errors="coerce"), float)
        ranks.append(numbers.argsort(kind="stable").argsort()[codes])
    return np.unique(np.stack(ranks, axis=1), axis=0, return_inverse=True)[1].ravel()


def check_unused_labels(table: Table) -> None:
    if len(table.labels.columns):
        return
    for name, column in table.unclaimed.items():
        stem = bare(str(name)).removesuffix("id").rstrip("_ ")
        if stem in _LABEL_NAMES and 1 < column.nunique() < len(column):
            raise ValueError(f"The column {name!r} seems to label several runs. {_REMEDY}")


def _check_restarts(rows: pd.Index, run: np.ndarray, ts: np.ndarray, order: np.ndarray) -> None:
    """Sorting must not weave together long stretches, each already in order: those are runs."""
    as_written = np.argsort(run, kind="stable")
    same_run, steps = np.diff(run[as_written]) == 0, np.diff(ts[as_written])
    back, forward = (same_run & step for step in (steps < 0 * steps, steps > 0 * steps))
    turns = min(back, forward, key=np.sum)  # Tables may list the newest row first.
    stretch = np.empty(len(run), int)
    stretch[as_written] = np.cumsum(np.append(0, turns | ~same_run))
    switches = np.sum((np.diff(stretch[order]) != 0) & same_run)
    # A shuffle, or a row out of place, switches about twice for each turn.
    if switches > 3 * turns.sum() + 2:
        row = rows[as_written[np.argmax(turns) + 1]]
        raise ValueError(f"Time starts again at row {row}, as if a new run began. {_REMEDY}")


def _check_repeats(rows: pd.Index, run: np.ndarray, ts: np.ndarray, xs: np.ndarray) -> None:
    measured = ~np.isnan(xs)
    again = (run[1:] == run[:-1]) & (ts[1:] == ts[:-1]) & (measured[1:] & measured[:-1]).any(axis=1)
    if again.sum() > max(1, len(ts) / 4):
        k = np.argmax(again)
        raise ValueError(
            f"Many times repeat, first in rows {rows[k]} and {rows[k + 1]}, as if runs were "
            f"interleaved. {_REMEDY}"
        )
