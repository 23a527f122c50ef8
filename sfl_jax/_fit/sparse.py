"""The candidate made of a few symbolic terms."""

import functools

import numpy as np

from .._numerics.trees import replace
from .candidate import Candidate
from .parts import Part
from .prior import Prior
from .selection import Selected, select
from .shapes import with_final_shapes, with_moved_shapes
from .tuning import noise_from_shares, noise_shares

# The search pretends that the noise is at least this share of the spread, round by round. On
# cleaner data, any shape with slightly wrong parameters would lose to a crowd of monomials.
_SEARCH_NOISE = (1e-2, 1e-3, 1e-4, 1e-4)
# Terms that leave less noise than this are the whole equation.
_EXACT = 1e-6


def sparse_candidate(
    smooth: Candidate, prior: Prior, earlier: Candidate | None = None
) -> Candidate:
    """Alternately select terms, and refine the states and noise under them.

    `earlier` is a sparse model from a rougher start, which this one must beat.
    """
    start = smooth
    if prior.is_default:
        start = smooth.with_hyper(kernel=prior.with_gate(smooth.hyper.kernel, 0.0))
        start = replace(start, part=Part.TERMS)

    # Plain terms first: they are robust to a poor start, and often all that is needed.
    selected = select(start, prior, None, _SEARCH_NOISE[0], shapes=False)
    assert selected is not None
    best = plain = _tried(start, prior, selected)
    for level in _SEARCH_NOISE:
        about = best if best.score < (smooth.score if prior.units is None else np.inf) else start
        done = best is plain and best.noise_share < _EXACT
        selected = select(about, prior, prior.terms_of(best.hyper.kernel), level, shapes=not done)
        trial = best if selected is None else _tried(about, prior, selected)
        if trial.score < best.score:
            best = trial
        elif about.noise_share > level / 3 or best.noise_share < _EXACT:
            break  # A lower level would find nothing new.
    if earlier is None or not np.isfinite(earlier.score):
        return best
    moved = earlier.on(smooth.layout, smooth.sample_distrust).averaging()
    return min(best, refined(moved, prior), key=lambda candidate: candidate.score)


def with_finer_nodes(sparse: Candidate, prior: Prior, most_nodes: int | None) -> Candidate:
    """On nodes placed for this model, if its noise is so low that truncation may count."""
    if (finer := sparse.regridded(most_nodes)) is sparse:
        return sparse
    finer = refined(finer, prior)
    return finer if np.isfinite(finer.score) else sparse


def _tried(about: Candidate, prior: Prior, selected: Selected) -> Candidate:
    trial = about.with_hyper(kernel=prior.with_terms(about.hyper.kernel, selected.terms))
    if about.space.noise_offset is not None and about.noise_share < _SEARCH_NOISE[-1]:
        # Start where wrong terms would leave the noise: it falls quickly if they are right.
        shares = noise_shares(about.hyper.noise, about.layout.recording)
        shares[:2] = np.maximum(shares[:2], _SEARCH_NOISE[-1] / 10)
        trial = trial.with_hyper(noise=noise_from_shares(shares, about.layout.recording))
    return refined(replace(trial, terms_cost=selected.cost / 2), prior)


def refined(trial: Candidate, prior: Prior, kernel: bool = False, rounds: int = 2) -> Candidate:
    """The states, noise and parameters of shapes that suit its terms, and if asked the kernel."""
    move_shapes = functools.partial(with_moved_shapes, prior=prior)
    for _ in range(rounds):
        before = trial.settled(6, move_shapes)
        trial = before.tuned(10, kernel=kernel)
        gain = before.scored.neg_log_evidence - trial.scored.neg_log_evidence
        if abs(gain) < 15 * trial.negligible:
            break
    trial = trial.settled(4, move_shapes)
    return with_final_shapes(trial, prior)
