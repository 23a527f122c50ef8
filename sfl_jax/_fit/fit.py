from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from .._data import Trajectories
from .._filters import AbstractFilter
from .._kernels import AbstractKernel, Terms
from .._models import Field
from .._numerics.compiling import tiered
from .._numerics.device import default_device, device_for, has_float64
from .._numerics.status import raise_on_failure
from .._numerics.trees import ArrayLike, as_dtype, as_module, is_traced, require_count
from .._regression.linear import expect
from .._solvers import AbstractSolver, Noise
from .._stencils import AbstractStencil
from .._symbolic import ODE
from .all_data import agreed
from .discovery import learned_model, with_chosen_hidden
from .progress import progress_bar
from .request import STRUCTURE, Request
from .stated.routes import beside_learned, from_code, from_text
from .terms.laws import takes_terms
from .threads import one_blas_thread

MOST_STATES = 100


def fit(
    data: Trajectories,
    ode: ODE | None = None,
    *,
    order: int = 1,
    hidden: int | Literal["auto"] = 0,
    equation: bool = False,
    known: Callable[..., Any] | None = None,
    learn: Sequence[int] | None = None,
    observe: Callable[..., Any] | None = None,
    start: ArrayLike | None = None,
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

    It estimates the true states and the noise together with the field, tries several kinds of
    model, and returns the best. `model.report` says what it chose and how good that is. Given an
    `ode`, it estimates that model's parameters instead. It runs on the host, so it cannot be
    traced: under `jit` or `grad`, use `solve` and `refine`. Under `jax.set_mesh`, the devices
    share the passes over large data.

    Args:
        data: The measurements.
        ode: Your own equations. Of the other arguments, only `noise` and `progress` then apply.
        order: 2 if only positions are measured. The state is then all positions, followed by
            all velocities.
        hidden: How many more states to add, never measured and placed last; or `"auto"`.
        equation: Return an equation, even if another kind of model predicts better.
        known: A given part of the field, `known(x, u)`. If it is a module, its floating arrays
            are tuned too, and `model.known` holds the result.
        learn: The rows of the field to learn; the others are `known` alone. With `[]`, only the
            arrays of `known` and `observe` are estimated.
        observe: With `learn=[]`: what the columns measure, `h(x)` or `h(x, u)`.
        start: With `learn=[]`: a guess of the first state, or of each run's.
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
    expect(ode, ODE | None, "ode", "equations, as in `sfl.ODE('dx/dt = -k*x')`")
    require_count(order, "order")
    if not (is_auto := hidden == "auto"):
        require_count(hidden, "hidden", 0)
    mesh = None if (mesh := jax.sharding.get_mesh()).empty else mesh
    caller_has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    with (
        jax.default_device(default_device() if mesh else device_for(data.xs.size)),
        jax.enable_x64(caller_has_x64 or has_float64()),
        progress_bar(progress) as bar,
        one_blas_thread(),
        tiered(),
        jax.set_mesh(None),  # Only the passes over all the data are worth sharing out.
    ):
        known, observe, kernel, penalty, noise, filter, solver = as_dtype(
            jax.tree.map(
                _on_device,
                (as_module(known), as_module(observe), kernel, penalty, noise, filter, solver),
            ),
            jax.dtypes.canonicalize_dtype(float),
        )
        request = Request(
            *(data, order, 0 if is_auto else int(hidden), known, learn, conserve, positive, affine),
            *(equation, kernel, penalty, stencil, filter, noise, solver),
            *(mesh, not caller_has_x64, bar.set_description_str, bar.update),
        )
        is_stated = ode is not None or (learn is not None and np.size(learn) == 0)
        _check_request(request, ode, is_stated, is_auto, observe is not None or start is not None)
        if ode is not None:
            model = from_text(request, ode)
        elif is_stated:
            model = from_code(request, observe, start)
        elif is_auto:
            model = with_chosen_hidden(request)
        else:
            model = beside_learned(request, learned_model)
        model = agreed(model, mesh)
    return jax.tree.map(_on_device, model)


def _check_request(
    request: Request, ode: ODE | None, is_stated: bool, is_auto: bool, observes: bool
) -> None:
    if request.states > MOST_STATES:
        raise ValueError(
            f"`fit` handles up to {MOST_STATES} states, and this model would have "
            f"{request.states}. Reduce the dimension first, or use `solve`."
        )
    given = [name for name in STRUCTURE if getattr(request, name) is not None]
    if is_auto and (given or ode is not None):
        raise ValueError(f"With `{(given or ['ode'])[0]}`, give the number of states in `hidden`.")
    if observes and (ode is not None or not is_stated):
        raise ValueError(
            "`observe` and `start` need `known=` and `learn=[]`. An `ODE` has lines for both."
        )
    if not is_stated:
        if request.noise is not None:
            request.noise.check_states(request.states)
        has_terms = isinstance(request.kernel, Terms | None) or takes_terms(request.kernel)
        if request.equation and not has_terms:
            raise ValueError(
                "`equation=True` needs terms to select: leave `kernel` out, or use `Terms`."
            )
        return
    given += [name for name in ("hidden", "positive") if getattr(request, name)]
    given += ["order"] * (request.order > 1)
    allowed = ("noise",) if ode is not None else ("noise", "known", "learn", "order", "hidden")
    for name in (name for name in given if name not in allowed):
        raise ValueError(f"`{name}` has no effect where the whole field is stated. Leave it out.")
    if ode is None and request.known is None:
        raise ValueError("`learn=[]` learns nothing, so it needs a field to fit: pass `known=`.")


def _on_device(leaf: Any) -> Any:
    return jax.device_put(np.asarray(leaf)) if isinstance(leaf, np.ndarray | jax.Array) else leaf
