from typing import TYPE_CHECKING

import jax
import numpy as np

from .._data import Trajectories
from .._filters import Tikhonov
from .._kernels import RBF
from .._models import Field
from .._numerics.device import has_float64
from .._numerics.trees import as_dtype, replace
from .._regression import solve_path
from .._solvers import Noise
from .._windows import make_windows
from .canvas import DATA, MUTED, check_arguments, completed, literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _with_smooth_kernel(model: Field) -> Field:
    """For a model that was fitted on simulation error, and so has no kernel of its own."""
    centres = model.expansion.centres
    rates = np.asarray(model(centres.x, centres.u if model.input_names else None))
    kernel = RBF(2 * np.std(centres.joined, axis=0) + 1e-12, np.mean(rates**2, axis=0) + 1e-12)
    recipe = replace(model.recipe, noise=Noise(np.asarray(model.scale) / 100))
    return replace(model, expansion=replace(model.expansion, kernel=kernel), recipe=recipe)


def spectrum(model: Field, data: Trajectories) -> "Figure":
    """The eigenvalues `s` of the whitened Gram matrix, and the share `s g(s)` that is kept of each.

    The matrix is that of `solve` on `data`, with the model's stencil, kernel, noise and solver.
    `fit` and `refine` also whiten by the field's Jacobian, so for them it is an approximation. A
    linear or network model has no kernel, so it gets the spectrum of an `RBF` at 1% noise.
    """
    check_arguments(model, data)
    if model.report is not None and model.report.choice == "stated":
        raise ValueError("This model was fitted without a kernel, so it has no spectrum to draw.")
    with jax.enable_x64(has_float64()):
        model = model.widened() if model.law is None else _with_smooth_kernel(model.widened())
        recipe, dtype = model.recipe, jax.dtypes.canonicalize_dtype(float)
        windows = make_windows(as_dtype(completed(model, data), dtype), recipe.stencil)
        filter = recipe.filter or Tikhonov(1 / int(windows.count))
        options = {name: getattr(recipe, name) for name in ("noise", "penalty", "solver")}
        values = np.asarray(solve_path(windows, model.kernel, filter, **options).spectrum)
        largest = values.max() or 1.0  # A sparse model may have no terms at all.
        lam = float(filter.strength(largest))
        # Below this, eigenvalues are rounding.
        floor = 10 * np.finfo(dtype).eps * largest
        ticks = np.geomspace(values[values > floor].min(initial=lam / 100), largest, 400)
        kept = ticks * np.asarray(filter(ticks, largest))
        freedom = np.sum(values * np.asarray(filter(values, largest)))

    figure, ((left, right),) = panels(1, 2, (4.0, 3.4), sharey=True, width_ratios=(2, 1))
    curves = [left.semilogy(1 + np.flatnonzero(s > floor), s[s > floor], ".")[0] for s in values]
    if len(curves) == len(model.state_names) > 1:
        left.legend(curves, map(literal, model.state_names), frameon=False, loc="upper right")
    left.set(xlabel="rank", ylabel="eigenvalue s")
    left.set_title(f"{freedom:.1f} directions kept", fontsize="medium")
    right.plot(kept, ticks, color=DATA)
    right.set_xlabel("share kept, s g(s)")
    right.set_title(f"{type(filter).__name__}, λ = {lam:.2g}", fontsize="medium")
    for axes in (left, right):
        axes.axhline(lam, color=MUTED, linestyle="--", linewidth=1)
    return figure
