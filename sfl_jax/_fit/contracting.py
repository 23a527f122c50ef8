"""The candidate for data that no differential equation fits closely.

There the evidence favours fields that predict the next step, and whose rollouts drift away. This
candidate pulls the state back towards the data wherever the kernel does not say otherwise, and
its few settings are chosen by rollouts on held-out data.
"""

import itertools
from typing import Any

import jax
import numpy as np

from .._kernels import RBF, Polynomial
from .._models import Baseline
from .._numerics.trees import replace
from .candidate import Candidate
from .layout import Layout, lay_out
from .tuning import noise_from_shares

# Per time scale of the data, and in spreads.
_PULLS = (2.0, 1.0, 4.0)
_LENGTHSCALES = (1.5, 1.0, 2.2)
_MEASUREMENT_NOISE = 0.1
_PROCESS_NOISE = 0.15
_REFIT_STEPS = 3


def training_layout(smooth: Candidate, is_held_out: np.ndarray) -> Layout:
    layout, index = smooth.layout, np.flatnonzero(~is_held_out)
    subset, states = layout.recording.select(index), smooth.states[layout.position[index]]
    parts = np.where(subset.samples.linked, layout.parts[index], 1)
    return lay_out(subset, layout.windows.stencil, parts, states, layout.size)


def solved_afresh(candidate: Candidate, refine: bool = True) -> Candidate:
    """With its hyperparameters alone: its states and its field belong to another problem."""
    return candidate.unlearned().recentred().settled(_REFIT_STEPS if refine else 0)


def contracting_candidates(smooth: Candidate) -> list[Candidate]:
    """One for each setting, still unsolved. The middle setting comes first."""
    return [_with_setting(smooth, *s) for s in itertools.product(_PULLS, _LENGTHSCALES)]


def _with_setting(smooth: Candidate, pull: float, lengthscale: float) -> Candidate:
    prior = smooth.prior
    recording = smooth.layout.recording
    scales, spread = recording.scales, recording.spread
    rate = float(np.sqrt(np.mean((scales.amplitude / spread) ** 2)))
    directions = prior.directions / spread[:, None]
    matrix = -pull * rate * spread[:, None] * (directions @ np.linalg.pinv(directions)) / spread
    baseline = Baseline(prior.baseline.matrix + matrix, -matrix @ recording.centre)

    def reset(part: Any) -> Any:
        if isinstance(part, Polynomial):  # It would undo the pull far from the data.
            return replace(part, log_variance=part.log_variance - 60)
        if not isinstance(part, RBF):
            return part
        width = np.log(lengthscale * scales.spread[: part.log_lengthscale.shape[-1]])
        variance = part.log_variance + np.log1p(pull**2)
        return replace(
            part, log_lengthscale=0 * part.log_lengthscale + width, log_variance=variance
        )

    parts = jax.tree.map(
        reset, prior.kernel, is_leaf=lambda part: isinstance(part, RBF | Polynomial)
    )
    noise = smooth.hyper.noise
    if smooth.space.noise_offset is not None:
        process = _PROCESS_NOISE * np.sqrt(rate * recording.usual_step)
        noise = noise_from_shares(np.array([[_MEASUREMENT_NOISE], [process], [0]]), recording)
    given = replace(smooth.problem.dynamics.given, baseline=baseline)
    return replace(
        smooth.with_hyper(kernel=parts, noise=noise).with_dynamics(given=given), cost=0.0
    )
