"""Which rows make up each run, and whether sorting them by time would weave runs together."""

import numpy as np
import pandas as pd

from .cells import is_blank
from .columns import Table
from .labels import REMEDY, refined


def split_runs(run: np.ndarray, ts: np.ndarray) -> list[np.ndarray]:
    """The positions of each run's rows, in order of time."""
    order = np.lexsort((ts, run))
    return np.split(order, np.flatnonzero(np.diff(run[order])) + 1)


def check_weaving(table: Table, run: np.ndarray, ts: np.ndarray, xs: np.ndarray) -> None:
    rows, measured = table.states.index, ~np.isnan(xs)
    as_written, order = np.argsort(run, kind="stable"), np.lexsort((ts, run))
    same_run = np.diff(run[order]) == 0
    back, _, forward = _directions(run, ts)
    turns = min(back, forward, key=np.sum)  # Tables may list the newest row first.
    # One state's rows may follow another's. A row with no measurement is no sign of that.
    turns = turns & _overlap((measured | ~measured.any(axis=1, keepdims=True))[as_written])
    repeats = same_run & (ts[order[1:]] == ts[order[:-1]]) & _overlap(measured[order])
    many_repeats = repeats.sum() > max(1, len(ts) / 4)

    if faults := int(turns.sum() + many_repeats * repeats.sum()):
        for name, column in table.unclaimed.items():
            if _separates_runs(column, run, ts, faults):
                raise ValueError(f"The column {name!r} seems to label several runs. {REMEDY}")

    stretch = np.empty(len(run), int)
    stretch[as_written] = np.cumsum(np.append(0, turns | ~same_run))
    # A shuffle, or a row out of place, switches between stretches about twice for each turn.
    if np.sum((np.diff(stretch[order]) != 0) & same_run) > 3 * turns.sum() + 2:
        row = rows[as_written[np.argmax(turns) + 1]]
        raise ValueError(f"Time starts again at row {row}, as if a new run began. {REMEDY}")
    if many_repeats:
        first, second = rows[order[np.argmax(repeats) :][:2]]
        raise ValueError(
            f"Many times repeat, first in rows {first} and {second}, as if runs were "
            f"interleaved. {REMEDY} If a column says what each row measures, name it in "
            "`variable=`."
        )


def _overlap(measured: np.ndarray) -> np.ndarray:
    """Whether each row and the next measure a state in common."""
    return np.asarray((measured[1:] & measured[:-1]).any(axis=1))


def _directions(run: np.ndarray, ts: np.ndarray) -> list[np.ndarray]:
    """Where time goes back, stands still and goes on, from row to row within each run."""
    order = np.argsort(run, kind="stable")
    before, after, same_run = ts[order[:-1]], ts[order[1:]], np.diff(run[order]) == 0
    return [same_run & way for way in (after < before, after == before, after > before)]


def _separates_runs(column: pd.Series, run: np.ndarray, ts: np.ndarray, faults: int) -> bool:
    """Whether a column, whatever its name, splits the rows into overlapping runs in order."""
    if is_blank(column).any():
        return False
    parts = refined(run, pd.factorize(column.map(str))[0])
    added, sizes = parts.max() - run.max(), np.bincount(parts)
    back, still, forward = (way.sum() for way in _directions(parts, ts))
    # Short parts would be in order by chance.
    are_long = back + forward >= max(4, len(ts) / 2) and np.sum(sizes > 1) > run.max() + 1
    in_order = min(back, forward) == 0 and still <= len(ts) / 10
    overlap = np.count_nonzero(np.diff(parts[np.lexsort((ts, run))])) > parts.max()
    return bool(are_long and in_order and overlap and faults >= added / 2)
