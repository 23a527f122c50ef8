"""From the chosen candidate to a model: the solve on all the data, and the report."""

import math
from typing import Any

import numpy as np

from .._data import Trajectories
from .._engine.evidence import solved_about
from .._engine.inner_parameters import without_slopes
from .._filters import AbstractFilter
from .._kernels import DerivedTerms, terms_of
from .._kernels.polynomial import monomial_factors
from .._models import CANDIDATES, Field, Positivity, Recipe, Report
from .._models.lawful_equations import potential_names
from .._numerics.trees import replace
from .._solvers import AbstractSolver, LowRank
from .._symbolic import quoted
from .all_data import AllData, Tally
from .candidate import Candidate
from .choice import Choice
from .exact_coefficients import with_exact_coefficients
from .padding import padded_expansion, padded_posterior, whole_kernel
from .recording import Recording
from .terms.certainty import certainty
from .tuning import noise_shares, noise_units

_BYTES_PER_STATE = 1024


def finished_model(
    choice: Choice,
    rank: int,
    recording: Recording,
    data: Trajectories,
    order: int,
    filter: AbstractFilter | None,
    solver: AbstractSolver | None,
    positive_invariants: np.ndarray | None,
    mesh: Any,
) -> Field:
    tuned = choice.candidates[choice.name]
    best, solver, tally = _solved(tuned, rank, recording, filter, solver, mesh)

    names = state_names(data.state_names, order, len(recording.spread))
    positivity = None
    if positive_invariants is not None:
        slopes = np.asarray(tuned.point.jacobians)[:: len(names) // 8 + 1]
        fastest = np.abs(np.linalg.eigvals(slopes)).max()
        positivity = positivity_for(recording, len(names), fastest, positive_invariants)
    return Field(
        expansion=best.expansion,
        known=best.hyper.known,
        status=np.zeros((), np.int32),
        scale=recording.spread,
        recipe=Recipe(
            best.layout.windows.stencil, filter, best.hyper.noise, solver, best.problem.penalty
        ),
        posterior=best.posterior,
        input_mode=data.input_mode,
        state_names=names,
        input_names=data.input_names,
        report=_report(choice, recording, tally, data, names),
        baseline=best.problem.dynamics.given.baseline,
        positivity=positivity,
    )


def positivity_for(
    recording: Recording, states: int, fastest: float, invariants: np.ndarray
) -> Positivity:
    limit = np.asarray(max(2 / recording.usual_step, 3 * fastest))
    return Positivity(
        limit, np.arange(states) < recording.measured, invariants.reshape(len(invariants), states)
    )


def _solved(
    best: Candidate,
    rank: int,
    recording: Recording,
    filter: AbstractFilter | None,
    solver: AbstractSolver | None,
    mesh: Any,
) -> tuple[Candidate, AbstractSolver, Tally]:
    """The candidate with the padded field of all the data, by any filter and solver given."""
    prior = best.prior

    def bare(candidate: Candidate) -> Candidate:
        return candidate.with_hyper(kernel=without_slopes(candidate.hyper.kernel))

    def padded(candidate: Candidate) -> Candidate:
        candidate = candidate if filter is not None else with_exact_coefficients(candidate)
        own, posterior = candidate.expansion, candidate.posterior
        posterior = posterior and padded_posterior(posterior, own, prior)
        return replace(candidate, expansion=padded_expansion(own, prior), posterior=posterior)

    if best.layout.recording is not recording:
        all_data = AllData(best, recording, mesh)
        streaming = solver if isinstance(solver, LowRank) else LowRank(rank)
        best = all_data.refined(best, streaming)
        if isinstance(solver, LowRank | None):
            best = best if filter is None else all_data.filtered(bare(best), filter)
            return padded(best), replace(streaming, centres=best.centres), all_data.survey(best)[0]
        best = all_data.laid_out(best)

    layout, own = best.layout, LowRank(len(best.centres), best.centres)
    tally = Tally(
        layout.parts.sum(), *map(np.count_nonzero, (layout.windows.lowered, best.outliers))
    )
    if solver is None or (isinstance(solver, LowRank) and solver.centres is None):
        solver = own
    if filter is None and solver is own:
        return padded(best), solver, tally
    whole = best.with_hyper(kernel=whole_kernel(without_slopes(best.hyper.kernel), prior))
    solution = solved_about(whole.problem, layout.segment, best.point, solver, filter)
    return replace(best, expansion=solution.expansion, posterior=solution.posterior), solver, tally


def state_names(measured: tuple[str, ...], order: int, states: int) -> tuple[str, ...]:
    names = [f"{name}{'_dot' * k}" for k in range(order) for name in measured]
    return (*names, *(f"hidden{k}" for k in range(states - len(names))))


def excitation(recording: Recording, states: np.ndarray) -> np.ndarray:
    """The share of each input that the state and the other inputs do not explain."""
    some = np.unique(np.linspace(0, len(states) - 1, 2000).astype(int))
    us = recording.samples.us[some]
    z = (states[some] - recording.centre[: states.shape[1]]) / recording.spread[: states.shape[1]]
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


def noise_figures(choice: Choice, recording: Recording) -> dict[str, np.ndarray]:
    """The levels of the other candidates are settings, or take in their misfit."""
    name = "sparse" if choice.name == "sparse" else "smooth"
    noise = choice.candidates.get(name, choice.candidates["first pass"]).hyper.noise
    measurement, process, relative = noise_shares(noise, recording) * noise_units(recording)
    return {
        "measurement_noise": measurement[: recording.measured],
        "relative_noise": relative[: recording.measured],
        "process_noise": process,
    }


def _certainty(best: Candidate, states: tuple[str, ...], inputs: tuple[str, ...]) -> np.ndarray:
    """As bytes of a fixed number, so that two fits of one shape have one structure."""
    prior, text, size = best.prior, "", _BYTES_PER_STATE * len(states)
    if isinstance(terms := terms_of(prior.inner(best.hyper.kernel)), DerivedTerms):
        leads = np.argmax(
            (prior.directions == 1) & (np.count_nonzero(prior.directions, 1) == 1)[:, None], 0
        )
        rates = [f"d{quoted(states[k])}/dt" for k in leads]
        labels = [*potential_names(best.hyper.kernel, states + inputs), *rates, *rates]
        text = certainty(terms, labels[: len(terms.weights)], states + inputs)
    code = text.encode() if len(text.encode()) <= size else text.encode()[: size - 3] + b"..."
    return np.frombuffer(code.ljust(size, b"\0"), np.uint8)


def _report(
    choice: Choice, recording: Recording, tally: Tally, data: Trajectories, names: tuple[str, ...]
) -> Report:
    best = choice.candidates[choice.name]
    scores = {name: candidate.score for name, candidate in choice.candidates.items()}
    figures: dict[str, Any] = {
        "chosen": CANDIDATES.index(choice.name),
        "model_error": np.nan,  # Measured once the model is whole.
        "rollout_errors": [choice.errors.get(name, 0.0) for name in CANDIDATES],
        "neg_log_evidences": [scores.get(name, 0.0) for name in CANDIDATES],
        "tried": [name in choice.errors for name in CANDIDATES],
        "held_out": choice.held_out,
        "horizon": choice.horizon,
        "excitation": excitation(best.layout.recording, best.states[best.layout.position]),
        "trajectories": len(data.present),
        "samples": np.sum(np.asarray(data.present)),
        "nodes": tally.nodes,
        "lowered": tally.lowered,
        "gaps": recording.gaps,
        "outliers": tally.outliers,
        "terms": _certainty(best, names, data.input_names),
    } | noise_figures(choice, recording)
    return Report(
        **{name: np.asarray(figure) for name, figure in figures.items()},
        assessment=None,
        stencil=repr(best.layout.windows.stencil),
        state_names=names,
        input_names=data.input_names,
    )
