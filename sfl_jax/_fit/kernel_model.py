"""The first pass, and its refinement with a smooth kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.dynamics import Dynamics, Given
from .._engine.evidence import Hyperparameters
from .._engine.problem import Problem
from .._numerics.trees import replace
from .._solvers import Noise, Penalty
from .candidate import Candidate, pick_centres
from .layout import Layout
from .prior import Prior
from .tuning import Space, first_noise_shares, noise_from_shares

_MOST_ROUNDS = 4
_EVALUATIONS = 15


def untrained(
    layout: Layout,
    prior: Prior,
    noise: Noise | None,
    known: Any,
    penalty: Penalty | None,
    tick: Callable[[], Any],
) -> Candidate:
    recording, states = layout.recording, np.asarray(layout.grid.chain.xs)
    guessed = noise_from_shares(first_noise_shares(recording), recording)
    nodes = layout.nodes(states)
    centres = pick_centres(*nodes, prior.rank, prior.kernel)
    problem = Problem(
        Dynamics(Given(known, prior.baseline), prior.kernel, centres),
        guessed if noise is None else noise,
        recording.spread,
        penalty=penalty and penalty.placed(*nodes),
        units=prior.units,
    )
    space = Space.around(Hyperparameters.of(problem), recording, noise is None)
    return Candidate(prior, layout, problem, space, tick, states)


def first_pass(start: Candidate) -> Candidate:
    """One regression, which knows nothing yet of the field's Jacobian."""
    layout = start.layout
    if not layout.recording.hidden:
        return start.tuned(4, noise=False, coarse=True)
    # Left free from the start, a hidden state would collapse. Its guess counts as measured first.
    guessed = np.zeros(layout.grid.counts.shape, bool)
    guessed[layout.position, -layout.recording.hidden :] = True
    measured = np.where(guessed, layout.grid.chain.xs, layout.grid.measured)
    grid = replace(layout.grid, measured=measured, counts=np.asarray(layout.grid.counts) + guessed)
    pinned = replace(start, layout=layout._replace(segment=replace(layout.segment, grid=grid)))
    return replace(pinned.tuned(6, noise=False).settled(3).tuned(_EVALUATIONS), layout=layout)


def rough_candidates(start: Candidate) -> tuple[Candidate, Candidate]:
    """The first pass, and a refinement that is good enough to select terms from."""
    first = first_pass(start)
    if not np.isfinite(first.score):
        raise RuntimeError(
            "The first factorisation of `fit` failed. Check that the kernel and `known` are "
            "finite and smooth on the data, and that a given `noise` is not far too small."
        )
    return first, _round(first.settled(8), coarse=True)


def polished(current: Candidate, most_nodes: int | None) -> Candidate:
    """The smooth model at its best. With `most_nodes`, the nodes are placed anew."""
    for count in range(_MOST_ROUNDS):
        if not np.isfinite(current.score):
            break
        if count == 0 or (count == 1 and current.noise_share < 1e-3):
            current = current.regridded(most_nodes).recentred().settled(8)
        before, current = current, _round(current)
        if before.score - current.score < 15 * current.negligible:
            break
    return current


def _round(candidate: Candidate, coarse: bool = False) -> Candidate:
    return candidate.improved(lambda one: one.settled(8), _EVALUATIONS, coarse=coarse)
