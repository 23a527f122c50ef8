"""The lines of the report that say how sure each selected term is."""

from collections.abc import Sequence

import numpy as np

from ..._kernels import DerivedTerms
from ..._symbolic import as_text, name

_CERTAIN = 0.95


def certainty(terms: DerivedTerms, labels: Sequence[str], coordinates: Sequence[str]) -> str:
    """One line for each output whose rivals were compared."""
    variables, lines = list(map(name, coordinates)), []
    for output, label in enumerate(labels):
        groups: dict[str, list[str]] = {"certain": [], "uncertain": [], "runners-up": []}
        chances, weights = (np.asarray(x)[output] for x in (terms.probabilities, terms.weights))
        for named, p, weight in zip(terms.names(variables, output), chances, weights, strict=False):
            if named is not None and p > 0:
                kind = "runners-up" if not weight else "certain" if p >= _CERTAIN else "uncertain"
                groups[kind].append(as_text(named[1]) + f" ({p:.0%})" * (kind != "certain"))
        if parts := [f"{kind.capitalize()}: {', '.join(x)}." for kind, x in groups.items() if x]:
            lines.append(" ".join([f"Terms of {label}.", *parts]))
    return "\n".join(lines)
