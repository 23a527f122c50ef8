"""Standard errors and intervals: from the curvature, or the profile where that is misleading."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import stdtrit

from .._shooting.batches import descend_all, restarted
from .polishing import Fit

# In coordinates where one is a large change, a direction that is looser than this is open.
_OPEN = 30.0
_IN_GROUP = 0.05
# The profile may differ from the parabola by this share before it takes its place.
_AGREEMENT = 0.1
_PROFILE_ROUNDS, _MOST_PROFILED = 8, 32
_WIDEST_DRAW = 2.0


class Uncertainty(NamedTuple):
    """The fields of `Estimate` that describe the parameters."""

    root: np.ndarray
    bounds: np.ndarray = np.zeros((2, 0))
    is_profiled: np.ndarray = np.zeros(0, bool)
    groups: np.ndarray = np.zeros(0, int)
    names: tuple[str, ...] = ()


def inflation(fit: Fit) -> tuple[float, float]:
    """What multiplies the covariance, and the quantile of a 95% interval.

    Estimated noise is too low by the share of the data that the fit has used up, and correlated
    misses say less than their number.
    """
    count = int(fit.seen.sum())
    left = max(count - fit.freedom, 1) if fit.task.is_learned.any() else 1e9
    runs = max(len(fit.member.own) - 1, 1) if fit.task.per_run else np.inf
    freedom = min(max(left / fit.redundancy, 1), runs)
    return max(count / left, 1) * fit.redundancy, float(stdtrit(freedom, 0.975))


def intervals(fit: Fit, names: tuple[str, ...], profiles: bool = True) -> Uncertainty:
    """Of the first parameters, which have these names, in the coordinates of the search."""
    named = len(names)
    (factor, quantile), space, point = inflation(fit), fit.task.space, fit.member.shared
    covariance = _positive_covariance(fit)
    # A plain parameter may have ended far from the size of its guess.
    units = np.where(space.is_log, 1, np.maximum(np.abs(point), 1))
    variances, directions = np.linalg.eigh(covariance / units / units[:, None])
    loose = directions[:named, variances > _OPEN**2]
    links = np.abs(loose @ loose.T) > _IN_GROUP**2
    groups = np.where(links.diagonal(), 1 + connected_components(links)[1], 0) if named else links
    deviations = np.sqrt(factor * np.diag(covariance))[:named]
    widths = np.tile(quantile * deviations, (2, 1))
    is_profiled = np.zeros(named, bool)
    if profiles and named <= _MOST_PROFILED and not fit.task.per_run:
        profiled = _profile_widths(fit, covariance, widths, factor * quantile**2 / 2)
        is_profiled = np.any(np.abs(profiled - widths) > _AGREEMENT * widths, axis=0)
        widths = np.where(is_profiled, profiled, widths)
    # A draw along an open direction would leave the curved ridge on which the fit is good.
    spreads = np.sqrt(factor * variances.clip(0))
    spreads = np.where(variances > _OPEN**2, _AGREEMENT, np.minimum(spreads, _WIDEST_DRAW))
    is_wide = np.any(spreads**2 < 0.99 * factor * variances)
    root = units[:, None] * directions * spreads
    if is_wide:  # The parameters outside those directions keep their own errors.
        sizes, own = np.linalg.norm(root, axis=1), np.sqrt(factor * np.diag(covariance))
        root *= np.where((sizes > 0) & (own < _WIDEST_DRAW * units), own / sizes.clip(1e-300), 1)[
            :, None
        ]
    bounds = point[:named] + np.array([[-1], [1]]) * widths
    return Uncertainty(root, bounds, is_profiled, groups.reshape(named).astype(int), names)


def _positive_covariance(fit: Fit) -> np.ndarray:
    """With the least damping that keeps rounding from swamping the loosest directions."""
    largest = float(np.abs(fit.end.at.normal).max(initial=0))
    for share in (0, *np.logspace(-14, 0, 8)):
        covariance = fit.covariance(damping=share * largest).shared
        if np.isfinite(covariance).all() and np.all(np.diag(covariance) >= 0):
            return covariance
    raise RuntimeError(
        "The fit is too sensitive to its parameters for standard errors. Fit shorter runs."
    )


def _profile_widths(
    fit: Fit, covariance: np.ndarray, widths: np.ndarray, rise: float
) -> np.ndarray:
    """How far each parameter can go each way before the best fit of the rest is `rise` worse."""
    space, best, found = fit.task.space, fit.member, widths.copy()
    count = fit.seen.sum() / fit.redundancy
    if fit.task.is_learned.all():  # The noise is profiled too, which bends the likelihood.
        rise = fit.seen.sum() / 2 * np.log1p(2 * rise / fit.seen.sum()) if count > 2 else rise
    ends = [(side, k) for side in (0, 1) for k in range(widths.shape[1])]
    room = np.stack([best.shared - space.low, space.high - best.shared])
    # The last point inside the interval, and the nearest width that is known to be outside.
    inner = dict.fromkeys(ends, (0.0, 0.0, best))
    outer = dict.fromkeys(ends, (np.inf, np.inf))
    trials = {end: min(widths[end], room[end], 2 + abs(best.shared[end[1]]) / 2) for end in ends}
    for _ in range(_PROFILE_ROUNDS):
        members = []
        for (side, k), width in trials.items():
            reached, _, member = inner[side, k]
            move = (2 * side - 1) * (width - reached)
            others = np.clip(covariance[k] / max(covariance[k, k], 1e-300) * move, -1, 1)
            is_own = np.arange(len(others)) == k
            shared = np.clip(member.shared + np.where(is_own, move, others), space.low, space.high)
            members.append(restarted(member, shared=shared, free=best.free & ~is_own))
        results, waiting = descend_all(fit.task, members, 40, rise / 500), {}
        for (end, width), result in zip(trials.items(), results, strict=True):
            # This is one at the end of the interval, and linear in the width for a parabola.
            height = np.sqrt(np.maximum(result.at.cost - fit.end.at.cost, 0) / rise)
            if height < 1:
                inner[end] = width, float(height), result.member
            else:
                outer[end] = width, float(height)
            (near, below, _), (far, above) = inner[end], outer[end]
            if abs(height - 1) < _AGREEMENT / 3:
                found[end] = width / height
            elif np.isinf(far):
                found[end] = np.inf
                if width < room[end]:
                    waiting[end] = min(width / max(height, 0.25), room[end])
            else:
                share = (1 - below) / (above - below) if np.isfinite(above) else 0.5
                found[end] = waiting[end] = near + (far - near) * np.clip(share, 0.15, 0.95)
        if not (trials := waiting):
            break
    return found
