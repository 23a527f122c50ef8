"""From the best start to the estimate: its steps, its noise and its priors are settled in turn."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.signal import lfilter

from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .._shooting.batches import descend_all, redundancy, restarted
from .._shooting.descent import Covariance, Descent, Member, Task, covariance
from .._solvers import Noise

_STEPS, _TOLERANCE = 200, 1e-9
_MOST_SUBSTEPS = 64
# Halving the steps may change the misses by this much in all, in squared deviations.
_TRUNCATION = 0.01
_LEAST_NOISE = 1e-6
# Relative noise must earn this many nats, and is tried with these shares of an absolute part.
_RELATIVE_COST = 3.0
_KNEES = 10.0 ** np.arange(0.5, -6.5, -0.5)
_POOLING_ROUNDS = 30
_DRIFTS = np.append(0, np.geomspace(0.01, 1, 25))

covariance_of = cold_program(covariance)


class Fit(NamedTuple):
    task: Task
    end: Descent

    @property
    def member(self) -> Member:
        return self.end.member

    @property
    def seen(self) -> np.ndarray:
        return ~np.isnan(self.task.course.ys)

    @property
    def redundancy(self) -> float:
        return redundancy(self.end.at.misses, self.seen)

    @property
    def freedom(self) -> float:
        """How many numbers the data has determined, the runs' own included."""
        member, spread = self.member, self.covariance()
        shared = (1 - member.precision * np.diag(spread.shared))[member.free]
        own = 1 - member.own_precision * np.einsum("rqq->rq", spread.own)
        return float(shared.clip(0, 1).sum() + own.clip(0, 1)[self.seen.any(axis=(1, 2))].sum())

    def squares(self, misses: np.ndarray) -> np.ndarray:
        """Over the variance that outliers are judged by."""
        squares = (misses / self.end.at.level) ** 2
        return squares / max(squares.sum() / self.seen.sum(), 1) ** ~self.task.is_learned

    def covariance(self, free: np.ndarray | None = None, damping: float = 0.0) -> Covariance:
        at = self.end.at._replace(path=None, misses=self.end.at.misses[:0, :0])
        varied = self.member.free if free is None else free
        return jax.device_get(covariance_of(at, varied, np.asarray(damping, at.normal.dtype)))

    @property
    def plain(self) -> "Fit":
        """At the same point, with the whole misses in the place of what drift leaves of them."""
        drift = self.member.drift
        return (
            self.descended(0, drift=0 * drift).with_member(self.member) if np.any(drift) else self
        )

    def with_member(self, member: Member) -> "Fit":
        return Fit(self.task, self.end._replace(member=member))

    def with_starts_found(self, gain: Any) -> "Fit":
        """After moving only the runs' own values."""
        found = self.descended(10, 1e-2, gain=gain, free=np.zeros_like(self.member.free))
        return found.with_member(found.member._replace(free=self.member.free))

    def descended(
        self, steps: int = _STEPS, tolerance: float = _TOLERANCE, **changes: object
    ) -> "Fit":
        member = restarted(self.member, **changes)
        return Fit(self.task, descend_all(self.task, [member], steps, tolerance)[0])


def is_supported(fit: Fit, simpler: Fit) -> bool:
    """Whether it gains what the Bayesian information criterion asks for its further freedom."""
    gain = (simpler.end.at.misfit - fit.end.at.misfit) / fit.redundancy
    added = max(fit.freedom - simpler.freedom, 1)
    return bool(gain > added * np.log(fit.seen.sum() / fit.redundancy + 1) / 2)


def likeliest_drift(fit: Fit) -> np.ndarray:
    """For each output, the `Member.drift` that leaves the least of its misses, if that is clear."""
    news, found = fit.end.at.misses, []
    misses = news + fit.member.drift * (np.cumsum(news, axis=1) - news)
    for column, seen in zip(np.moveaxis(misses, 2, 0), np.moveaxis(fit.seen, 2, 0), strict=True):
        order = np.argsort(~seen, axis=1, kind="stable")
        column, seen = (np.take_along_axis(x, order, axis=1) for x in (column, seen))
        squares = [np.sum(lfilter([1, -1], [1, k - 1], column)[seen] ** 2) for k in _DRIFTS]
        costs = seen.sum() * np.log(np.array(squares) + 1e-300)
        found.append(_DRIFTS[np.argmin(costs + (_DRIFTS > 0) * np.log(seen.sum() + 1))])
    return np.array(found)


def with_enough_substeps(fit: Fit, steps: int = _STEPS) -> tuple[Fit, bool]:
    """And whether its path is then accurate."""
    while (substeps := int(fit.task.integrator.substeps)) < _MOST_SUBSTEPS:
        integrator = replace(fit.task.integrator, substeps=np.asarray(2 * substeps))
        finer = Fit(replace(fit.task, integrator=integrator), fit.end).descended(0)
        change = np.sum((finer.end.at.misses - fit.end.at.misses) ** 2, axis=(0, 1))
        # By the misses themselves, since stated noise may be far too large or small.
        squares = np.sum(fit.end.at.misses**2) / fit.seen.sum()
        level = np.where(fit.task.is_learned, fit.end.at.level**2, squares)
        if (
            np.isfinite(finer.end.at.cost)
            and np.sum(change / (level + _LEAST_NOISE**2))
            < _TRUNCATION * fit.redundancy * fit.freedom
        ):
            return fit, True
        if not np.isfinite(finer.end.at.cost):
            return fit, False
        fit = finer.descended(steps)
    return fit, False


def with_relative_noise(fit: Fit) -> Fit:
    """For each output whose misses grow with its value."""
    for _ in range(3):
        ys, outputs, noise = fit.task.course.ys, fit.end.at.path.outputs, fit.member.noise
        absolute, relative = np.exp(noise.log_measurement), np.exp(noise.log_relative)  # pyright: ignore[reportArgumentType, reportCallIssue]
        levels, chosen = absolute.copy(), relative.copy()
        for k in np.flatnonzero(fit.task.is_learned):
            y, h = ys[..., k][fit.seen[..., k]], outputs[..., k][fit.seen[..., k]]
            size = np.sqrt(np.mean(y**2)) or 1.0
            # An exact zero would be infinitely likely under purely relative noise.
            knees = size * np.append(1e9, _KNEES[: None if y.all() else 4])[:, None]
            misses = knees * (np.arcsinh(y / knees) - np.arcsinh(h / knees))
            costs = len(y) * np.log(np.mean(misses**2, axis=1) + (_LEAST_NOISE * knees[-1]) ** 2)
            costs = (costs + np.log1p((y / knees) ** 2).sum(axis=1)) / 2
            # Noise is seldom in proportion to a quantity that is often of either sign.
            is_signed = np.abs(np.mean(y)) < np.mean(np.abs(y)) * 0.9
            costs[1:] += _RELATIVE_COST * (1 + 2 * is_signed) + 0.2 * np.arange(len(costs) - 1)
            # Scaled so that a value of typical size keeps its deviation.
            knee = knees[costs.argmin(), 0]
            chosen[k] = np.hypot(absolute[k], relative[k] * size) / np.hypot(knee, size)
            levels[k] = chosen[k] * knee
        if np.allclose(np.log(chosen / levels), np.log(relative / absolute), atol=0.5):
            break
        trial = fit.descended(noise=jax.device_get(Noise(levels, relative=chosen)))
        if not trial.end.at.cost < fit.end.at.cost:
            break
        fit = trial
    return fit


def with_pooling(fit: Fit) -> Fit:
    """The spread of the runs' own parameters that has the greatest evidence, by MacKay's rule."""
    count, runs = len(fit.task.per_run), len(fit.member.own)
    for _ in range(_POOLING_ROUNDS if count and runs > 1 else 0):
        spread, precision = fit.covariance(), fit.member.own_precision
        variances = np.einsum("rqq->rq", spread.own)
        variances = variances + np.einsum(
            "rqp,ps,rqs->rq", spread.response, spread.shared, spread.response
        )
        freedom = np.sum(1 - precision * variances, axis=0)[:count]
        squares = np.sum(fit.member.own[:, :count] ** 2, axis=0) / fit.redundancy
        wanted = np.clip(freedom / (squares + 1e-12), 1e-2, 1e6)
        if np.allclose(np.log(wanted), np.log(precision[:count]), atol=0.02):
            break
        fit = fit.descended(tolerance=1e-5, own_precision=np.append(wanted, precision[count:]))
    return fit


def relevant(fit: Fit, groups: np.ndarray, prune: bool = False) -> Member:
    """With the prior of each numbered group of weights moved likewise; -1 is in none.

    Where successive misses are alike, each says less, so the prior counts for more.
    """
    member, inside = fit.member, (groups >= 0) & fit.member.free
    if not inside.any():
        return member
    determined = (1 - member.precision * np.diag(fit.covariance().shared)).clip(0, 1)
    freedom, squares = (
        np.bincount(groups[inside], each[inside], groups.max() + 1)[groups]
        for each in (determined, member.shared**2)
    )
    precision = fit.redundancy**member.caution * np.clip(
        freedom / (squares + 1e-12), 0.02, 1e8 if prune else 50
    )
    # A weight within two standard errors of zero has not earned its place. Terms that stand in
    # for one another all look idle, so only the worst third go at a time.
    is_idle = prune & inside & (precision > member.precision) & (freedom < 0.75)
    if is_idle.any():
        is_idle &= precision >= np.quantile(precision[is_idle], 2 / 3)
    return member._replace(
        precision=np.where(inside, precision, member.precision),
        shared=np.where(is_idle, 0, member.shared),
        free=member.free & ~is_idle,
    )
