"""Forecasts of new measurements, with bands for everything that is uncertain."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from .._data import Trajectories
from .._data.trajectories import seconds_since
from .._judging.assessment import Assessment
from .._numerics.compiling import compiled
from .._numerics.trees import replace
from .._shooting.descent import Member, Task, path_slopes, paths
from .._shooting.tracking import Followed, follow, part, point_of
from .following import Following, following, law_of

if TYPE_CHECKING:
    from .field import Field

_DRAWS = 32
# In spreads of the data. A forecast that knows nothing misses by the root of two.
_WIDEST = 1.5
# Misses that are this many times their expected square may be chance.
_CHANCE = 1.5
_USUAL_DEVIATIONS = 2.0


class Forecast(NamedTuple):
    """One row for each time and one column for each measured quantity.

    With several runs in the history, each array has a first axis for them.

    Attributes:
        low: With `high`, the band that holds a new measurement with probability `level`.
        std: Of a new measurement.
    """

    ts: Any
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    std: np.ndarray
    level: float
    names: tuple[str, ...]


def forecast(field: "Field", history: Trajectories, ts: Any, us: Any, level: float) -> Forecast:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.9; got {level}.")
    with following(field, history, "forecast") as given:
        data, lead, count = _extended(given.data, np.asarray(ts), us)
        followed = follow(given.law, given.habits, data, lead)
        variance = _model_variance(given, followed)
        future = np.arange(len(data))[:, None], followed.lead[:, None] + np.arange(count)
        mean, variance = (followed.at_samples(z)[future] for z in (followed.path.outputs, variance))
        absolute, relative = _noise_levels(given, followed, future)
    if not np.isfinite(mean).all():
        lost = np.broadcast_to(np.asarray(ts), mean.shape[:2])[~np.isfinite(mean).all(axis=2)]
        raise RuntimeError(f"The forecast diverges by the time {lost.min()}. End it before then.")
    elapsed = np.asarray(followed.data.elapsed)
    ahead = elapsed[future] - elapsed[future[0], followed.lead[:, None] - 1]
    assessment = field.report and field.report.assessment
    if assessment is not None and len(assessment.error) == mean.shape[-1]:
        variance += _misfit(assessment, ahead) ** 2
    variance += absolute**2 + (relative * mean) ** 2
    # A history that the model follows worse than it followed its training data widens the band.
    std = np.sqrt(variance * np.maximum(followed.surprise / _CHANCE, 1)[:, None])
    low, high = (mean + sign * ndtri((1 + level) / 2) * std for sign in (-1, 1))
    mean, low, high, std = (z[0] if len(data) == 1 else z for z in (mean, low, high, std))
    return Forecast(ts, mean, low, high, std, level, given.data.state_names)


def _extended(history: Trajectories, ts: np.ndarray, us: Any) -> tuple[Any, np.ndarray, int]:
    """The history with unmeasured rows at `ts`, how many rows it had, and how many are new."""
    runs, lead, inputs = (
        np.arange(len(history)),
        np.sum(history.present, axis=1),
        history.input_names,
    )
    if ts.size == 0 or ts.shape[:-1] not in ((), (len(runs),)) or ts.ndim == 0:
        raise ValueError(
            f"`ts` must be a list of times, or one for each run; got shape {ts.shape}."
        )
    past, count = part(history, runs, 0 * runs, lead), ts.shape[-1]
    seconds = seconds_since(ts, np.zeros((), ts.dtype))[1] - past.origin[:, None]
    ends = past.elapsed.max(axis=1, keepdims=True)
    steps = np.diff(seconds, axis=1, prepend=ends)
    if not np.all(steps >= -1e-6 * np.maximum(ends, np.abs(steps).max())):
        raise ValueError(
            "`ts` must be increasing times on the history's own clock, from its last sample on."
        )
    if not inputs and us is not None:
        raise ValueError("This model has no inputs. Omit `us`.")
    data = part(past, runs, 0 * runs, lead, int(lead.max()) + count)
    new = runs[:, None], lead[:, None] + np.arange(count)
    elapsed, present, rows = data.elapsed.copy(), data.present.copy(), data.us
    elapsed[new], present[new] = np.maximum(seconds, ends), True
    if rows is not None:
        rows = rows.copy()
        if us is None and np.ptp(rows, axis=1).any():
            raise ValueError(f"This model has the inputs {inputs}. Pass `us`, with a row per time.")
        us = rows[:, :1] if us is None else np.asarray(us, float)
        us = us[..., None] if len(inputs) == 1 and us.shape[-1:] == (count,) else us
        if us.shape[-2:] not in ((), (len(inputs),), (1, len(inputs)), (count, len(inputs))):
            raise ValueError(f"`us` must have shape ({count}, {len(inputs)}), got {us.shape}.")
        if not np.isfinite(us).all():
            raise ValueError("`us` holds NaN or infinite values. Fill them in.")
        rows[new] = us
    return replace(data, elapsed=elapsed, present=present, us=rows), lead, count


def _model_variance(given: Following, followed: Followed) -> np.ndarray:
    """Of the outputs at each node, from the uncertainty of the start and of the field."""
    task, member, field = followed.task, followed.member, given.field
    slopes = np.asarray(_own_slopes(task, member, followed.path))
    covariance = np.linalg.pinv(followed.own_normal, hermitian=True)
    widest = (
        _WIDEST
        * np.maximum(_spread(field, followed), np.ptp(followed.path.outputs, 1) / 2)[:, None]
    )
    with np.errstate(all="ignore"):
        variance = np.einsum("rnka,rab,rnkb->rnk", slopes, covariance, slopes)
        variance += np.einsum("rnka,ra->rnk", slopes**2, _unseen_shifts(given, member))
        if field.posterior is not None or field.estimate is not None:
            keys = jax.random.split(jax.random.key(0), _DRAWS)
            changes = np.asarray(_drawn_outputs(field, task, member, keys)) - followed.path.outputs
            # Another field would have been given another start, to match the same history.
            seen = ~np.isnan(task.course.ys)
            noise = member.noise.sample_variance(
                np.nan_to_num(task.course.ys).reshape(-1, seen.shape[2])
            )
            weighted = np.where(seen, changes / np.asarray(noise).reshape(*seen.shape[:2], -1), 0)
            pulls = np.einsum("rnka,drnk->dra", np.where(seen[..., None], slopes, 0), weighted)
            changes -= np.einsum("rnka,rab,drb->drnk", slopes, covariance, pulls)
            variance += np.mean(np.fmin(changes**2, 4 * widest**2), axis=0)
    return np.fmin(variance, widest**2)


def _unseen_shifts(given: Following, member: Member) -> np.ndarray:
    """How far the squares of a run's own parameters exceed those of the training runs.

    Nothing has shown how so large a shift acts, so its effect may as well vanish or double.
    """
    is_shift = np.arange(member.own.shape[1]) < len(given.habits.per_run)
    usual = _USUAL_DEVIATIONS**2 / np.maximum(given.habits.own_precision[0], 1e-300)
    return is_shift * np.maximum(member.own**2 - usual, 0)


def _spread(field: "Field", followed: Followed) -> np.ndarray:
    assessment, count = field.report and field.report.assessment, followed.data.xs.shape[-1]
    is_known = assessment is not None and len(assessment.error) == count
    return np.asarray(assessment.baselines.spread if assessment and is_known else field.scale)[
        :count
    ]


@compiled
def _own_slopes(task: Task, member: Member, path: Any) -> Any:
    return path_slopes(task, member, path)[1].outputs


@compiled
def _drawn_outputs(field: "Field", task: Task, member: Member, keys: Any) -> Any:
    def outputs(key: Any) -> Any:
        law = law_of(field.sample(key), task.course.ys.shape[-1])
        shared = point_of(task, law)
        return paths(replace(task, law=law), member._replace(shared=shared)).outputs

    return jax.vmap(outputs)(keys)


def _noise_levels(given: Following, followed: Followed, future: Any) -> tuple[Any, Any]:
    """The absolute and the relative noise of a new measurement."""
    field, count = given.field, followed.data.xs.shape[-1]
    noise, course = field.noise or given.habits.noise, followed.task.course
    stated = jax.vmap(jax.vmap(given.law.deviations))(course.ts, course.us[:, :, 0])
    stated = 1 if stated is None else followed.at_samples(np.asarray(stated))[future]
    absolute, relative = (np.atleast_1d(x)[:count] for x in (noise.measurement, noise.relative))
    return stated * absolute, relative


def _misfit(assessment: Assessment, ahead: np.ndarray) -> np.ndarray:
    """Beyond the longest lead that was tried, it keeps growing at its last rate."""
    leads, curves = (
        np.asarray(assessment.leads, float),
        np.asarray(assessment.misfit, float) + 1e-30,
    )
    rates = np.log(curves[-1] / curves[-3]) / max(np.log(leads[-1] / leads[-3]), 1e-3)
    inside = np.stack([np.interp(ahead, leads, curve) for curve in curves.T], axis=-1)
    beyond = np.maximum(ahead / leads[-1], 1)[..., None] ** rates.clip(0, 1)
    spread = np.asarray(assessment.baselines.spread)[: curves.shape[1]]
    return spread * np.minimum(inside * beyond, np.maximum(inside, _WIDEST))
