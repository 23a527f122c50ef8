"""The best fit from many starts, which race each other in a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._numerics.trees import replace
from ..._shooting.batches import BATCH, descend_all, redundancy, restarted
from ..._shooting.descent import Descent, Member, Task

# Nudging the path towards the data removes most local minima, and is then taken away.
GAINS = (1.0, 0.3, 0.08, 0.0)
_ROUND_STEPS, _MOST_ROUNDS_EACH = 12, 12
# Fits within this many nats count as the same optimum.
_SAME = 0.1
# Within this many times that, a 95% test cannot tell two fits apart: the worse one counts as
# finding the best again, and the better one is no reason to search for longer.
_ALIKE = 19
# The steps are shortened once this many leading fits have depended on their length.
_MOST_SPURIOUS = 3
# Work counts nodes times unknowns, and patience the rounds for each parameter.
_LEAST_ROUNDS, _MOST_ROUNDS, _WORK, _PATIENCE = 16, 1000, 1e6, 8


class _Runner(NamedTuple):
    member: Member
    is_independent: bool
    rounds: int = 0


def search(
    task: Task, first: Member, finer: Callable[[Task], Task], tick: Callable[[], Any]
) -> tuple[Task, list[Descent]]:
    """The ends of the descents that stayed finite, best first, and the task that they belong to.

    Starts are drawn until the best optimum keeps coming back, or has stood for long, or the work
    runs out. Every other late start is a variation on one of the best fits so far. `finer` gives
    a task more nodes.
    """
    rng, ends, independent, started = np.random.default_rng(0), [], [], 2
    can_nudge = max(task.law.measured_states) >= 0

    def fresh(count: int) -> _Runner:
        if count > 3 * BATCH and count % 2 and ends:
            leaders = _distinct(ends)
            parent = leaders[min(rng.geometric(0.4), len(leaders)) - 1].member
            return _Runner(_varied(task, parent, first, rng), False)
        gain = GAINS[0] if can_nudge and count % 4 < 2 else 0.0
        return _Runner(_drawn(task, first, rng)._replace(gain=np.asarray(gain)), True)

    nudged = [_Runner(first._replace(gain=np.asarray(GAINS[0])), True)] * can_nudge
    runners, work, improved, spurious = [_Runner(first, True), *nudged], 0.0, 0, 0
    for count in range(_MOST_ROUNDS):
        work += task.course.steps.size * (len(first.shared) + first.own.shape[1])
        is_stale = count > 2 * improved + _PATIENCE * (len(first.shared) + 1)
        if count > _LEAST_ROUNDS and (work > _WORK or is_stale):
            break
        if not (ends and _is_explored(independent, ends[0])):
            runners += [fresh(started := started + 1) for _ in range(BATCH - len(runners))]
        elif not runners:
            break
        tick()
        finished, runners = _round(task, runners, ends[0] if ends else None)
        leading = [end for end, _ in finished if not ends or end.at.cost < ends[0].at.cost]
        checked = dict(zip(map(id, leading), _checked(task, leading), strict=True))
        for end, is_independent in finished:
            true, is_spurious = checked.get(id(end), (end, False))
            spurious += is_spurious
            is_better = not ends or true.at.cost < ends[0].at.cost - _ALIKE * resolution(true)
            improved = count if is_better else improved
            independent += [float(true.at.cost)] * is_independent
            ends = sorted([*ends, true], key=lambda end: end.at.cost)[: 4 * BATCH]
        if spurious >= _MOST_SPURIOUS:  # The search is fitting the integrator's error.
            task, spurious = finer(task), -BATCH - count
            runners += [_Runner(restarted(end.member), False) for end in _distinct(ends)[:BATCH]]
    last = descend_all(task, [restarted(r.member, gain=0.0) for r in runners], _ROUND_STEPS)
    ends += [end for end, _ in _checked(task, last)]
    ends = [end for end in ends if np.isfinite(end.at.cost)]
    return task, sorted(ends, key=lambda end: end.at.cost)


def _round(
    task: Task, runners: list[_Runner], best: Descent | None
) -> tuple[list[tuple[Descent, bool]], list[_Runner]]:
    """Some steps for each: those that have then finished, and those that go on."""
    tolerance = 1e-3 * (_SAME if best is None else min(resolution(best), 1e3))
    results = descend_all(task, [runner.member for runner in runners], _ROUND_STEPS, tolerance)
    finished, going = [], []
    for runner, result in zip(runners, results, strict=True):
        member, cost = result.member, float(result.at.cost)
        if np.isfinite(cost) and member.gain:
            gain = np.asarray(next(gain for gain in GAINS if gain < member.gain - 1e-3))
            going.append(runner._replace(member=restarted(member, gain=gain)))
            continue
        # One that could not catch up at its present pace gives its place to a new start.
        reach = cost - _MOST_ROUNDS_EACH * result.gained
        is_hopeless = best is not None and reach > best.at.cost + resolution(best)
        if result.is_done or is_hopeless or runner.rounds >= _MOST_ROUNDS_EACH:
            finished.append((result, runner.is_independent))
        else:
            going.append(_Runner(member, runner.is_independent, runner.rounds + 1))
    return finished, going


def _checked(task: Task, ends: list[Descent]) -> list[tuple[Descent, bool]]:
    """With the worse of their costs on these steps and on far shorter ones; and if those differ."""
    integrator = replace(task.integrator, substeps=np.asarray(4))
    again = descend_all(replace(task, integrator=integrator), [end.member for end in ends], 0)
    return [
        (
            a._replace(at=a.at._replace(cost=max(a.at.cost, b.at.cost))),
            bool(np.isfinite(a.at.cost) and abs(a.at.cost - b.at.cost) > 10 * resolution(a)),
        )
        for a, b in zip(ends, again, strict=True)
    ]


def resolution(end: Descent) -> float:
    """A difference in cost that means another optimum. Stated noise may be far off."""
    if not np.isfinite(end.at.cost):
        return _SAME
    squares = (end.at.misses / end.at.level) ** 2
    return _SAME * max(1e-6, float(np.sum(squares)) / max(np.count_nonzero(squares), 1))


def _is_explored(costs: list[float], best: Descent) -> bool:
    """Whether the best optimum keeps coming back.

    It must do so more often the more starts that took, and if its misses are not noise.
    """
    hits = int(np.sum(np.array(costs) < best.at.cost + _ALIKE * resolution(best)))
    if not hits:
        return False
    doubt = 4 if redundancy(best.at.misses, best.at.misses != 0) > 1 else 1
    return bool(hits >= 3 * doubt + np.log2(len(costs) / hits) * len(best.member.shared) / 4)


def _distinct(ends: list[Descent]) -> list[Descent]:
    costs = np.array([end.at.cost for end in ends], float)
    with np.errstate(invalid="ignore"):
        return [ends[k] for k in np.flatnonzero(np.diff(costs, prepend=-np.inf) > _SAME)] or ends


def _drawn(task: Task, first: Member, rng: np.random.Generator) -> Member:
    """Parameters up to a few decades from the guess, or near rates that suit the data's times."""
    space, count = task.space, len(first.shared)
    guess, decades = np.asarray(space.guess), rng.choice([0.5, 1.0, 2.0])
    moves = np.log(10) * decades * rng.standard_normal(count)
    if rng.random() < 0.3:
        rate = 3 / np.sum(task.course.steps, axis=1).max()
        moves += np.log(rate / np.maximum(np.abs(space.natural(guess)), 1e-300)) * (
            (guess != 0) | space.is_log
        )
    signs = np.where(rng.random(count) < np.where(guess == 0, 0.5, 0.1), -1, 1)
    plain = signs * np.where(guess == 0, 1, guess) * np.exp(moves)
    shared = np.where(space.is_log, guess + moves, plain)
    is_boxed = np.isfinite(space.high - space.low) & (np.asarray(space.high - space.low) < 40)
    anywhere = rng.uniform(*np.where(is_boxed, [space.low, space.high], 0))
    is_out = (shared < space.low) | (shared > space.high)
    shared = np.where(is_boxed & (is_out | (rng.random() < 0.25)), anywhere, shared)
    shared = np.clip(shared, space.low, space.high)
    return first._replace(shared=shared, own=first.own * _start_factors(task, first, rng))


def _start_factors(task: Task, first: Member, rng: np.random.Generator) -> np.ndarray:
    """Only the starts of unmeasured states are in doubt."""
    count = first.own.shape[1] - len(task.per_run)
    is_hidden = ~np.isin(task.law.open_starts(count), task.law.measured_states)
    return np.append(
        np.ones(len(task.per_run)), np.exp(1.5 * is_hidden * rng.standard_normal(count))
    )


def _varied(task: Task, parent: Member, first: Member, rng: np.random.Generator) -> Member:
    """With a few of its parameters drawn anew."""
    count = len(parent.shared)
    is_new = rng.random(count) < rng.uniform(1, 1 + count / 2) / max(count, 1)
    shared = np.where(is_new, _drawn(task, first, rng).shared, parent.shared)
    return restarted(parent, shared=shared)
