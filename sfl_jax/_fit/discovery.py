"""Learning a field: by the engine, by simulation where that is better, or with hidden states."""

import functools
from typing import Any

import numpy as np

from .._engine.separated import MOST_COUPLED_STATES
from .._judging.assessment import Doubt
from .._kernels import Terms
from .._models import CANDIDATES, Field
from .._numerics.trees import as_dtype, replace
from .._regression.linear import check_penalty
from .._solvers import Exact, LowRank
from .choice import LEAST_SAMPLES_TO_SPLIT, Choice, best_candidate
from .contest import Contest, Entry, winner
from .finish import excitation, finished_model, noise_figures, positivity_for, state_names
from .growth import final_rank, with_rank
from .kernel_model import untrained
from .layout import default_stencil, first_layout, tuning_size, usual_parts
from .prior import make_prior
from .recording import Recording, record
from .request import Request
from .simulated.equation import polished_entries
from .simulated.networks import MOST_STATES, rivals
from .simulated.trials import Trials
from .verification import verified_model

# Past this, coupling the states is slow, and used only for what needs it.
_QUICKLY_COUPLED_STATES = 12
# Hidden states are fitted on at most this many samples, in pieces if there are more.
_MOST_SIMULATED, _PIECE = 4096, 512
_MOST_HIDDEN, _MOST_POLISHED = 4, 24


def learned_model(request: Request) -> Field:
    data = request.data
    invariants = _invariants(request.conserve, request.states)
    recording = record(data, request.order, request.hidden, request.affine)
    _check_against_data(recording, request.known, invariants, request.positive, data.state_names)
    check_penalty(request.penalty, recording.scales.sample)
    can_split = recording.samples.linked.sum() >= LEAST_SAMPLES_TO_SPLIT
    if request.hidden and request.is_open and can_split and request.states <= MOST_STATES:
        request.announce("Simulating")
        if entries := rivals(_trials(request, Contest.of(_some(recording))), request.equation):
            errors = {entry.name: entry.error for entry in sorted(entries, key=lambda e: -e.error)}
            return _finished_rival(request, recording, winner(entries), errors)
    return _by_the_engine(request, recording, invariants)


def with_chosen_hidden(request: Request) -> Field:
    """With no hidden states if that is good enough, or else as many as a linear model needs."""
    plain, entries = learned_model(request), []
    assert plain.report is not None and plain.report.assessment is not None
    assessment = plain.report.assessment
    if not plain.report.held_out or assessment.verdict == "good":
        return plain
    for hidden in range(1, min(_MOST_HIDDEN, MOST_STATES - request.states) + 1):
        request.announce(f"Trying {hidden} hidden")
        recording = record(request.data, request.order, hidden, request.affine)
        trials = _trials(request._replace(hidden=hidden), Contest.of(_some(recording)))
        found = rivals(trials, request.equation, only_linear=True)
        if not found or winner([*entries, best := winner(found)]) is not best:
            break
        entries.append(best)
    model = learned_model(request._replace(hidden=len(entries))) if entries else plain
    assert model.report is not None and model.report.assessment is not None
    return model if model.report.assessment.compared[0] < 0.9 * assessment.compared[0] else plain


def _some(recording: Recording) -> Recording:
    count = len(recording.guess)
    if count <= _MOST_SIMULATED:
        return recording
    firsts = np.linspace(0, count - _PIECE, _MOST_SIMULATED // _PIECE).astype(int)
    return recording.select((firsts[:, None] + np.arange(_PIECE - 1)).ravel())


def _trials(request: Request, contest: Contest) -> Trials:
    names = functools.partial(state_names, request.data.state_names, request.order)
    return Trials.of(contest, request.data, request.order, names, request.tick)


def _finished_rival(
    request: Request, recording: Recording, entry: Entry, errors: dict[str, float]
) -> Field:
    request.announce("Finishing")
    assert entry.finish is not None
    model, errors = entry.finish(), errors | {entry.name: entry.error}
    figures = {
        "rollout_errors": [errors.get(name, 0.0) for name in CANDIDATES],
        "tried": [name in errors for name in CANDIDATES],
        "held_out": True,
        "gaps": recording.gaps,
        "trajectories": len(request.data),
        "samples": np.sum(request.data.present),
        "excitation": excitation(
            recording, recording.guess[:, : len(recording.spread) - recording.hidden]
        ),
    }
    model = replace(
        model, report=replace(model.report, **{k: np.asarray(x) for k, x in figures.items()})
    )
    if request.positive:
        assert model.estimate is not None
        states, fastest = len(model.scale), float(model.estimate.habits.density)
        model = replace(
            model, positivity=positivity_for(recording, states, fastest, np.zeros((0, states)))
        )
    return as_dtype(model, np.float32) if request.narrow else model


def _by_the_engine(request: Request, recording: Recording, invariants: np.ndarray) -> Field:
    kernel, solver, states = request.kernel, request.solver, request.states
    coupled = _couples(recording, kernel, request.penalty, solver, len(invariants))
    prior = make_prior(recording, kernel, request.order, request.learn, invariants, coupled)
    prior = prior._replace(must_be_equation=request.equation or isinstance(kernel, Terms))
    if request.positive and request.known is None:
        prior = prior.kept_positive(recording.measured)
    if isinstance(solver, LowRank):
        prior = prior._replace(rank=solver.rank)
    most_nodes = tuning_size(states, prior.weight_count(recording.scales.sample))
    layout = first_layout(recording, request.stencil or default_stencil(recording), most_nodes)
    is_whole = layout.recording is recording
    if isinstance(solver, Exact):  # It would otherwise refuse only after all the tuning.
        nodes = layout.size if is_whole else usual_parts(recording, layout.windows.stencil).sum()
        solver.require_room(int(nodes) * states, 1, layout.grid.measured.dtype)
    start = untrained(layout, prior, request.noise, request.known, request.penalty, request.tick)
    rank = prior.rank if solver is not None else final_rank(prior, len(recording.guess))

    def finish(choice: Choice, recording: Recording = recording) -> tuple[Field, Choice]:
        choice = with_rank(choice, rank, is_last=is_whole)
        kept_positive = invariants if request.positive else None
        given = request.data, request.order, request.filter, solver, kept_positive, request.mesh
        return finished_model(choice, rank, recording, *given), choice

    def simulated(contest: Contest, choice: Choice) -> list[Entry]:
        if not request.is_open or states > MOST_STATES:
            return []
        entries = rivals(trials := _trials(request, contest), request.equation)
        # An equation with many terms has no simplicity to offer, and takes long to compile.
        if "sparse" in choice.candidates and choice.candidates["sparse"].freedom < _MOST_POLISHED:
            tuned_on = choice.candidates["sparse"].layout.recording
            entries += polished_entries(trials, finish(choice._replace(name="sparse"), tuned_on)[0])
        return entries

    # On a part of the data, the nodes must stay as the whole will have them.
    most_nodes = most_nodes if is_whole and coupled else None
    # The other candidates of a user's `Terms` hold the whole library.
    choice = best_candidate(start, most_nodes, simulated, request.announce)
    if choice.entry is not None and choice.entry.finish is not None:
        model = _finished_rival(request, recording, choice.entry, choice.errors)
        assert model.report is not None and model.report.assessment is not None
        if choice.name != "sparse" and Doubt.MISFIT not in model.report.assessment.found:
            return model
        # The engine tells process noise from that of the measurements, where shooting cannot.
        levels = as_dtype(noise_figures(choice, recording), model.scale.dtype)
        return replace(model, report=replace(model.report, **levels))
    request.announce("Finishing")
    return verified_model(choice, finish, request.data, request.narrow)


def _couples(recording: Recording, kernel: Any, penalty: Any, solver: Any, invariants: int) -> bool:
    """Whether to solve for all states at once, under the whole covariance of their equations."""
    states = len(recording.spread)
    needs = {
        "a penalty": penalty is not None,
        "a matrix-valued kernel": kernel and kernel.kind(recording.scales.sample) == "matrix",
        "a solver other than `LowRank`": not isinstance(solver, LowRank | None),
    }
    if states <= MOST_COUPLED_STATES:
        gains = invariants > 0 or recording.measured < states
        return states <= _QUICKLY_COUPLED_STATES or gains or any(needs.values())
    for name in filter(needs.get, needs):
        raise ValueError(
            f"With {name}, `fit` handles up to {MOST_COUPLED_STATES} states, and this model would "
            f"have {states}. Leave it out, reduce the dimension, or use `solve`."
        )
    return False


def _invariants(conserve: Any, states: int) -> np.ndarray:
    if conserve is None:
        return np.zeros((0, states))
    rows = np.atleast_2d(np.asarray(conserve, float))
    if rows.ndim != 2 or rows.shape[1] != states or not np.isfinite(rows).all():
        raise ValueError(
            f"`conserve` must be rows of {states} finite weights, one per state; got {conserve!r}."
        )
    return rows


def _check_against_data(
    recording: Recording, known: Any, invariants: np.ndarray, positive: bool, names: tuple[str, ...]
) -> None:
    if known is not None:
        rates = np.asarray(recording.scales.sample.evaluate(known))
        if not np.isfinite(rates).all():
            raise ValueError("`known` is not finite on the data. Guard its domain.")
        if np.any(
            np.abs(rates @ invariants.T) > 1e-6 * np.abs(rates).max(axis=0) @ np.abs(invariants.T)
        ):
            raise ValueError("`known` itself changes a quantity in `conserve`, so it cannot hold.")
    if positive:
        # Noise may push a small positive quantity below zero, but not most of it.
        for name, column in zip(names, recording.samples.xs.T, strict=False):
            if np.nanquantile(column, 0.05) < -np.nanstd(column) / 2:
                raise ValueError(f"`positive=True`, but {name} is clearly negative in the data.")
