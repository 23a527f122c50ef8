"""The first pass, and its refinement with a smooth kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._numerics.trees import replace
from .._solvers import Expansion, Noise
from .candidate import Candidate, pick_centres
from .layout import Layout
from .prior import Prior
from .step import Estimate, Hyperparameters
from .tuning import Space, noise_from_shares

_MOST_ROUNDS = 5
_EVALUATIONS = 15


def untrained(
    layout: Layout,
    prior: Prior,
    noise: Noise | None,
    known: Any,
    penalty: Any,
    tick: Callable[[], Any],
) -> Candidate:
    recording, states = layout.recording, np.asarray(layout.grid.chain.xs)
    rough = np.clip(recording.roughness / recording.spread, 1e-3, 0.5)
    rough[recording.measured :] = rough.max()
    guessed = noise_from_shares([rough, rough / 3 + 3e-3, rough / 3], recording)
    hyper = Hyperparameters(prior.kernel, guessed if noise is None else noise, known)
    centres = pick_centres(layout, states, prior.rank)
    nothing = Expansion(prior.kernel, centres, np.zeros(prior.coefficient_shape(centres)), True)
    distrust = np.zeros_like(states)
    distrust[layout.position] = recording.spikes**2
    estimate = Estimate(
        hyper, prior.baseline, penalty, centres, None, None, states, distrust, recording.spread
    )  # pyright: ignore[reportArgumentType]
    space = Space.around(hyper, recording, noise is None)
    return Candidate(layout, estimate, space, tick).at(states, nothing)


def first_pass(start: Candidate) -> Candidate:
    """One regression, which knows nothing yet of the field's Jacobian."""
    layout = start.layout
    if not layout.recording.hidden:
        return start.tuned(6, noise=False)
    # Left free from the start, a hidden state would collapse. Its guess counts as measured first.
    guessed = np.zeros(layout.grid.counts.shape, bool)
    guessed[layout.position, -layout.recording.hidden :] = True
    measured = np.where(guessed, layout.grid.chain.xs, layout.grid.measured)
    grid = replace(layout.grid, measured=measured, counts=np.asarray(layout.grid.counts) + guessed)
    pinned = start._replace(layout=layout._replace(grid=grid)).tuned(6, noise=False)
    return pinned.settled(3).tuned(_EVALUATIONS)._replace(layout=layout)


def smooth_candidate(first: Candidate, most_nodes: int | None) -> Candidate:
    """Rounds of refining and tuning. With `most_nodes`, the nodes are placed anew on the way."""
    current, last = first, np.inf
    for count in range(_MOST_ROUNDS):
        current = current.settled(5).tuned(_EVALUATIONS)
        if not np.isfinite(current.score):
            break
        gain, last = last - current.score, current.score
        trusted = current.estimate.distrust == 0
        current = current.screened()
        changed = np.sum(trusted != (current.estimate.distrust == 0))
        outliers_stand = changed <= 0.1 * np.sum(~trusted)
        if abs(gain) < 15 * current.negligible and outliers_stand:
            break
        if count == 0 or (count == 1 and (current.noise_share < 1e-3 or not outliers_stand)):
            current = (current.regridded(most_nodes) if most_nodes else current).recentred()
    return current.settled(3)
