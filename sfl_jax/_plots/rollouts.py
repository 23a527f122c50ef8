from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from .._data import Trajectories
from .._engine.replay import Run, runs_of, starts
from .._models import Field, Rollout
from .._numerics.device import has_float64
from .._numerics.trees import require_count
from .canvas import MODEL, MUTED, check_arguments, dots, literal, panels, time_axis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINTS = 300


def rollouts(
    model: Field, data: Trajectories, *, runs: Sequence[int] | None = None, draws: int = 32
) -> "Figure":
    """The measurements, and the model simulated freely from the start of each run.

    Each start comes from `smooth`, so velocities and hidden states are drawn too.

    Args:
        model: From `fit` or `solve`.
        data: Its training data, or any other.
        runs: Which trajectories to show, counting from 0. By default, the first three.
        draws: How many sampled fields make up the 90% band; 0 for none. The band leaves out
            noise and the uncertainty of the start. A model without a posterior has no band.
    """
    check_arguments(model, data)
    require_count(draws, "draws", 0)
    recorded = runs_of(data)
    numbers = list(range(len(recorded))[:3] if runs is None else np.atleast_1d(runs))
    if not numbers or not set(numbers) <= set(range(len(recorded))):
        raise ValueError(f"`runs` must list numbers from 0 to {len(recorded) - 1}, got {runs}.")
    shown = [recorded[k] for k in numbers]
    grids = [_refined(run, model.input_mode) for run in shown]
    grids = [grid.padded(max(len(each.elapsed) for each in grids)) for grid in grids]
    with jax.enable_x64(has_float64()):
        model = model.widened()
        pairs = list(zip(starts(model, shown), grids, strict=True))
        paths = jax.device_get([_simulate(model, x0, grid.elapsed, grid.us) for x0, grid in pairs])
        bands = [_band(model, x0, grid, draws) for x0, grid in pairs]

    names, states = model.state_names + model.input_names, len(model.state_names)
    size = (7.0 if len(shown) == 1 else 3.8, 1.9)
    figure, grid = panels(len(names), len(shown), size, sharex="col")
    origins, time_label = time_axis(shown)
    for k, (column, run, path, band) in enumerate(zip(grid.T, shown, paths, bands, strict=True)):
        sampled, fine = origins[k] + run.elapsed, origins[k] + grids[k].elapsed
        for state, (axes, curve) in enumerate(zip(column, np.asarray(path.xs).T, strict=False)):
            measured = (
                run.xs[:, state] if state < run.xs.shape[1] else np.full(len(sampled), np.nan)
            )
            dots(axes, sampled, measured, label="measured")
            axes.plot(fine, curve, color=MODEL, label="rollout")
            if band is not None:
                style = {"color": MODEL, "alpha": 0.2, "linewidth": 0, "label": "90% band"}
                axes.fill_between(fine, *band[:, :, state], **style)
            _keep_in_view(axes, measured if np.isfinite(measured).any() else curve)
        for axes, levels in zip(column[states:], () if run.us is None else run.us.T, strict=True):
            steps = "steps-post" if model.input_mode == "held" else "default"
            axes.plot(sampled, levels, color=MUTED, drawstyle=steps)
        title = f"run {literal(run.label)}{_endings(fine, path, band)}"
        column[0].set_title(title, fontsize="medium", wrap=True)
        column[-1].set_xlabel(time_label)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(literal(name), wrap=True)
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _refined(run: Run, input_mode: str | None) -> Run:
    """With times between the samples. Smooth inputs are known at the samples only."""
    count = len(run.elapsed)
    parts = 1 if input_mode == "smooth" else max(_CURVE_POINTS // count, 1)
    places = np.arange((count - 1) * parts + 1) / parts
    elapsed = np.interp(places, np.arange(count), run.elapsed)
    return run.at(places.astype(int))._replace(elapsed=elapsed)


def _simulate(model: Field, x0: Any, ts: Any, us: Any) -> Rollout:
    # As accurate as a picture needs, and quick to give up on a field that diverges.
    return model.simulate(x0, ts, us, rtol=1e-5, max_steps=1000 + 10 * len(ts))


@eqx.filter_jit
def _sampled_paths(model: Field, keys: Any, x0: Any, ts: Any, us: Any) -> Any:
    return jax.lax.map(lambda key: _simulate(model.sample(key), x0, ts, us).xs, keys)


def _band(model: Field, x0: np.ndarray, grid: Run, draws: int) -> np.ndarray | None:
    if model.posterior is None or draws == 0:
        return None
    keys = jax.random.split(jax.random.key(0), draws)
    paths = np.asarray(_sampled_paths(model, keys, x0, grid.elapsed, grid.us))
    # Once many draws have diverged, the survivors would make the model look surer than it is.
    holds = np.isnan(paths).any(axis=2).mean(axis=0) <= 0.1
    band = np.full((2, *paths.shape[1:]), np.nan)
    band[:, holds] = np.nanquantile(paths[:, holds], [0.05, 0.95], axis=0)
    return band


def _endings(ts: np.ndarray, path: Rollout, band: np.ndarray | None) -> str:
    notes = "" if path.ok else f", stopped at {ts[0] + float(path.reached):.4g}"
    if band is not None and (lost := np.isnan(band[0, :, 0])).any():
        notes += f", draws diverge at {ts[lost][0]:.4g}"
    return notes


def _keep_in_view(axes: Any, values: np.ndarray) -> None:
    """A diverging rollout or band must not flatten the data."""
    low, high = np.nanmin(values), np.nanmax(values)
    reach = high - low or abs(high) or 1.0
    bottom, top = max(axes.dataLim.y0, low - reach / 2), min(axes.dataLim.y1, high + reach / 2)
    axes.set_ylim(bottom - reach / 20, top + reach / 20)
