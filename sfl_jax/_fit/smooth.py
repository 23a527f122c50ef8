"""The first pass, and its refinement with a smooth kernel."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from .._solvers import Expansion, Noise
from .candidate import Candidate, pick_centres
from .layout import Layout
from .prior import Prior
from .step import Estimate, Hyperparameters
from .tuning import Space, noise_from_shares

_MOST_ROUNDS = 6
_EVALUATIONS = 15
# Nats. A round that gains less is the last.
_WORTHWHILE_GAIN = 2.0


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
    values = eqx.filter_eval_shape(
        type(prior.kernel).features, prior.kernel, centres, centres
    ).values
    groups = 1 if values.shape[2] > 1 else prior.directions.shape[1]
    nothing = Expansion(prior.kernel, centres, np.zeros((groups, values.shape[3], 1)), True)  # pyright: ignore[reportArgumentType]
    distrust = np.zeros_like(states)
    distrust[layout.position] = recording.spikes**2
    estimate = Estimate(
        hyper, prior.baseline, penalty, centres, None, None, states, distrust, recording.spread
    )  # pyright: ignore[reportArgumentType]
    space = Space.around(hyper, recording, noise is None)
    return Candidate(layout, estimate, space, tick).at(states, nothing)


def first_pass(start: Candidate) -> Candidate:
    """One regression, which knows nothing yet of the field's Jacobian."""
    return start.tuned(6, noise=False)


def smooth_candidate(first: Candidate, may_regrid: bool) -> Candidate:
    current, last = first, np.inf
    for round_ in range(_MOST_ROUNDS):
        current = current.settled(5).tuned(_EVALUATIONS)
        if not np.isfinite(current.score):
            break
        gain, last = last - current.score, current.score
        screened = current.screened()
        same_outliers = np.array_equal(
            screened.estimate.distrust > 0, current.estimate.distrust > 0
        )
        if round_ > 0 and abs(gain) < _WORTHWHILE_GAIN and same_outliers:
            break
        current = screened
        if round_ == 0 or (round_ == 1 and (current.noise_share < 1e-3 or not same_outliers)):
            current = (current.regridded() if may_regrid else current).recentred()
    return current.settled(3)
