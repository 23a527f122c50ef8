"""The last check: the very model that the caller gets is rolled out along the data."""

from collections.abc import Callable

import jax
import numpy as np

from .._models import Field
from .._numerics.trees import replace
from .choice import ROLLOUT_MARGIN, Choice
from .validation import make_pieces, rollout_error

Finish = Callable[[Choice], tuple[Field, Choice]]


def verified_model(choice: Choice, finish: Finish, narrow: bool) -> Field:
    """The finished winner or, if finishing broke it, the best of the other candidates.

    Finishing solves again, on more centres or more data, so the winner's score no longer holds.
    With `narrow`, the caller has x64 off.
    """
    others = sorted(choice.errors.keys() - {choice.name}, key=choice.errors.__getitem__)
    waiting, best, least = [choice.name, *others], None, np.inf
    while waiting:
        model, finished = finish(choice._replace(name=waiting.pop(0)))
        with np.errstate(over="ignore", invalid="ignore"):
            model = model.narrowed() if narrow else model
        error = _error(model, finished)
        if ROLLOUT_MARGIN * error < least:
            report = replace(model.report, model_error=np.asarray(error, model.scale.dtype))
            best, least = replace(model, report=report), error
        hoped = max(choice.errors[name] for name in (finished.name, *waiting[:1]))
        if least <= ROLLOUT_MARGIN * hoped:
            break
    if best is None:
        raise RuntimeError(
            "No model that `fit` found is finite on the data. Check that the kernel and `known` "
            "are finite there, and that a given `noise` or `filter` is not far too small. If the "
            "numbers are beyond the range of float32, rescale the data or enable x64."
        )
    return best


def _error(model: Field, choice: Choice) -> float:
    """Infinite if the model holds a number that is not finite."""
    leaves = jax.tree.leaves((model.expansion, model.baseline, model.scale, model.remainder))
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        return np.inf
    candidate = choice.candidates[choice.name]
    return rollout_error(candidate, make_pieces(candidate.layout), model=model.widened())
