"""The first pass, and its refinement with a smooth kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._numerics.trees import replace
from .._solvers import Expansion, Noise
from .candidate import Candidate, pick_centres
from .layout import Layout, lay_out
from .parts import Part
from .prior import Prior
from .recording import filled
from .step import Estimate, Hyperparameters
from .tuning import Space, noise_from_shares

_MOST_ROUNDS = 4
_MOST_RESTARTS = 2
# In spreads. An outlier this large is worth starting again without.
_GROSS = 0.3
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
    centres = pick_centres(*layout.nodes(states), prior.rank, prior.kernel)
    nothing = Expansion(prior.kernel, centres, np.zeros(prior.coefficient_shape(centres)), True)
    distrust = np.zeros_like(states)
    distrust[layout.position] = recording.spikes**2
    estimate = Estimate(
        hyper,
        prior.baseline,
        penalty,
        centres,
        None,
        None,
        None,
        states,
        distrust,
        recording.spread,
        prior.units,
    )
    space = Space.around(hyper, recording, noise is None)
    part = Part.SMOOTH if prior.is_default else Part.WHOLE
    return Candidate(layout, estimate, space, part, tick).at(states, nothing, loosen=False)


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
    pinned = replace(start, layout=layout._replace(grid=grid)).tuned(6, noise=False)
    return replace(pinned.settled(3).tuned(_EVALUATIONS), layout=layout)


def rough_candidates(start: Candidate) -> tuple[Candidate, Candidate]:
    """The first pass, and a refinement that is good enough to select terms from."""
    restarts = 0
    while True:
        first = first_pass(start)
        if not np.isfinite(first.score):
            raise RuntimeError(
                "The first factorisation of `fit` failed. Check that the kernel and `known` are "
                "finite and smooth on the data, and that a given `noise` is not far too small."
            )
        current = _round(first, coarse=True)
        found = (current.estimate.distrust > 0) & (start.estimate.distrust == 0)
        gross = current.estimate.distrust > (_GROSS * start.estimate.spread) ** 2
        if restarts == _MOST_RESTARTS or not np.any(found & gross):
            return first, current
        start = _without_outliers(start, current)  # They have bent the kernel beyond repair.
        restarts += 1


def polished(current: Candidate, most_nodes: int | None) -> Candidate:
    """The smooth model at its best. With `most_nodes`, the nodes are placed anew."""
    for count in range(_MOST_ROUNDS):
        if not np.isfinite(current.score):
            break
        before = current
        if count == 0 or (count == 1 and current.noise_share < 1e-3):
            current = current.regridded(most_nodes).recentred()
        current = _round(current)
        outliers = [np.count_nonzero(each.estimate.distrust) for each in (before, current)]
        if (
            abs(before.score - current.score) < 15 * current.negligible
            and np.ptp(outliers) <= outliers[0] / 10
        ):
            break
    return current.settled(3)


def _round(candidate: Candidate, coarse: bool = False) -> Candidate:
    tuned = candidate.settled(3 if coarse else 5).tuned(_EVALUATIONS, coarse=coarse)
    return tuned.screened() if np.isfinite(tuned.score) else tuned


def _without_outliers(start: Candidate, screened: Candidate) -> Candidate:
    layout, distrust = start.layout, screened.estimate.distrust
    guess = np.asarray(start.estimate.states)[layout.position]
    guess = filled(layout.recording.samples, np.where(distrust[layout.position] > 0, np.nan, guess))
    layout = lay_out(layout.recording, layout.windows.stencil, layout.parts, guess, layout.size)
    return start.changed(distrust=distrust).on(layout).recentred()
