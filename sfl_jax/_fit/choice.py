"""Which candidates `fit` tries, and how it chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .candidate import Candidate
from .prior import Prior
from .smooth import first_pass, smooth_candidate
from .sparse import sparse_candidate
from .validation import make_pieces, rollout_error

# A candidate whose squared rollout error is this many times the best one's is out.
_ROLLOUT_RATIO = 2.0
# Nats per output. The smooth kernel's evidence is a maximum over its hyperparameters, where the
# sparse model's is an average.
_TUNING_COST = 2.0


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]
    errors: dict[str, float]
    horizon: float
    held_out: bool


def best_candidate(
    start: Candidate, prior: Prior, hidden: int, may_regrid: bool, announce: Callable[[str], Any]
) -> Choice:
    candidates = {"first pass": first_pass(start)}
    if not np.isfinite(candidates["first pass"].score):
        raise RuntimeError(
            "The first factorisation of `fit` failed. Check that the kernel and `known` are "
            "finite and smooth on the data, and that a given `noise` is not far too small."
        )
    announce("Refining")
    smooth = candidates["smooth"] = smooth_candidate(candidates["first pass"], may_regrid)
    if prior.library is not None and np.isfinite(smooth.score):
        announce("Selecting terms")
        candidates["sparse"] = sparse_candidate(smooth, prior)
    announce("Validating")
    pieces = make_pieces(smooth.layout)
    first = candidates["first pass"].on(smooth.layout)
    candidates["first pass"] = first.changed(distrust=smooth.estimate.distrust)
    errors = {name: rollout_error(candidate, pieces) for name, candidate in candidates.items()}
    limit = min(np.sqrt(_ROLLOUT_RATIO) * min(errors.values()), errors["first pass"])
    eligible = [name for name in candidates if errors[name] <= limit]
    # The first pass ignores the Jacobian, so its evidence is not comparable.
    scores = {name: candidate.score for name, candidate in candidates.items()}
    scores["smooth"] += _TUNING_COST * (1 + len(prior.amplitude))
    name = min(eligible, key=lambda name: (name == "first pass", scores[name]))
    return Choice(name, candidates, errors, pieces.horizon, False)
