from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data import Trajectories
from .._engine.replay import runs_of
from .._models import Field
from .._numerics.trees import ArrayLike
from .canvas import MODEL, MUTED, check_arguments, completed, dots, literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = 40


def phase_portrait(
    model: Field,
    data: Trajectories,
    *,
    states: Sequence[int | str] = (0, 1),
    u: ArrayLike | None = None,
) -> "Figure":
    """Streamlines of the field around the data or, with one state, its rate against its value.

    Args:
        model: From `fit` or `solve`.
        data: Sets the region. Entries that were not measured come from `smooth`.
        states: The two states on the axes, by name or index. The others stay at their medians.
        u: The constant input. By default, its median. Time is that of the first sample.
    """
    check_arguments(model, data)
    names = model.state_names
    shown = [0] if len(names) == 1 else _indices(states, names)
    runs = runs_of(data := completed(model, data))
    xs = np.concatenate([run.xs for run in runs])
    if u is None and data.us is not None:
        u = np.median(np.asarray(data.us)[np.asarray(data.present)], axis=0)

    ticks = [_around(xs[:, k]) for k in shown]
    middle = np.median(xs, axis=0)
    points = np.broadcast_to(middle, (_GRID,) * len(shown) + middle.shape).copy()
    points[..., shown] = np.stack(np.meshgrid(*ticks), axis=-1)
    rates = np.asarray(model(points, u, t=runs[0].origin), float)

    figure, ((axes,),) = panels(1, 1, (5.4, 4.4))
    if len(shown) == 1:
        _draw_rate(axes, ticks[0], rates[:, 0], xs[:, 0])
        axes.set_ylabel(literal(f"rate of {names[0]}"))
    else:
        style = {"color": MODEL, "linewidth": 0.7, "arrowsize": 0.8}
        axes.streamplot(*ticks, *(rates[..., k] for k in shown), **style)
        dots(axes, *xs[:, shown].T)
        axes.set(ylim=ticks[1][[0, -1]], ylabel=literal(names[shown[1]]))
    axes.set(xlim=ticks[0][[0, -1]], xlabel=literal(names[shown[0]]))
    held = [(name, middle[k]) for k, name in enumerate(names) if k not in shown]
    if u is not None:
        held += zip(model.input_names, np.ravel(u), strict=True)
    title = ", ".join(f"{name} = {value:.3g}" for name, value in held)
    axes.set_title(literal(title and f"at {title}"), fontsize="medium", wrap=True)
    return figure


def _indices(states: Sequence[int | str], names: tuple[str, ...]) -> list[int]:
    index: dict[Any, int] = {key: k for k, name in enumerate(names) for key in (k, name)}
    if len(states) != 2 or len({index[state] for state in states if state in index}) != 2:
        raise ValueError(f"`states` must pick two of {names} by name or index, got {states!r}.")
    return [index[state] for state in states]


def _around(values: np.ndarray) -> np.ndarray:
    margin = (np.ptp(values) or abs(values[0]) or 1.0) / 10
    return np.linspace(values.min() - margin, values.max() + margin, _GRID)


def _draw_rate(axes: Any, ticks: np.ndarray, rates: np.ndarray, measured: np.ndarray) -> None:
    axes.axhline(0, color=MUTED, linewidth=0.8)
    axes.plot(ticks, rates, color=MODEL, label="model")
    along_bottom = {"transform": axes.get_xaxis_transform(), "label": "measured states"}
    dots(axes, measured, np.full(len(measured), 0.015), **along_bottom)
    axes.legend(frameon=False)
