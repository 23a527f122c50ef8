"""Tables that do not have one column per quantity: long form, and replicate columns."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from .cells import as_text, is_blank, refuse
from .names import bare, is_unnamed, listing, matches, position
from .options import Options

_REPLICATE = r"[._ -]*(?i:rep(?:licate)?)[._ -]*\d+"


def long_form_columns(header: list[str], options: Options) -> list[int]:
    """The column of names and the column of values, or nothing if the table is not long."""
    if options.variable or options.value:
        names = (options.variable or ["variable"]) + (options.value or ["value"])
        if not all(matches(name, header) for name in names):
            raise ValueError(
                "Name the column that says what each row measures with `variable=`, and the "
                f"column of measurements with `value=`. {listing(header)}"
            )
        return [position(name, header) for name in names]
    claimed = {k for name in options.columns for k in matches(name, header)}
    found = [k for name in ("variable", "value") for k in matches(name, header)]
    is_long = [bare(header[k]) for k in found] == ["variable", "value"]
    return found if is_long and claimed.isdisjoint(found) else []


def widened(cells: pd.DataFrame, keys: list[int], variable: int, value: int) -> pd.DataFrame:
    """One row per sample, numbered as its first, and a column added for each variable."""
    cells = cells.loc[~is_blank(cells).all(axis=1)]
    names = as_text(cells.iloc[:, variable])
    refuse(names, is_blank(names), "names no variable. Fill it in, or pass `skip_rows={row}`.")
    key = [as_text(cells.iloc[:, k]) for k in keys]
    # A variable that comes again at the same time starts another sample.
    repeat = names.groupby([*key, names]).cumcount()
    sample = cells.index.to_series().groupby([*key, repeat]).transform("first")
    values = cells.iloc[:, value].set_axis(sample)
    wide = [values.loc[(names == name).to_numpy()].rename(name) for name in names.unique()]
    first = cells.loc[sample.unique()]
    return pd.concat([first, *(column.reindex(first.index) for column in wide)], axis=1)


def replicate_names(header: list[str]) -> list[str]:
    """With one name for `OD_1` and `OD_2`, and for a heading merged over several columns."""
    stems = [re.sub(rf"(?<=.)(?:{_REPLICATE}|[._ ]\d+)$", "", name) for name in header]
    for k in range(1, len(header)):
        stems[k] = stems[k - 1] if is_unnamed(header[k]) else stems[k]
    return [stem if stems.count(stem) > 1 else old for stem, old in zip(stems, header, strict=True)]


def check_replicates(states: list[str], are_named: bool) -> None:
    """pandas reads a second `OD` as `OD.1`. States that the user named are taken as they are."""
    stems = [re.sub(rf"(?<=.){_REPLICATE}$", "", name) for name in states]
    stems = [base if (base := re.sub(r"\.\d+$", "", stem)) in states else stem for stem in stems]
    name, count = Counter(states if are_named else stems).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"Several columns match {name!r}, like replicates. Pass `replicates='runs'` if each "
            "follows its own run, or `replicates='measurements'` if all measure the same run. If "
            "they are different quantities, give each its own name and list them in `states=`."
        )


def replicate_values(names: list[str], xs: np.ndarray, share: bool) -> list[np.ndarray]:
    """The states of each replicate. With `share`, a state in one column belongs to them all."""
    groups = [[k for k, name in enumerate(names) if name == one] for one in dict.fromkeys(names)]
    count = max(map(len, groups))
    groups = [group * count if share and len(group) == 1 else group for group in groups]
    padded = np.column_stack([xs, np.full(len(xs), np.nan)])
    return [padded[:, [g[k] if k < len(g) else -1 for g in groups]] for k in range(count)]
