"""Which candidates `fit` tries, and how it chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .candidate import Candidate
from .contracting import Split, contracting_candidate
from .kernel_model import polished, rough_candidates
from .prior import Prior
from .sparse_model import sparse_candidate, with_finer_nodes
from .tuning import noise_shares
from .validation import make_pieces, rollout_error

# A candidate whose rollout error is this many times the best one's is out.
ROLLOUT_MARGIN = 2**0.5
# Nats per output. The smooth kernel's evidence is a maximum over its hyperparameters, where the
# sparse model's is an average.
_TUNING_COST = 3.0
# No equation fits if the best rollouts miss by this share of the spread, and by this many times
# the measurement noise.
_POOR_ROLLOUT = 0.1
_POOR_OVER_NOISE = 3.0
_LEAST_SAMPLES_TO_SPLIT = 30
# The smooth model is left rough if the sparse one leads by this many nats with this few weights per
# output, and its process noise is negligible beside the measurements' or within truncation.
_CLEAR_LEAD = 10.0
_FEW_TERMS = 8
_PLENTY_SAMPLES = 128
_NEGLIGIBLE_PROCESS = 0.05
_TRUNCATION = 3e-4


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]
    errors: dict[str, float]
    horizon: float
    held_out: bool


def best_candidate(
    start: Candidate, most_nodes: int | None, announce: Callable[[str], Any]
) -> Choice:
    prior = start.prior
    smooth, candidates = _candidates(start, most_nodes, announce)
    announce("Validating")
    errors = {name: rollout_error(one, make_pieces(one.layout)) for name, one in candidates.items()}
    name = _winner(candidates, errors, prior)
    poor = _fits_poorly(smooth, errors[name])
    unreliable = poor or name == "first pass"
    # A model that wins against the evidence may have done so by memorising the data.
    scores = [one.score for other, one in candidates.items() if other != "first pass"]
    doubtful = unreliable or candidates[name].score > min(scores, default=np.inf) + _CLEAR_LEAD
    enough = start.layout.recording.samples.linked.sum() >= _LEAST_SAMPLES_TO_SPLIT
    if not (doubtful and enough and "smooth" in candidates):
        return Choice(name, candidates, errors, make_pieces(smooth.layout).horizon, False)

    split = Split.of(smooth)
    errors = {name: split.error(one, name != "first pass") for name, one in candidates.items()}
    if prior.no_terms is not None and unreliable:
        candidates["contracting"], errors["contracting"] = contracting_candidate(smooth, split)
    if poor and min(errors.values()) > smooth.noise_share:
        # Where no equation fits, the evidence rewards one-step prediction, and such models drift.
        name = min(errors, key=errors.__getitem__)
    else:  # Errors below the noise, as on a stretch at rest, tell nothing apart.
        floored = {name: max(error, smooth.noise_share) for name, error in errors.items()}
        name = _winner(candidates, floored, prior)
    return Choice(name, candidates, errors, split.pieces.horizon, True)


def _candidates(
    start: Candidate, most_nodes: int | None, announce: Callable[[str], Any]
) -> tuple[Candidate, dict[str, Candidate]]:
    """The smooth model, and by name all models that could be solved."""
    announce("Refining")
    prior = start.prior
    first, smooth = rough_candidates(start)
    sparse = None
    if prior.library is not None and np.isfinite(smooth.score):
        announce("Selecting terms")
        sparse = sparse_candidate(smooth)
    if sparse is not None and _is_decisive(sparse, smooth, prior):
        sparse = with_finer_nodes(sparse, most_nodes)
    else:
        announce("Refining")
        smooth = polished(smooth, most_nodes)
        first = first if first.layout is smooth.layout else first.on(smooth.layout)
        if sparse is not None and np.isfinite(smooth.score):
            announce("Selecting terms")
            sparse = sparse_candidate(smooth, sparse)
    found = {"first pass": first, "smooth": smooth, "sparse": sparse}
    return smooth, {name: one for name, one in found.items() if one and np.isfinite(one.score)}


def _is_decisive(sparse: Candidate, rough: Candidate, prior: Prior) -> bool:
    """Whether a few terms explain the data so well that no smooth model could do better."""
    is_scarce = len(rough.layout.recording.guess) < _PLENTY_SAMPLES
    if is_scarce or not sparse.score < rough.score - _CLEAR_LEAD:
        return False
    few = sparse.freedom < min(_FEW_TERMS * len(prior.amplitude), rough.freedom / 2)
    absolute, process, relative = noise_shares(sparse.hyper.noise, sparse.layout.recording)
    unexplained = np.maximum(_NEGLIGIBLE_PROCESS * np.hypot(absolute, relative), _TRUNCATION)
    # Equations that are not coupled put part of the other states' noise down to the process.
    return few and (prior.units is not None or bool(np.all(process < unexplained)))


def _winner(candidates: dict[str, Candidate], errors: dict[str, float], prior: Prior) -> str:
    """Rollouts rule candidates out, and the evidence ranks the rest."""
    limit = min(ROLLOUT_MARGIN * min(errors.values()), errors["first pass"])
    # The first pass ignores the Jacobian, so its evidence is not comparable: it is a last resort.
    handicap = {"first pass": np.inf, "smooth": _TUNING_COST * (1 + len(prior.amplitude))}
    eligible = [name for name in candidates if errors[name] <= limit]
    return min(eligible, key=lambda name: candidates[name].score + handicap.get(name, 0))


def _fits_poorly(smooth: Candidate, error: float) -> bool:
    recording = smooth.layout.recording
    absolute, _, relative = noise_shares(smooth.hyper.noise, recording)[:, : recording.measured]
    noise = np.sqrt(np.mean(absolute**2 + relative**2))
    return bool(error > max(_POOR_ROLLOUT, _POOR_OVER_NOISE * noise))
