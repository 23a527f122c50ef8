"""Which candidates `fit` tries, and how it chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .candidate import Candidate
from .contracting import Split, contracting_candidate
from .prior import Prior
from .smooth import first_pass, smooth_candidate
from .sparse import sparse_candidate
from .tuning import noise_shares
from .validation import make_pieces, rollout_error

# A candidate whose squared rollout error is this many times the best one's is out.
_ROLLOUT_RATIO = 2.0
# Nats per output. The smooth kernel's evidence is a maximum over its hyperparameters, where the
# sparse model's is an average.
_TUNING_COST = 2.0
# No equation fits if the best rollouts miss by this share of the spread, and by this many times
# the measurement noise.
_POOR_ROLLOUT = 0.1
_POOR_OVER_NOISE = 3.0
_LEAST_SAMPLES_TO_SPLIT = 30


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]
    errors: dict[str, float]
    horizon: float
    held_out: bool


def best_candidate(
    start: Candidate, prior: Prior, most_nodes: int | None, announce: Callable[[str], Any]
) -> Choice:
    first = first_pass(start)
    if not np.isfinite(first.score):
        raise RuntimeError(
            "The first factorisation of `fit` failed. Check that the kernel and `known` are "
            "finite and smooth on the data, and that a given `noise` is not far too small."
        )
    announce("Refining")
    smooth = smooth_candidate(first, most_nodes)
    first = first.on(smooth.layout).changed(distrust=smooth.estimate.distrust)
    candidates = {"first pass": first, "smooth": smooth}
    if prior.library is not None and np.isfinite(smooth.score):
        announce("Selecting terms")
        candidates["sparse"] = sparse_candidate(smooth, prior)
    candidates = {name: one for name, one in candidates.items() if np.isfinite(one.score)}

    announce("Validating")
    pieces = make_pieces(smooth.layout)
    errors = {name: rollout_error(candidate, pieces) for name, candidate in candidates.items()}
    if prior.is_default and "smooth" in candidates and _fits_poorly(smooth, min(errors.values())):
        split = Split.of(smooth)
        errors = {name: split.error(one) for name, one in candidates.items() if one is not first}
        errors["first pass"] = split.error(first, steps=1)
        candidates["contracting"], errors["contracting"] = contracting_candidate(
            smooth, prior, split
        )
        name = min(errors, key=errors.__getitem__)
        return Choice(name, candidates, errors, make_pieces(split.validation).horizon, True)

    limit = min(np.sqrt(_ROLLOUT_RATIO) * min(errors.values()), errors["first pass"])
    # The first pass ignores the Jacobian, so its evidence is not comparable: it is a last resort.
    handicap = {"first pass": np.inf, "smooth": _TUNING_COST * (1 + len(prior.amplitude))}
    eligible = [name for name in candidates if errors[name] <= limit]
    name = min(eligible, key=lambda name: candidates[name].score + handicap.get(name, 0))
    return Choice(name, candidates, errors, pieces.horizon, False)


def _fits_poorly(smooth: Candidate, error: float) -> bool:
    recording = smooth.layout.recording
    absolute, _, relative = noise_shares(smooth.hyper.noise, recording)[:, : recording.measured]
    noise = np.sqrt(np.mean(absolute**2 + relative**2))
    enough = recording.samples.linked.sum() >= _LEAST_SAMPLES_TO_SPLIT
    return bool(enough and error > max(_POOR_ROLLOUT, _POOR_OVER_NOISE * noise))
