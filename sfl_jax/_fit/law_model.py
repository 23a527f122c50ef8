"""From a fit by shooting to a model."""

from typing import Any

import jax
import numpy as np

from .._data import Trajectories
from .._judging.assessment import Assessment, Doubt
from .._judging.replay import Replay
from .._kernels import Points, Polynomial
from .._laws import Network
from .._models import CANDIDATES, Field, Recipe, Report
from .._models.following import with_law
from .._models.law_rollout import law_rates
from .._models.parameters import Estimate
from .._numerics import heavy_tails
from .._numerics.compiling import cold_program
from .._shooting.law import AbstractLaw, with_values
from .._shooting.tracking import MOST_WINDOW, Habits
from .._solvers import Expansion, LowRank, Noise
from .._stencils import CentredAdams
from .intervals import Uncertainty
from .polishing import Fit

_CENTRES = 64
# A run's first few samples are not as redundant as a long record is.
_MOST_REDUNDANCY = 9.0
# In spreads: how far a new run's start may be from the states seen, and from the starts seen.
_ANYWHERE, _AS_BEFORE = 2.0, 0.05
# Likewise the size of an offset that the training runs could not have shown.
_UNSEEN_OFFSET = 0.25


def fitted_law(fit: Fit) -> AbstractLaw:
    return with_values(fit.task.law, fit.task.space.natural(fit.member.shared))


def fitted_noise(fit: Fit, share: Any = 1.0) -> Noise:
    noise, level = fit.member.noise, share * fit.end.at.level
    return jax.device_get(Noise(*(level * x for x in (noise.measurement, 0, noise.relative))))


def _rivals(fit: Fit) -> tuple[np.ndarray, ...]:
    """Means, precisions and guesses: a new run starts anywhere, or as the training runs did."""
    task, member, count = fit.task, fit.member, len(fit.task.per_run)
    is_open = task.law.open_starts(fit.end.at.path.states.shape[2])
    states = fit.end.at.path.states[fit.seen.any(axis=2)][:, is_open] / task.space.start_size
    centre, spread = (
        states.mean(axis=0),
        states.std(axis=0) + 1e-3 * np.abs(states).mean(axis=0) + 1e-9,
    )
    starts, pooled = member.own[fit.seen.any(axis=(1, 2)), count:], member.own_precision[:count]
    is_hidden, unset = ~np.isin(is_open, task.law.measured_states), np.full(len(centre), np.nan)
    # A measured start speaks for itself, unless an offset could explain the measurement too.
    anywhere = np.where(is_hidden | has_offsets(fit), (_ANYWHERE * spread) ** -2, 1e-4)
    rivals = [(pooled, centre, anywhere, unset)]
    if is_hidden.any() or may_have_offsets(fit):
        is_doubtful, usual = is_hidden | may_have_offsets(fit), starts.mean(axis=0)
        as_before = np.where(is_doubtful, (starts.std(axis=0) + _AS_BEFORE * spread) ** -2, 1e-4)
        offsets = np.minimum(pooled, _UNSEEN_OFFSET**-2) if may_have_offsets(fit) else pooled
        rivals.append((offsets, usual, as_before, np.where(is_doubtful, usual, np.nan)))
    if is_hidden.any():  # Unlike states may give like measurements, so search from both sides.
        along = np.linalg.svd((states - centre) / spread, full_matrices=False)[0][:, 0]
        sides = np.argsort(along)[[len(along) // 10, -1 - len(along) // 10]]
        rivals += [(pooled, centre, anywhere, states[k]) for k in sides]
    rows = [
        (np.append(0 * own, mean), np.append(own, precision), np.append(0 * own, guess))
        for own, mean, precision, guess in rivals
    ]
    return tuple(map(np.array, zip(*rows, strict=True)))


def habits_of(fit: Fit) -> Habits:
    task, member, (mean, precision, guess) = fit.task, fit.member, _rivals(fit)
    steps, gain = task.course.steps, float(member.gain)
    window = (
        max(4 * (mean.shape[1] - len(task.per_run)) / fit.seen.shape[2], 4 / gain)
        if gain
        else MOST_WINDOW
    )
    return Habits(
        space=task.space,
        own_mean=mean,
        own_precision=precision,
        own_guess=guess,
        noise=fitted_noise(fit, min(fit.redundancy, _MOST_REDUNDANCY) ** 0.5),
        gain=np.asarray(gain),
        density=np.asarray(np.count_nonzero(steps) / steps.sum()),
        window=np.asarray(min(window, MOST_WINDOW), int),
        integrator=task.integrator,
        precision=member.precision,
        is_learned=task.is_learned,
        per_run=task.per_run,
        drift=member.drift if np.any(member.drift) else None,
    )


def has_offsets(fit: Fit) -> bool:
    offsets = fit.member.own_precision[: len(fit.task.per_run)]
    return isinstance(fit.task.law, Network) and bool(np.any(offsets < 1e6))


def may_have_offsets(fit: Fit) -> bool:
    """If all runs began alike, a new one that begins elsewhere may well just be shifted."""
    if not (isinstance(fit.task.law, Network) and fit.task.per_run):
        return False
    firsts = fit.end.at.path.outputs[:, 0] / fit.task.law.spread[: fit.seen.shape[2]]
    return has_offsets(fit) or bool(np.all(np.ptp(firsts, axis=0) < _UNSEEN_OFFSET))


def training_replay(fit: Fit, data: Trajectories) -> Replay:
    """`data` has its samples first in each run."""
    predicted = fit.task.course.at_samples(fit.end.at.path.outputs)
    return Replay(data, predicted, np.full(len(data), int(fit.task.law.start_time is None)))


def estimate_of(fit: Fit, uncertainty: Uncertainty) -> Estimate:
    count = len(fit.task.per_run)
    return Estimate(
        habits=habits_of(fit),
        shifts=fit.member.own[:, :count],
        run_spread=fit.member.own_precision[:count] ** -0.5,
        **uncertainty._asdict(),
    )


def law_field(
    fit: Fit,
    law: AbstractLaw,
    data: Trajectories,
    state_names: tuple[str, ...],
    uncertainty: Uncertainty,
    assessment: Assessment,
    choice: str,
) -> Field:
    """`law` is the fitted one, in the form that the user is to see."""
    course, is_sample = fit.task.course, fit.seen.any(axis=2)
    some = np.linspace(0, is_sample.sum() - 1, _CENTRES).astype(int)
    nodes = (z[is_sample][some] for z in (course.ts, fit.end.at.path.states, course.us[:, :, 0]))
    centres, is_affine = jax.device_get(_typical(law, *nodes))
    size = np.sqrt(np.mean(centres.x**2, axis=0))
    scale = np.maximum(centres.x.std(axis=0), size / 100) + (size == 0)
    # The kernel holds nothing, but says whether the field is affine in its inputs.
    kernel = Polynomial(1, np.append(scale, centres.u.std(axis=0) + 1))
    kernel = kernel if is_affine else Polynomial(2, coords=len(scale))
    weights = np.zeros((1, kernel.feature_shapes(centres).values.shape[-1], len(scale)))
    has_misfit = Doubt.MISFIT in assessment.found
    white = np.where(
        fit.task.is_learned & has_misfit, assessment.noise / (assessment.error + 1e-300), 1
    )
    noise = fitted_noise(fit, np.maximum(white, 1e-3))
    field = Field(
        expansion=Expansion(jax.device_get(kernel), centres, weights, True),
        known=None,
        status=np.zeros((), np.int32),
        scale=scale,
        recipe=Recipe(CentredAdams(4), None, noise, LowRank(_CENTRES)),
        posterior=None,
        input_mode=data.input_mode,
        state_names=state_names,
        input_names=data.input_names,
        report=_report(fit, data, noise, state_names, assessment, choice),
        estimate=estimate_of(fit, uncertainty),
    )
    return with_law(field, law)


@cold_program
def _typical(law: AbstractLaw, ts: Any, xs: Any, us: Any) -> tuple[Points, Any]:
    taps = us[:, np.asarray(law.taps, int)]
    centres = Points(jax.vmap(law.shown)(ts, xs, jax.numpy.hstack([us, taps])), us)
    low, middle, high = (law_rates(law, Points(centres.x, k * us), ts[0]) for k in (0.5, 1, 1.5))
    bend, size = (abs(z).max(axis=0) for z in (low - 2 * middle + high, middle))
    return centres, (bend <= 1e-4 * size).all() | (us.shape[1] == 0)


def _report(
    fit: Fit,
    data: Trajectories,
    noise: Noise,
    state_names: tuple[str, ...],
    assessment: Assessment,
    choice: str,
) -> Report:
    is_chosen, at = np.array(CANDIDATES) == choice, fit.end.at
    error = np.sqrt(np.mean(assessment.error**2))
    relative, largest = np.asarray(noise.relative), np.nanmax(np.abs(data.xs), axis=(0, 1))
    figures: dict[str, Any] = {
        "chosen": is_chosen.argmax(),
        "model_error": error,
        "rollout_errors": is_chosen * error,
        "neg_log_evidences": np.zeros(len(CANDIDATES)),
        "tried": is_chosen,
        "held_out": False,
        "horizon": np.median(fit.task.course.steps.sum(axis=1)),
        "measurement_noise": noise.measurement,
        "relative_noise": np.where(relative * largest > 1e-6 * noise.measurement, relative, 0),
        "process_noise": np.zeros(len(state_names)),
        "excitation": np.ones(len(data.input_names)),
        "trajectories": len(data),
        "samples": np.sum(data.present),
        "nodes": np.count_nonzero(fit.task.course.steps) * fit.task.integrator.substeps,
        "lowered": 0,
        "gaps": 0,
        "terms": np.zeros(0, np.uint8),
        "outliers": np.sum(np.asarray(heavy_tails.weights(fit.squares(at.misses))) < 0.5),
    }
    return Report(
        **{name: np.asarray(figure) for name, figure in figures.items()},
        assessment=assessment,
        stencil="Rosenbrock" if fit.task.integrator.stiff else "Runge-Kutta",
        state_names=(*data.state_names, *(n for n in state_names if n not in data.state_names)),
        input_names=data.input_names,
    )
