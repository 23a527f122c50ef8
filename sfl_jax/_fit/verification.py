"""The last check: the very model that the caller gets is rolled out along the data."""

from collections.abc import Callable

import jax
import numpy as np

from .._data import Trajectories
from .._judging.assessment import Assessment, Doubt, assess
from .._models import Field
from .._numerics.trees import as_dtype, replace
from .choice import ROLLOUT_MARGIN, Choice, held_out_replay
from .contest import kept_in
from .validation import make_pieces, predictable_pieces, replayed, rollout_error

Finish = Callable[[Choice], tuple[Field, Choice]]


def verified_model(choice: Choice, finish: Finish, data: Trajectories, narrow: bool) -> Field:
    """The finished winner or, if finishing broke it, the best of the other candidates.

    Finishing solves again, on more centres or more data, so the winner's score no longer holds.
    With `narrow`, the caller has x64 off.
    """
    others = sorted(
        choice.errors.keys() & choice.candidates.keys() - {choice.name},
        key=choice.errors.__getitem__,
    )
    waiting, best, least = [choice.name, *others], None, np.inf
    while waiting:
        model, finished = finish(choice._replace(name=waiting.pop(0)))
        with np.errstate(over="ignore", invalid="ignore"):
            model = model.narrowed() if narrow else model
        error = _error(model, finished)
        if ROLLOUT_MARGIN * error < least:
            best, least = (model, finished), error
        hoped = max(choice.errors[name] for name in (finished.name, *waiting[:1]))
        if least <= ROLLOUT_MARGIN * hoped:
            break
    if best is None:
        raise RuntimeError(
            "No model that `fit` found is finite on the data. Check that the kernel and `known` "
            "are finite there, and that a given `noise` or `filter` is not far too small. If the "
            "numbers are beyond the range of float32, rescale the data or enable x64."
        )
    model, finished = best
    assessment = _assessment(model, finished, data)
    figures = as_dtype(
        {"model_error": np.asarray(least), "assessment": assessment}, model.scale.dtype
    )
    return replace(model, report=replace(model.report, **figures))


def _assessment(model: Field, choice: Choice, data: Trajectories) -> Assessment:
    candidate = choice.candidates[choice.name]
    training = replayed(candidate, predictable_pieces(candidate), model.widened())
    held_out = None
    if choice.entry is not None and choice.entry.name == choice.name:
        held_out = choice.entry.replay
    elif choice.name != "sparse":  # A kernel can follow any one path.
        held_out = held_out_replay(candidate)
    freedom = candidate.freedom + len(model.scale) * len(data)
    is_unchecked = held_out is None and choice.name != "sparse"
    trained_on = None if held_out is None else kept_in(candidate.layout.recording)
    return assess(data, training, held_out, freedom, [Doubt.FEW] * is_unchecked, trained_on)


def _error(model: Field, choice: Choice) -> float:
    """Infinite if the model holds a number that is not finite."""
    leaves = jax.tree.leaves((model.expansion, model.baseline, model.scale, model.remainder))
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        return np.inf
    candidate = choice.candidates[choice.name]
    return rollout_error(candidate, make_pieces(candidate.layout), model=model.widened())
