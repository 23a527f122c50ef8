"""What a stated model leaves out. Its parameters are free, and each learned term has a cost."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..._laws import Network
from ..._numerics.trees import replace
from ..._shooting.batches import descend_all, restarted
from ..._shooting.descent import Member
from ..._shooting.law import values_of
from ..polishing import Fit, relevant
from .search import GAINS

_UNITS, _MOST_TERMS = 6, 40
_ROUNDS, _STEPS = 25, 15
# Units must gain this many nats over terms alone.
_UNITS_COST = 10.0


def widened(fit: Fit, rows: np.ndarray, rng: np.random.Generator) -> tuple[Fit, np.ndarray]:
    """With a correction in these rows, which is still zero; and the group of each weight."""
    task, seen = fit.task, fit.seen.any(axis=2)
    states = fit.end.at.path.states
    points = np.hstack([states[seen], task.course.us[seen][:, 0]])
    size = np.sqrt(np.mean(points**2, axis=0)) + ~points.any(axis=0)
    steps = task.course.steps[:, :-1, None]
    rates = np.sum(np.diff(states, axis=1) ** 2 / np.where(steps > 0, steps, np.inf), axis=(0, 1))
    rates = np.maximum(np.sqrt(rates / steps.sum()), size[: len(rates)] / steps.sum(axis=1).max())
    options = [
        Network.zero(0 * size, size, rates, units=_UNITS, degree=degree, affine=False)
        for degree in (3, 2, 1)
    ]
    network = next((each for each in options if each.term_count <= _MOST_TERMS), options[-1])
    network = network.with_random_units(points, rng)
    # Each term is a group of its own, and each row's units are one group.
    groups = np.minimum(np.arange(network.weights.shape[1]), network.term_count)
    groups = np.where(
        rows[:, None], groups + (1 + network.term_count) * np.arange(len(rows))[:, None], -1
    )
    added = values_of(network)
    groups = np.concatenate(
        [np.full(len(fit.member.shared), -1), groups.ravel(), np.full(network.inner.size, -1)]
    )
    space = jax.tree.map(np.append, task.space, type(task.space).linear(added, 1.0, np.zeros(0)))
    task = replace(task, law=replace(task.law, correction=network), space=space)
    return Fit(task, fit.end), groups


def extended(member: Member, fit: Fit, groups: np.ndarray) -> Member:
    own = len(member.shared)
    return restarted(
        member,
        shared=np.append(member.shared, fit.task.space.guess[own:]),
        free=np.append(member.free, groups[own:] >= 0),
        precision=np.append(member.precision, np.where(groups[own:] >= 0, 1.0, 0)),
    )


def with_correction(fit: Fit, first: Member, rows: np.ndarray, tick: Callable[[], Any]) -> Fit:
    starts = descend_all(fit.task, [restarted(m, gain=GAINS[0]) for m in (fit.member, first)], 50)
    starts = [end for end in starts if np.isfinite(end.at.cost)] or [fit.end]
    base, groups = widened(
        Fit(fit.task, min(starts, key=lambda end: end.at.cost)), rows, np.random.default_rng(0)
    )
    is_unit = np.bincount(groups + 1)[groups + 1] > 1
    members = [
        extended(member, base, groups) for member in (*(end.member for end in starts), fit.member)
    ]
    members += [
        member._replace(free=member.free & ~(is_unit & (groups >= 0))) for member in members
    ]
    fits = []
    for count in range(_ROUNDS):
        tick()
        gain = GAINS[min(count // 2, len(GAINS) - 1)]
        ends = descend_all(base.task, [restarted(member, gain=gain) for member in members], _STEPS)
        fits = [Fit(base.task, end) for end in ends if np.isfinite(end.at.cost)]
        settled = [relevant(each, groups, prune=count > 1) for each in fits]
        pairs = zip(settled, fits, strict=True)
        is_settled = all(
            np.allclose(m.precision, f.member.precision, rtol=0.2)
            and np.array_equal(m.free, f.member.free)
            for m, f in pairs
        )
        if not (members := settled) or (is_settled and not gain):
            break

    def cost(one: Fit) -> float:
        used = one.member.free & (groups >= 0)
        return float(one.end.at.misfit) + one.redundancy * (
            np.log(one.seen.sum()) / 2 * one.freedom + _UNITS_COST * np.any(used & is_unit)
        )

    return min(fits, key=cost).descended() if fits else fit
