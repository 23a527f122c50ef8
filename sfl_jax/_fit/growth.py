"""The winner's larger basis. The search uses a small one, since cost grows with its square."""

import numpy as np

from .._numerics.trees import replace
from .candidate import Candidate
from .choice import Choice
from .parts import Part
from .prior import Prior
from .sparse import refined
from .validation import make_pieces, rollout_error

_GROWTH = 2
_LEAST_SAMPLES_PER_CENTRE = 2
# A basis limits the model if the data determines more than this share of its weights.
_SATURATED = 0.5


def final_rank(prior: Prior, samples: int) -> int:
    """From shapes alone, so that models of one data shape have one structure."""
    grown = _GROWTH * prior.rank
    return grown if samples >= _LEAST_SAMPLES_PER_CENTRE * grown else prior.rank


def with_rank(choice: Choice, prior: Prior, rank: int, is_last: bool) -> Choice:
    """Tuned again if the small basis held it back. Unless it `is_last`, a solve follows anyway."""
    best = choice.candidates[choice.name]
    centres = best.estimate.centres
    if rank == len(centres):
        return choice
    channels = centres.x.shape[1], centres.u.shape[1]
    if best.part is Part.TERMS or best.hyper.kernel.is_finite(*channels):
        return _with_best(choice, _with_idle_centres(best, rank)) if is_last else choice
    is_saturated = best.freedom > _SATURATED * np.prod(best.scored.posterior.precision.shape[:2])
    if is_saturated and not choice.held_out and choice.name != "first pass":
        retuned = refined(best.recentred(rank), prior, kernel=True)
        error = rollout_error(retuned, make_pieces(retuned.layout))
        if np.isfinite(retuned.score) and error <= choice.errors[choice.name]:
            return _with_best(choice, retuned)._replace(errors=choice.errors | {choice.name: error})
    if not is_last:
        return choice
    if choice.name == "first pass":  # Refining it would make it the model that it beat.
        grown = best.unlearned().recentred(rank).settled(1)
    else:
        grown = refined(best.recentred(rank), prior, rounds=0)
    return _with_best(choice, grown) if np.isfinite(grown.score) else choice


def _with_best(choice: Choice, best: Candidate) -> Choice:
    return choice._replace(candidates=choice.candidates | {choice.name: best})


def _with_idle_centres(best: Candidate, rank: int) -> Candidate:
    """The same field, which does not depend on its centres."""
    grown, expansion = best.recentred(rank), best.estimate.expansion
    size = best.part.of(expansion.kernel).feature_shapes(expansion.centres).values.shape[-1]
    own = np.asarray(expansion.coefficients)[:, -size:]
    expansion = replace(expansion, centres=grown.estimate.centres, coefficients=own)
    return grown.changed(expansion=best.part.in_whole(expansion, expansion.kernel))
