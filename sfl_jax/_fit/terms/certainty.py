"""The lines of the report that say how sure each selected term is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..._kernels import DerivedTerms
from ..._symbolic import as_text, name
from .rivals import CERTAIN


def certainty(terms: DerivedTerms, labels: Sequence[str], coordinates: Sequence[str]) -> str:
    """One line for each output whose rivals were compared."""
    variables, lines = list(map(name, coordinates)), []
    for output, label in enumerate(labels):
        groups: dict[str, list[str]] = {"certain": [], "uncertain": [], "runners-up": []}
        chances, weights = (np.asarray(x)[output] for x in (terms.probabilities, terms.weights))
        names, total = terms.names(variables, output), defaultdict[str, float](float)
        texts = [as_text(each[1]) for each in names[: len(chances)] if each]
        for text, p in zip(texts, chances, strict=True):  # Two forms may print alike.
            total[text] += p
        chosen = {text for text, weight in zip(texts, weights, strict=False) if weight}
        for text, p in filter(lambda pair: pair[1] > 0, total.items()):
            kind = "certain" if p >= CERTAIN else "uncertain"
            kind = kind if text in chosen else "runners-up"
            groups[kind].append(text + f" ({min(p, 1):.0%})" * (kind != "certain"))
        if parts := [f"{kind.capitalize()}: {', '.join(x)}." for kind, x in groups.items() if x]:
            lines.append(" ".join([f"Terms of {label}.", *parts]))
    return "\n".join(lines)
