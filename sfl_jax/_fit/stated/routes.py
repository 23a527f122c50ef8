"""The three ways to state a model: as text, as code, or as code beside a learned part."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._judging.assessment import Doubt
from ..._models import Baseline, Field
from ..._models.following import Learned
from ..._numerics.trees import as_dtype, replace
from ..._shooting.law import values_of
from ..._symbolic import ODE
from ..._symbolic.ode import MOST_PARAMETERS
from ..finish import state_names
from ..intervals import intervals
from ..law_model import estimate_of, fitted_law
from ..polishing import Fit
from ..request import Request
from .estimation import best_fit, finished, misfit, nudged_fit
from .grey_box import extended, widened
from .posing import count_states, pose_code, pose_text

# A `known` with more numbers than this is a network, whose weights mean nothing one by one.
_MOST_NAMED = 32
# Past these sizes, it is only tuned with the learned part.
_MOST_MEASURED, _MOST_STATES = 20_000, 12


def from_text(request: Request, ode: ODE) -> Field:
    pose = functools.partial(pose_text, ode=ode, noise=request.noise)
    return _returned(request, *best_fit(request.data, pose, request.tick))


def from_code(request: Request, observe: Any, start: Any) -> Field:
    if (count := len(values_of((request.known, observe)))) > MOST_PARAMETERS:
        raise ValueError(
            f"`learn=[]` estimates up to {MOST_PARAMETERS} numbers, and this model has {count}. "
            "Train it on `sfl.neg_log_likelihood` with Optax."
        )
    return _returned(request, *best_fit(request.data, _pose(request, observe, start), request.tick))


def beside_learned(request: Request, learn: Callable[[Request], Field]) -> Field:
    """The arrays of `known` explain all that they can, and the learned part takes the rest."""
    is_small = request.data.xs.size <= _MOST_MEASURED and request.states <= _MOST_STATES
    if not (0 < len(values_of(request.known)) <= _MOST_NAMED and is_small) or request.hidden:
        return learn(request)
    request.announce("Fitting the known part")
    pose = _pose(request._replace(noise=None), None, None)
    try:
        posed, fit, doubts = best_fit(request.data, pose, request.tick, is_complete=False)
    except RuntimeError:  # Without the learned part, it may blow up from every start.
        return learn(request)
    has_no_wishes = request._replace(known=None, learn=None).is_open and not request.positive
    if has_no_wishes and not misfit(posed, fit):
        model = _returned(request, posed, fit, doubts)
        if (
            model.report
            and model.report.assessment
            and Doubt.NO_SKILL not in model.report.assessment.found
        ):
            return model
    # Short-term predictions do not bend the parameters to make up for what the model lacks.
    nudged = nudged_fit(fit, fit.member, posed.first)
    start = fitted_law(nudged).known if np.isfinite(nudged.end.at.cost) else request.known  # pyright: ignore[reportAttributeAccessIssue]
    model = learn(request._replace(known=start))
    return _with_intervals(request, model, nudged, posed.names)


def _with_intervals(request: Request, model: Field, near: Fit, names: tuple[str, ...]) -> Field:
    """They allow for any smooth change of the learned rows."""
    wide = as_dtype(model.widened(), near.member.own.dtype)
    law = replace(near.task.law, known=wide.known, held=(Learned(wide.expansion, wide.baseline),))
    shared = near.task.space.coordinates(values_of(law))
    task, member = replace(near.task, law=law), near.member._replace(shared=shared)
    rows = np.isin(np.arange(request.states), request.learn or np.arange(request.states))
    fit, groups = widened(Fit(task, near.end), rows, np.random.default_rng(0))
    member = extended(member, fit, groups)
    # The learned part is known about as well as it is large.
    rates = np.asarray(wide.expansion(wide.expansion.centres)) / fit.task.law.correction.rate_unit  # pyright: ignore[reportAttributeAccessIssue]
    member = member._replace(precision=member.precision / (np.mean(rates**2) + 1e-12))
    fit = fit.with_member(member).with_starts_found(member.gain)
    found = intervals(fit, names, profiles=False)
    values, directions = np.linalg.eigh(found.root[: len(names)] @ found.root[: len(names)].T)
    estimate = estimate_of(fit, found._replace(root=directions * np.sqrt(values.clip(0))))
    estimate = replace(
        estimate, habits=replace(estimate.habits, space=task.space, precision=0 * shared)
    )
    return replace(model, estimate=as_dtype(estimate, model.scale.dtype))


def _pose(request: Request, observe: Any, start: Any) -> Any:
    data, known, measured = request.data, request.known, request.data.xs.shape[-1]
    assert known is not None
    states = request.states if observe is None else count_states(data, known, request.states)
    start = np.full(states, np.nan) if start is None else np.atleast_1d(np.asarray(start, float))
    states = start.shape[-1]
    if start.shape not in ((states,), (len(data), states)) or (
        observe is None and states < measured
    ):
        raise ValueError(
            f"`start` must hold every state, once or for each of the {len(data)} runs; got shape "
            f"{start.shape}."
        )
    names = tuple(f"x{k}" for k in range(states))
    names = names if observe is not None else state_names(data.state_names, request.order, states)
    is_derived = np.arange(states) < (request.order - 1) * measured
    shift = Baseline(np.eye(states, k=measured) * is_derived[:, None], np.zeros(states))

    def pose(some: Any) -> Any:
        guess = start if start.ndim == 1 or len(some) == len(data) else start.mean(axis=0)
        return pose_code(some, known, observe, Learned(None, shift), guess, names, request.noise)

    return pose


def _returned(request: Request, posed: Any, fit: Fit, doubts: list[Doubt]) -> Field:
    model = finished(posed, fit, doubts, request.tick)
    for part in getattr(fit.task.law, "held", ()):
        model = replace(model, baseline=part.baseline)
    return as_dtype(model, np.float32) if request.narrow else model
