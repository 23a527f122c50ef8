from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from .._data import Trajectories
from .._engine.replay import Run, data_of, is_stated, replayed, runs_of, starts
from .._models import Field, Rollout
from .._models.following import matched
from .._numerics.device import has_float64
from .._numerics.trees import require_count
from .canvas import (
    MODEL,
    MUTED,
    check_arguments,
    chosen_runs,
    dots,
    keep_in_view,
    run_panels,
    shade,
)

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
            noise and the uncertainty of the start. A model without a posterior has no band,
            and nor has one whose equations were stated.
    """
    check_arguments(model, data)
    require_count(draws, "draws", 0)
    data = data if model.law is None else matched(model, data)
    recorded = runs_of(data)
    shown = [recorded[k] for k in chosen_runs(data, runs)]
    grids = [_refined(run, model.input_mode) for run in shown]
    if is_stated(model):
        names, places, curves = replayed(model, data_of(grids, data))
        bands = [None] * len(shown)
    else:
        grids = [grid.padded(max(len(each.elapsed) for each in grids)) for grid in grids]
        with jax.enable_x64(has_float64()):
            model = model.widened()
            pairs = list(zip(starts(model, shown), grids, strict=True))
            paths = jax.device_get([_simulate(model, x0, g.elapsed, g.us) for x0, g in pairs])
            bands = [_band(model, x0, grid, draws) for x0, grid in pairs]
        names, places = model.state_names, list(range(data.xs.shape[-1]))
        curves = [np.asarray(path.xs) for path in paths]

    with run_panels(names + model.input_names, shown) as (figure, columns):
        for k, (run, band, (column, origin)) in enumerate(zip(shown, bands, columns, strict=True)):
            sampled, fine = origin + run.elapsed, origin + grids[k].elapsed
            measured = np.full((len(sampled), len(names)), np.nan)
            measured[:, places] = run.xs
            for row, (axes, curve) in enumerate(zip(column, curves[k].T, strict=False)):
                dots(axes, sampled, measured[:, row], label="measured")
                axes.plot(fine, curve, color=MODEL, label="rollout")
                if band is not None:
                    shade(axes, fine, band[0, :, row], band[1, :, row], 0.9)
                keep_in_view(axes, measured[:, row], curve)
            inputs = () if run.us is None else run.us.T
            for axes, levels in zip(column[len(names) :], inputs, strict=True):
                steps = "steps-post" if model.input_mode == "held" else "default"
                axes.plot(sampled, levels, color=MUTED, drawstyle=steps)
            column[0].title.set_text(column[0].get_title() + _endings(fine, curves[k], band))
    return figure


def _refined(run: Run, input_mode: str | None) -> Run:
    """With times between the samples. Smooth inputs are known at the samples only."""
    count = len(run.elapsed)
    parts = 1 if input_mode == "smooth" else max(_CURVE_POINTS // count, 1)
    places = np.arange((count - 1) * parts + 1) / parts
    elapsed = np.interp(places, np.arange(count), run.elapsed)
    finer = run.at(places.astype(int))
    return finer._replace(elapsed=elapsed, xs=np.where(places[:, None] % 1, np.nan, finer.xs))


def _simulate(model: Field, x0: Any, ts: Any, us: Any) -> Rollout:
    # As accurate as a picture needs, and quick to give up on a field that diverges.
    return model.simulate(x0, ts, us, rtol=1e-5, max_steps=1000 + 10 * len(ts))


@eqx.filter_jit
def _sampled_paths(model: Field, keys: Any, x0: Any, ts: Any, us: Any) -> Any:
    return jax.lax.map(lambda key: _simulate(model.sample(key), x0, ts, us).xs, keys)


def _band(model: Field, x0: np.ndarray, grid: Run, draws: int) -> np.ndarray | None:
    if (model.posterior is None and model.estimate is None) or draws == 0:
        return None
    keys = jax.random.split(jax.random.key(0), draws)
    paths = np.asarray(_sampled_paths(model, keys, x0, grid.elapsed, grid.us))
    # Once many draws have diverged, the survivors would make the model look surer than it is.
    holds = np.isnan(paths).any(axis=2).mean(axis=0) <= 0.1
    band = np.full((2, *paths.shape[1:]), np.nan)
    band[:, holds] = np.nanquantile(paths[:, holds], [0.05, 0.95], axis=0)
    return band


def _endings(ts: np.ndarray, curves: np.ndarray, band: np.ndarray | None) -> str:
    reached = ts[np.isfinite(curves).all(axis=1)]
    notes = "" if len(reached) == len(ts) else f", stopped at {reached.max(initial=ts[0]):.4g}"
    if band is not None and (lost := np.isnan(band[0, :, 0])).any():
        notes += f", draws diverge at {ts[lost][0]:.4g}"
    return notes
