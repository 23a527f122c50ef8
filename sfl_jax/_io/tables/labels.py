"""The run that each row belongs to, and columns that seem to say so but were not named."""

import difflib
import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from .cells import as_text, is_blank, refuse, sampled
from .columns import Table
from .names import folded, suggests_label

REMEDY = (
    "Name the column or columns that tell runs apart with `trajectory=`. If these rows are one "
    "run, pass `merge=True`."
)
_TOTAL = r"(?i)(?:.+ )?(?:(?:sub)?totals?|sum|mean|average|avg|median|std):?"
_IS_TOTAL = "seems to mark a row of totals. Leave it out with `skip_rows={row}`."


def run_numbers(labels: pd.DataFrame, ts: np.ndarray) -> np.ndarray:
    """In order of the labels, so that the order of the rows does not matter."""
    run = np.zeros(len(labels), int)
    for _, column in labels.items():
        refuse(
            column,
            is_blank(column),
            "names no run. Repeat the label on every row, or pass `skip_rows={row}`.",
        )
        # Each Unicode form of a text is the same label.
        text = column.astype("string").str.strip().str.normalize("NFC")
        codes, names = pd.factorize(text, sort=True)
        numbers = np.asarray(pd.to_numeric(np.asarray(names, object), errors="coerce"), float)
        keys = [folded(name) if np.isnan(x) else x for name, x in zip(names, numbers, strict=True)]
        run = refined(run, numbers.argsort(kind="stable").argsort()[_respelled(codes, keys, ts)])
    return run


def run_label(labels: pd.DataFrame, rows: np.ndarray) -> str:
    """The labels of these rows, each in its most common spelling."""
    cells = (Counter(column.iloc[rows]).most_common(1)[0][0] for _, column in labels.items())
    return ", ".join(
        str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()
        for cell in cells
    )


def refined(run: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The runs, each split by `codes`, and numbered from zero."""
    return np.unique(run * (codes.max() + 1) + codes, return_inverse=True)[1]


def _respelled(codes: np.ndarray, keys: list[str | float], ts: np.ndarray) -> np.ndarray:
    """With slips such as `ctrl` for `Ctrl` corrected. Labels such as `AA` and `Aa` stay apart."""
    counts, codes, spellings = np.bincount(codes), codes.copy(), defaultdict(list)
    for code in np.argsort(-counts, kind="stable"):
        spellings[keys[code]].append(code)
    for usual, *others in spellings.values():
        for other in others:
            is_rare = counts[other] <= counts[usual] / 3
            shares_times = np.isin(ts[codes == other], ts[codes == usual]).any()
            if counts[other] == 1 or (is_rare and not shares_times):
                codes[codes == other] = usual
    return codes


def check_totals(table: Table, run: np.ndarray, xs: np.ndarray) -> None:
    """Totals under a label of their own would pass for a short run, or for the last sample."""
    sizes = np.bincount(run)
    is_short = sizes[run] <= max(1, sizes.max() / 4)
    for _, column in table.labels.loc[is_short].items():
        is_sum = np.zeros(len(column), bool)
        if sizes[run[-1]] == 1 and len(xs) > 2:  # In whatever language it is labelled.
            is_sum[-1] = np.allclose(xs[-1], np.nansum(xs[:-1], axis=0), 1e-3, 0) and xs[-1].any()
        refuse(column, is_sum | as_text(column).str.fullmatch(_TOTAL).to_numpy(bool), _IS_TOTAL)
    for _, column in table.unclaimed.items():
        last = as_text(column.iloc[-1:])
        if last.str.fullmatch(_TOTAL).all() and " " not in last.iloc[0]:
            refuse(last, column.isin(column.iloc[-1:]).sum() == 1, _IS_TOTAL)


def check_mistyped_labels(labels: pd.DataFrame, run: np.ndarray, ts: np.ndarray) -> None:
    """A row with a mistyped label would be lost to a run of its own."""
    is_alone = np.bincount(run)[run] == 1
    for _, column in labels.items():
        codes, names = pd.factorize(column)
        counts, texts = np.bincount(codes), [folded(str(name)) for name in names]
        usual = defaultdict(dict)  # By their digits: P7 is no slip for P8.
        for code in np.flatnonzero(counts > 1):
            usual[re.sub(r"\D", "", texts[code])][texts[code]] = code
        for code in codes[is_alone & (counts[codes] == 1)]:
            text, row = texts[code], codes == code
            others = usual[re.sub(r"\D", "", text)]
            for near in difflib.get_close_matches(text, others, 1, 0.51):
                fills_a_gap = not np.isin(ts[row], ts[codes == others[near]]).any()
                refuse(
                    column,
                    row & fills_a_gap,
                    f"labels one row only, and may be a slip for {str(names[others[near]])!r}. "
                    "Correct it, or leave the row out with `skip_rows={row}`.",
                )


def check_unused_labels(table: Table, run: np.ndarray) -> None:
    for name, column in table.unclaimed.items():
        if suggests_label(str(name)) and np.all(sampled(column)[0] % 1 == 0):
            parts = refined(run, pd.factorize(as_text(column))[0]).max() + 1
            if run.max() + 1 < parts < len(run):
                raise ValueError(f"The column {name!r} seems to label several runs. {REMEDY}")
