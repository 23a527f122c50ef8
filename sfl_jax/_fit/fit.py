from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._data import Trajectories
from .._engine.separated import MOST_COUPLED_STATES
from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._models import Field
from .._numerics.device import has_float64
from .._numerics.status import raise_on_failure
from .._numerics.trees import as_dtype, as_module, is_traced, require_count
from .._regression.linear import check_penalty, expect
from .._solvers import AbstractSolver, Exact, LowRank, Noise
from .._stencils import AbstractStencil
from .all_data import agreed
from .choice import Choice, best_candidate
from .finish import finished_model
from .growth import final_rank, with_rank
from .kernel_model import untrained
from .layout import default_stencil, first_layout, tuning_size, usual_parts
from .prior import make_prior
from .progress import progress_bar
from .recording import Recording, record
from .threads import one_blas_thread
from .verification import verified_model

MOST_STATES = 100
# Past this, coupling the states is slow, and used only for what needs it.
_QUICKLY_COUPLED_STATES = 12


def fit(
    data: Trajectories,
    *,
    order: int = 1,
    hidden: int = 0,
    known: Callable[..., Any] | None = None,
    learn: Sequence[int] | None = None,
    conserve: Any = None,
    positive: bool = False,
    affine: bool = True,
    kernel: AbstractKernel | None = None,
    penalty: Any = None,
    stencil: AbstractStencil | None = None,
    filter: AbstractFilter | None = None,
    noise: Noise | None = None,
    solver: AbstractSolver | None = None,
    progress: bool | None = None,
) -> Field:
    """Learn a field from trajectories, choosing whatever is not given.

    It estimates the true states and the noise together with the field, tries smooth and sparse
    models, and returns the best. `model.report` says what it chose. It runs on the host, so it
    cannot be traced: under `jit` or `grad`, use `solve` and `refine`. Under `jax.set_mesh`, the
    devices share the passes over large data.

    Args:
        data: The measurements.
        order: 2 if only positions are measured. The state is then all positions, followed by
            all velocities.
        hidden: How many more states to add, never measured and placed last.
        known: A given part of the field, `known(x, u)`. If it is a module, its floating arrays
            are tuned too, and `model.known` holds the result.
        learn: The rows of the field to learn; the others are `known` alone.
        conserve: Rows `c` for which `c · x` stays constant.
        positive: Keep the measured states positive.
        affine: Whether the field is `f(x) + g(x) u`, or any `F(x, u)`. A kernel of your own,
            other than `Terms`, decides this itself.
        kernel: Use this structure alone. Its hyperparameters start from the data's scales and
            are tuned. From `Terms`, a few terms are selected.
        penalty: A soft constraint, as in `solve`.
        stencil: By default `CentredAdams(6)`, or fewer nodes with held inputs.
        filter: Apply this filter, as given, to the final whitened problem. By default the model
            is the posterior mean.
        noise: Use these levels in place of learned ones.
        solver: For the final problem; `LowRank` also sets the rank while tuning.
        progress: Show a progress bar. By default, only in a terminal or notebook.
    """
    expect(data, Trajectories, "data", "`sfl.Trajectories(ts, xs)`")
    expect(kernel, AbstractKernel | None, "kernel", "a kernel such as `sfl.RBF()`")
    expect(stencil, AbstractStencil | None, "stencil", "a stencil such as `sfl.CentredAdams(4)`")
    expect(filter, AbstractFilter | None, "filter", "a filter such as `sfl.Tikhonov(1e-3)`")
    expect(noise, Noise | None, "noise", "`sfl.Noise(measurement=...)`")
    expect(solver, AbstractSolver | None, "solver", "a solver such as `sfl.LowRank(512)`")
    if is_traced((data, known, kernel, filter, noise)):
        raise TypeError("`fit` cannot run under `jit`, `vmap` or `grad`. Use `solve` and `refine`.")
    raise_on_failure(data.status)
    require_count(order, "order")
    require_count(hidden, "hidden", 0)
    states = order * data.xs.shape[-1] + hidden
    if states > MOST_STATES:
        raise ValueError(
            f"`fit` handles up to {MOST_STATES} states, and this model would have {states}. "
            "Reduce the dimension first, or use `solve`."
        )
    if noise is not None:
        noise.check_states(states)
    invariants = _invariants(conserve, states)

    mesh = None if (mesh := jax.sharding.get_mesh()).empty else mesh
    caller_has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    with (
        jax.enable_x64(caller_has_x64 or has_float64()),
        progress_bar(progress) as bar,
        one_blas_thread(),
        jax.set_mesh(None),  # Only the passes over all the data are worth sharing out.
    ):
        known, kernel, penalty, noise, filter, solver = as_dtype(
            (as_module(known), kernel, penalty, noise, filter, solver),
            jax.dtypes.canonicalize_dtype(float),
        )
        recording = record(data, order, hidden, affine)
        _check_against_data(recording, known, invariants, positive, data.state_names)
        check_penalty(penalty, recording.scales.sample)
        coupled = _couples(recording, kernel, penalty, solver, len(invariants))
        prior = make_prior(recording, kernel, order, learn, invariants, coupled)
        if isinstance(solver, LowRank):
            prior = prior._replace(rank=solver.rank)
        most_nodes = tuning_size(states, prior.weight_count(recording.scales.sample))
        layout = first_layout(recording, stencil or default_stencil(recording), most_nodes)
        if isinstance(solver, Exact):  # It would otherwise refuse only after all the tuning.
            is_whole = layout.recording is recording
            nodes = (
                layout.size if is_whole else usual_parts(recording, layout.windows.stencil).sum()
            )
            solver.require_room(int(nodes) * states, 1, layout.grid.measured.dtype)
        start = untrained(layout, prior, noise, known, penalty, bar.update)
        # On a part of the data, the nodes must stay as the whole will have them.
        most_nodes = most_nodes if layout.recording is recording and coupled else None
        choice = best_candidate(start, most_nodes, bar.set_description_str)
        bar.set_description_str("Finishing")
        rank = prior.rank if solver is not None else final_rank(prior, len(recording.guess))
        kept_positive = invariants if positive else None

        def finish(choice: Choice) -> tuple[Field, Choice]:
            choice = with_rank(choice, rank, is_last=layout.recording is recording)
            given = data, order, filter, solver, kept_positive, mesh
            model = finished_model(choice, rank, recording, *given)
            return model, choice

        model = agreed(verified_model(choice, finish, narrow=not caller_has_x64), mesh)
    return jax.tree.map(_on_device, model)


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


def _on_device(leaf: Any) -> Any:
    return jax.device_put(np.asarray(leaf)) if isinstance(leaf, np.ndarray | jax.Array) else leaf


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
