"""From the chosen candidate to a model: the solve on all the data, and the report."""

import math
from typing import Any

import numpy as np

from .._data import Trajectories
from .._filters import AbstractFilter
from .._kernels.polynomial import monomial_factors
from .._models import CANDIDATES, Field, Positivity, Recipe, Report
from .._numerics.status import MESSAGES, Status
from .._solvers import AbstractSolver, LowRank
from .candidate import LEAST_OUTLIER, OUTLIER_DEVIATIONS, Candidate, pick_centres
from .choice import Choice
from .layout import lay_out, usual_parts
from .prior import Prior
from .recording import Recording
from .shapes import with_final_shapes, without_slope_columns
from .step import step
from .tuning import noise_shares, noise_units

_FULL_DATA_STEPS = 6
# All the data supports more detail than the part that was used for tuning.
_RANK_GROWTH = 2


def finished_model(
    choice: Choice,
    prior: Prior,
    recording: Recording,
    data: Trajectories,
    order: int,
    filter: AbstractFilter | None,
    solver: AbstractSolver | None,
    positive_invariants: np.ndarray | None,
) -> Field:
    tuned = best = choice.candidates[choice.name]
    own_solver = LowRank(prior.rank, best.estimate.centres)
    if best.layout.recording is not recording:
        rank = prior.rank if solver is not None else _RANK_GROWTH * prior.rank
        best, own_solver = _on_all_data(best, recording, rank)
        best = with_final_shapes(best, prior) if choice.name == "sparse" else best
    if solver is None or (isinstance(solver, LowRank) and solver.centres is None):
        solver = own_solver
    expansion, posterior = best.estimate.expansion, best.scored.step.posterior
    if filter is not None or solver is not own_solver:
        if prior.is_default:
            best = best.with_hyper(kernel=without_slope_columns(expansion.kernel, prior))
        _, expansion, posterior, _ = step(
            best.estimate, best.layout.grid, best.layout.windows, solver, filter
        )
    if not np.isfinite(expansion.coefficients).all():
        raise RuntimeError(MESSAGES[Status.FACTORISATION_FAILED])

    names = _state_names(data.state_names, order, len(recording.spread))
    positivity = None
    if positive_invariants is not None:
        fastest = np.abs(np.linalg.eigvals(np.asarray(tuned.estimate.slopes))).max()
        applies = np.arange(len(names)) < recording.measured
        limit = np.asarray(max(2 / recording.usual_step, 3 * fastest))
        positivity = Positivity(limit, applies, positive_invariants)
    return Field(
        expansion=expansion,
        known=best.hyper.known,
        status=np.zeros((), np.int32),
        scale=recording.spread,
        recipe=Recipe(
            best.layout.windows.stencil, filter, best.hyper.noise, solver, best.estimate.penalty
        ),
        posterior=posterior,
        input_mode=data.input_mode,
        state_names=names,
        input_names=data.input_names,
        report=_report(choice, best, data, names),
        baseline=best.estimate.baseline,
        positivity=positivity,
    )


def _on_all_data(tuned: Candidate, recording: Recording, rank: int) -> tuple[Candidate, LowRank]:
    """Refine with the tuned hyperparameters, streaming over everything."""
    stencil = tuned.layout.windows.stencil
    layout = lay_out(recording, stencil, usual_parts(recording, stencil), recording.guess)
    states = np.asarray(layout.grid.chain.xs)
    distrust = np.zeros_like(states)
    distrust[layout.position] = recording.spikes**2
    solver = LowRank(rank, pick_centres(layout, states, rank, tuned.hyper.kernel))
    current = tuned._replace(layout=layout).changed(distrust=distrust)
    current = current.at(states, tuned.estimate.expansion)
    limit = max(OUTLIER_DEVIATIONS * tuned.noise_share, LEAST_OUTLIER) * recording.spread
    count = 0
    while True:
        current.tick()
        result = step(current.estimate, layout.grid, layout.windows, solver, None)
        states = np.asarray(result.states)
        move = np.sqrt(np.mean(((states - current.estimate.states) / recording.spread) ** 2))
        misses = np.where(np.asarray(layout.grid.counts) > 0, layout.grid.measured - states, 0)
        # The tuned field is a better guide than one solved from states that are still rough.
        current = current.at(states, result.expansion if count else tuned.estimate.expansion)
        current = current.changed(distrust=np.where(np.abs(misses) > limit, misses**2, 0))
        if count == _FULL_DATA_STEPS or (count and not move > tuned.noise_share / 5):
            return current._replace(scored=tuned.scored._replace(step=result)), solver
        count += 1


def _state_names(measured: tuple[str, ...], order: int, states: int) -> tuple[str, ...]:
    names = [f"{name}{'_dot' * k}" for k in range(order) for name in measured]
    return (*names, *(f"hidden{k}" for k in range(states - len(names))))


def _excitation(best: Candidate) -> np.ndarray:
    """The share of each input that the state and the other inputs do not explain."""
    recording, position = best.layout.recording, best.layout.position
    some = np.unique(np.linspace(0, len(position) - 1, 2000).astype(int))
    us = recording.samples.us[some]
    z = (np.asarray(best.estimate.states)[position[some]] - recording.centre) / recording.spread
    with_one = np.column_stack([np.ones(len(z)), z])
    bases = (
        with_one[:, monomial_factors(z.shape[1], d)].prod(axis=2)
        for d in (5, 3, 2, 1, 0)
        if math.comb(z.shape[1] + d, d) <= max(min(len(z) // 4, 60), 1)
    )
    basis = next(bases)
    shares = []
    for k, u in enumerate(us.T):
        regressors = np.hstack([basis, np.delete(us, k, axis=1)])
        left = u - regressors @ np.linalg.lstsq(regressors, u)[0]
        shares.append(np.linalg.norm(left) / max(np.linalg.norm(u), 1e-300))
    return np.array(shares)


def _report(choice: Choice, best: Candidate, data: Trajectories, names: tuple[str, ...]) -> Report:
    recording, windows = best.layout.recording, best.layout.windows
    # The contracting model's levels are settings, not estimates.
    noise = choice.candidates["smooth" if choice.name == "contracting" else choice.name].hyper.noise
    measurement, process, relative = noise_shares(noise, recording) * noise_units(recording)
    scores = {name: candidate.score for name, candidate in choice.candidates.items()}
    figures: dict[str, Any] = {
        "chosen": CANDIDATES.index(choice.name),
        "rollout_errors": [choice.errors.get(name, 0.0) for name in CANDIDATES],
        "neg_log_evidences": [scores.get(name, 0.0) for name in CANDIDATES],
        "tried": [name in choice.errors for name in CANDIDATES],
        "held_out": choice.held_out,
        "horizon": choice.horizon,
        "measurement_noise": measurement[: recording.measured],
        "relative_noise": relative[: recording.measured],
        "process_noise": process,
        "excitation": _excitation(best),
        "trajectories": len(data.present),
        "samples": np.sum(np.asarray(data.present)),
        "nodes": best.layout.parts.sum(),
        "lowered": np.sum(np.asarray(windows.lowered)),
        "gaps": recording.gaps,
        "outliers": np.count_nonzero(best.estimate.distrust),
    }
    return Report(
        **{name: np.asarray(figure) for name, figure in figures.items()},
        stencil=repr(windows.stencil),
        state_names=names,
        input_names=data.input_names,
    )
