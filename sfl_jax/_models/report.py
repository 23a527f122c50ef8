"""What `fit` chose and measured."""

import itertools
import textwrap

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from .._judging.assessment import Assessment
from .._numerics.names import display_names
from .._numerics.trees import Stored

CANDIDATES = ("first pass", "smooth", "sparse", "contracting", "linear", "network", "stated")

# Below this share, the input is in effect constant or a function of the state.
_LEAST_EXCITATION = 0.05
# Rollouts that miss by this share of the spread explain too little, however white their misses are.
UNEXPLAINED = 0.5


class Report(eqx.Module):
    """Everything is an array, so that two fits of the same shape share their compiled code.

    Attributes:
        model_error: Of the model that was returned, on the training data: the RMS gap between
            rollouts and measurements, over each state's spread. It includes the measurement noise.
        rollout_errors: The same for each of `CANDIDATES`, as they were when compared.
        neg_log_evidences: Of each candidate, in nats. That of the first pass is not comparable.
        tried: Which candidates were fitted; the figures of the others are zero.
        held_out: Whether they were compared on data that they were not solved on.
        horizon: The typical duration of a rollout.
        excitation: The share of each input's size that no smooth function of the state explains.
        terms: How sure each selected term is, as the bytes of a text, padded with zeros.
        assessment: What the verdict rests on. A model from a file of version 1 has none.
    """

    chosen: Int[Stored, ""]
    model_error: Float[Stored, ""]
    rollout_errors: Float[Stored, " candidates"]
    neg_log_evidences: Float[Stored, " candidates"]
    tried: Bool[Stored, " candidates"]
    held_out: Bool[Stored, ""]
    horizon: Float[Stored, ""]
    measurement_noise: Float[Stored, " measured"]
    relative_noise: Float[Stored, " measured"]
    process_noise: Float[Stored, " n"]
    excitation: Float[Stored, " m"]
    trajectories: Int[Stored, ""]
    samples: Int[Stored, ""]
    nodes: Int[Stored, ""]
    lowered: Int[Stored, ""]
    gaps: Int[Stored, ""]
    outliers: Int[Stored, ""]
    terms: UInt8[Stored, " bytes"]
    assessment: Assessment | None
    stencil: str = eqx.field(static=True)
    state_names: tuple[str, ...] = display_names()
    input_names: tuple[str, ...] = display_names()

    @property
    def choice(self) -> str:
        return CANDIDATES[int(self.chosen)]

    @property
    def verdict(self) -> str:
        """`"good"`, `"approximate"` or `"poor"`; `"unknown"` for a file of version 1."""
        return "unknown" if self.assessment is None else self.assessment.verdict

    @property
    def reason(self) -> str:
        """Why it has that verdict, and what to try."""
        return "Fit it again for one." if self.assessment is None else self.assessment.reason

    @property
    def rollout_error(self) -> float:
        """`model_error` as a number."""
        return float(self.model_error)

    @property
    def warnings(self) -> list[str]:
        found = [
            f"f and g cannot be told apart: the input {name} is constant or a function of the "
            "state. Record data in which it varies independently."
            for name, share in zip(self.input_names, np.asarray(self.excitation), strict=True)
            if share < _LEAST_EXCITATION
        ]
        if max(self.rollout_error, np.asarray(self.rollout_errors)[int(self.chosen)]) > UNEXPLAINED:
            found.append(
                "Rollouts explain little of the data. It may be very noisy, too coarsely sampled, "
                "or driven by something unmeasured: consider `order=2`, `hidden=` or inputs."
            )
        return found

    def __repr__(self) -> str:
        where = "held-out" if self.held_out else "training"
        runs = "trajectory" if self.trajectories == 1 else "trajectories"
        lines = [
            textwrap.fill(f"Verdict: {self.verdict}. {self.reason}", 100),
            "",
            f"Chose the {self.choice} model.",
            f"Rollout error: {self.rollout_error:.3g} of each state's spread, noise included, "
            f"over {float(self.horizon):.3g} time units of training data.",
            f"Data: {self.samples} samples in {self.trajectories} {runs}; "
            f"{self.outliers} outliers set aside; {self.gaps} long gaps left unbridged.",
            f"Steps: {self.stencil} on {self.nodes} nodes; {self.lowered} at lower order.",
            "",
            f"{'candidate':<14}{where + ' error':>14}{'-log evidence':>15}",
        ]
        errors, scores = np.asarray(self.rollout_errors), np.asarray(self.neg_log_evidences)
        for k in np.flatnonzero(self.tried):
            score = f"{scores[k]:.1f}" if k and scores[k] else "-"
            lines.append(f"{CANDIDATES[k]:<14}{errors[k]:>14.3g}{score:>15}")
        width = max(14, *(len(name) + 1 for name in self.state_names))
        lines += ["", f"{'noise':<{width}}{'measurement':>14}{'relative':>15}{'process':>12}"]
        levels = map(np.asarray, (self.measurement_noise, self.relative_noise, self.process_noise))
        measurement, relative, process = ([f"{x:.2g}" for x in level] for level in levels)
        rows = itertools.zip_longest(
            self.state_names, measurement, relative, process, fillvalue="-"
        )
        lines += [f"{name:<{width}}{a:>14}{b:>15}{c:>12}" for name, a, b, c in rows]
        if terms := np.asarray(self.terms).tobytes().rstrip(b"\0").decode(errors="ignore"):
            lines += ["", terms]
        return "\n".join(lines + [f"\nWarning: {warning}" for warning in self.warnings])
