"""Which candidates `fit` tries, and how it chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._judging.assessment import whiteness
from .._judging.replay import Replay
from .._laws import Coded
from .._models.following import Learned, habits_from
from .._models.report import UNEXPLAINED
from .._numerics.trees import replace
from .candidate import Candidate
from .contest import Contest, Entry, held_out_samples, winner
from .contracting import contracting_candidates, solved_afresh, training_layout
from .kernel_model import polished, rough_candidates
from .prior import Prior
from .sparse_model import sparse_candidate, with_finer_nodes
from .tuning import noise_shares
from .validation import make_pieces, predictable_pieces, replayed, rollout_error, stretches

# A candidate whose rollout error is this many times the best one's is out.
ROLLOUT_MARGIN = 2**0.5
# Nats per output. The smooth kernel's evidence is a maximum over its hyperparameters, where the
# sparse model's is an average.
_TUNING_COST = 3.0
# A misfit below this share of the spread is not worth other candidates.
_SLIGHT_MISFIT, _MUCH_NOISE = 0.02, 0.1
LEAST_SAMPLES_TO_SPLIT = 30
# The other settings of the contracting candidate seldom beat its first by more than this factor.
_WITHIN_TUNING = 2.0
# The smooth model is left rough if the sparse one leads by this many nats with this few weights per
# output, and its process noise is negligible beside the measurements' or within truncation.
_CLEAR_LEAD = 10.0
_FEW_TERMS = 8
_PLENTY_SAMPLES = 128
_NEGLIGIBLE_PROCESS = 0.05
_TRUNCATION = 3e-4


class Choice(NamedTuple):
    """Attributes:
    entry: The winner of the contest on held-out data, if there was one.
    """

    name: str
    candidates: dict[str, Candidate]
    errors: dict[str, float]
    horizon: float
    entry: Entry | None = None

    @property
    def held_out(self) -> bool:
        return self.entry is not None


Rivals = Callable[[Contest, Choice], list[Entry]]


def best_candidate(
    start: Candidate,
    most_nodes: int | None,
    rivals: Rivals,
    announce: Callable[[str], Any],
) -> Choice:
    """By the evidence if the winner's misses are noise, and otherwise by held-out forecasts."""
    prior, equation = start.prior, start.prior.must_be_equation
    smooth, candidates = _candidates(start, most_nodes, announce)
    announce("Validating")
    errors = {name: rollout_error(one, make_pieces(one.layout)) for name, one in candidates.items()}
    if equation and "sparse" not in candidates:
        raise RuntimeError("No equation is finite on this data. Leave out `equation=True`.")
    name = "sparse" if equation else _winner(candidates, errors, prior)
    choice = Choice(name, candidates, errors, make_pieces(smooth.layout).horizon)
    if (
        start.layout.recording.samples.linked.sum() < LEAST_SAMPLES_TO_SPLIT
        or "smooth" not in errors
    ):
        return choice
    # A model that wins against the evidence may have done so by memorising the data.
    least = min(one.score for other, one in candidates.items() if other != "first pass")
    is_doubtful = name == "first pass" or candidates[name].score > least + _CLEAR_LEAD
    # A few noisy runs cannot show a misfit, nor can the evidence pick their terms, but one of
    # them can be held out.
    recording = smooth.layout.recording
    is_unsure = len(recording.guess) < _PLENTY_SAMPLES and recording.runs[-1] >= 2
    is_inexact = _misfit(candidates[name]) > _SLIGHT_MISFIT or errors[name] > UNEXPLAINED
    has_misfit = is_inexact or (is_unsure and errors[name] > _MUCH_NOISE)
    if not (has_misfit or (is_doubtful and not equation)):
        return choice

    contest = Contest.of(smooth.layout.recording)
    trials = [(name, one) for name, one in candidates.items() if name == "sparse" or not equation]
    pulled = []
    if prior.no_terms is not None and not equation and (has_misfit or name == "first pass"):
        pulled = [("contracting", one) for one in contracting_candidates(smooth)]
    trials += pulled[:1]
    entries = _entries(contest, smooth, trials)
    announce("Simulating")
    others = rivals(contest, choice) if has_misfit else []
    to_beat = min((e.error for e in entries + others if e.is_equation), default=np.inf)
    if pulled and entries[-1].error < _WITHIN_TUNING * to_beat:
        trials, entries = trials + pulled[1:], entries + _entries(contest, smooth, pulled[1:])
    everyone = entries + others
    best = winner(everyone)
    if best.name == name and not is_inexact:  # Its own estimate knows the noise, and all the data.
        best = best._replace(finish=None)
    errors = {entry.name: entry.error for entry in sorted(everyone, key=lambda e: -e.error)}
    if "contracting" in errors:
        own = [
            (e, one) for e, (_, one) in zip(entries, trials, strict=True) if e.name == "contracting"
        ]
        chosen = min(own, key=lambda pair: (pair[0] is not best, pair[0].error))[1]
        candidates = candidates | {"contracting": solved_afresh(chosen)}
    horizon = float(np.median(best.replay.lead_times.max(axis=1)))
    return Choice(best.name, candidates, errors | {best.name: best.error}, horizon, best)


def _misfit(candidate: Candidate) -> float:
    """The worst RMS miss over the spread, among the columns whose misses are not noise."""
    recording, replay = (
        candidate.layout.recording,
        replayed(candidate, predictable_pieces(candidate)),
    )
    error, _, is_misfit = whiteness(
        replay, recording.spread[: recording.measured], candidate.freedom
    )
    return float(np.max(error * is_misfit))


def _entries(
    contest: Contest, smooth: Candidate, trials: list[tuple[str, Candidate]]
) -> list[Entry]:
    recording, layout = contest.recording, training_layout(smooth, contest.is_held_out)
    entries, density = [], None
    for name, candidate in trials:
        refit = solved_afresh(replace(candidate, layout=layout), refine=name != "first pass")
        given = refit.problem.dynamics.given
        learned = Learned(refit.expansion, given.baseline, given.known)
        law = Coded(None, None, recording.measured, held=(learned,))
        noise = (smooth if name in ("first pass", "contracting") else candidate).hyper.noise
        habits = habits_from(
            law, refit.centres, recording.spread, noise, recording.usual_step, np.inf
        )
        density = habits.density if density is None else density  # One for all compiles once.
        freedom = refit.freedom if np.isfinite(refit.score) else np.inf
        freedom += len(recording.spread) * len(np.unique(layout.recording.runs))
        entries.append(
            contest.entry(name, law, replace(habits, density=density), freedom, name == "sparse")
        )
    return entries


def held_out_replay(candidate: Candidate) -> Replay | None:
    """Its rollouts on a third of the data, after solving it again on the rest."""
    recording = candidate.layout.recording
    if recording.samples.linked.sum() < LEAST_SAMPLES_TO_SPLIT:
        return None
    is_held_out = held_out_samples(recording)
    refit = solved_afresh(replace(candidate, layout=training_layout(candidate, is_held_out)))
    return replayed(
        replace(candidate, expansion=refit.expansion), stretches(candidate.layout, is_held_out)
    )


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
        # A smooth model's slopes are far off where a stiff state rests, and mislead the search.
        sparse = sparse_candidate(start if start.layout.recording.decays.any() else smooth)
    if sparse is not None and _is_decisive(sparse, smooth, prior):
        sparse = with_finer_nodes(sparse, most_nodes)
    else:
        announce("Refining")
        smooth = polished(smooth, most_nodes)
        first = first if first.layout is smooth.layout else first.on(smooth.layout)
        if sparse is not None and np.isfinite(smooth.score) and not _is_hopeless(sparse, smooth):
            announce("Selecting terms")
            sparse = sparse_candidate(smooth, sparse)
    found = {"first pass": first, "smooth": smooth, "sparse": sparse}
    return smooth, {name: one for name, one in found.items() if one and np.isfinite(one.score)}


def _is_hopeless(sparse: Candidate, smooth: Candidate) -> bool:
    """If not even the smooth model can follow the data, a second search finds no equation."""
    return sparse.score > smooth.score + _CLEAR_LEAD and _misfit(smooth) > _MUCH_NOISE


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
