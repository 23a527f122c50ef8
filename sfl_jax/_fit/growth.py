"""The winner's larger basis. The search uses a small one, since cost grows with its square."""

import numpy as np

from .._numerics.trees import replace
from .candidate import Candidate, pick_centres
from .choice import Choice
from .prior import Prior
from .shape_fitting import with_final_parameters
from .sparse_model import refined
from .validation import make_pieces, rollout_error

_GROWTH = 2
_LEAST_SAMPLES_PER_CENTRE = 2
# A basis limits the model if the data determines more than this share of its weights.
_SATURATED = 0.5


def final_rank(prior: Prior, samples: int) -> int:
    """From shapes alone, so that models of one data shape have one structure."""
    grown = _GROWTH * prior.rank
    return grown if samples >= _LEAST_SAMPLES_PER_CENTRE * grown else prior.rank


def with_rank(choice: Choice, rank: int, is_last: bool) -> Choice:
    """Tuned again if the small basis held it back. Unless it `is_last`, a solve follows anyway."""
    best = choice.candidates[choice.name]
    centres, kernel = best.centres, best.hyper.kernel
    if rank == len(centres):
        return choice
    if kernel.is_finite(centres.x.shape[1], centres.u.shape[1]):  # The centres are idle.
        centres = pick_centres(*best.layout.nodes(best.states), rank, kernel)
        expansion = replace(best.expansion, centres=centres)
        return _with_best(choice, replace(best.with_dynamics(centres=centres), expansion=expansion))
    is_saturated = best.freedom > _SATURATED * np.prod(best.posterior.precision.shape[:2])
    if is_saturated and not choice.held_out and choice.name != "first pass":
        retuned = refined(best.recentred(rank), kernel=True)
        error = rollout_error(retuned, make_pieces(retuned.layout))
        if np.isfinite(retuned.score) and error <= choice.errors[choice.name]:
            return _with_best(choice, retuned)._replace(errors=choice.errors | {choice.name: error})
    if not is_last:
        return choice
    if choice.name == "first pass":  # Refining it would make it the model that it beat.
        grown = best.unlearned().recentred(rank)
    else:
        grown = with_final_parameters(best.recentred(rank).settled(4))
    return _with_best(choice, grown) if np.isfinite(grown.score) else choice


def _with_best(choice: Choice, best: Candidate) -> Choice:
    return choice._replace(candidates=choice.candidates | {choice.name: best})
