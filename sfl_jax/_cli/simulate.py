"""The runs that `sfl simulate` is asked for, and their rollouts."""

from pathlib import Path
from typing import Any

import numpy as np

from .._data import Trajectories
from .._engine.replay import Run, is_stated, replayed, runs_of, starts
from .._io.tables import read_table
from .._laws import Symbolic
from .._models import Field
from .._models.following import knows_start, matched
from .._numerics.trees import replace
from .files import read_for
from .output import as_csv
from .shell import write


def constant_run(field: Field, until: float, samples: int, input: str | None) -> Trajectories:
    begin = (field.law and field.law.start_time) or 0.0
    if not begin < until < np.inf:
        raise ValueError(f"`--until` must be a finite time after the start, which is {begin:g}.")
    us = np.tile(values_for(input, "--input", field.input_names), (samples, 1))
    return _unmeasured(
        field, Trajectories(np.linspace(begin, until, samples), np.zeros(samples)), us[None]
    )


def recorded_runs(field: Field, tables: list[Path], has_start: bool, reading: Any) -> Trajectories:
    if has_start and field.input_names and not is_stated(field):
        # A planned experiment has inputs, but no measurements.
        plan = read_table(tables, states=field.input_names, **reading)
        if not np.all(plan.mask.all(axis=2) == plan.present):
            raise ValueError("Some inputs in the table are empty. Fill them in.")
        return _unmeasured(field, plan, np.nan_to_num(plan.xs))
    data = read_for(field, tables, reading)
    if is_stated(field) and (name := _measured(field)[0]) not in data.state_names:
        xs = np.pad(data.xs, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
        data = replace(data, xs=xs, state_names=(*data.state_names, name))
    return matched(field, data)


def _measured(field: Field) -> tuple[str, ...]:
    if isinstance(field.law, Symbolic) and field.law.is_stated:
        return field.law.output_names
    return field.state_names[: len(field.law.measured_states) if field.law else None]


def _unmeasured(field: Field, times: Trajectories, us: np.ndarray) -> Trajectories:
    names = {"state_names": _measured(field), "input_names": field.input_names}
    xs = np.full((*times.present.shape, len(names["state_names"])), np.nan)
    return replace(times, xs=xs, us=us if us.size else None, input_mode=field.input_mode, **names)


def write_rollouts(field: Field, data: Trajectories, x0: Any, out: Path | None) -> None:
    runs, names = runs_of(data), field.state_names
    if x0 is None and not data.mask.any() and not knows_start(field):
        raise ValueError(
            f"Give either `--start` or measurements. The states are: {', '.join(names)}."
        )
    if x0 is None and is_stated(field):
        names, _, values = replayed(field, data)
        messages = ["The model diverges after its last row."] * len(runs)
    else:
        x0s = starts(field, runs) if x0 is None else [x0] * len(runs)
        extra = [name for name in _measured(field) if name not in names]
        longest = max(len(run.elapsed) for run in runs)
        results = [_rollout(field, *each, longest, extra) for each in zip(runs, x0s, strict=True)]
        names, (values, messages) = (*names, *extra), zip(*results, strict=True)
    blocks = [np.column_stack([r.origin + r.elapsed, z]) for r, z in zip(runs, values, strict=True)]
    reached = [rows[np.isfinite(rows[:, 1])] for rows in blocks]
    write(as_csv(names, [run.label for run in runs], reached), out)
    for run, rows, message in zip(runs, reached, messages, strict=True):
        if len(rows) < len(run.elapsed):
            raise RuntimeError(f"Run {run.label} is written only in part. {message}")


def _rollout(field: Field, run: Run, x0: Any, length: int, extra: list[str]) -> tuple[Any, str]:
    """The states and then the `extra` outputs, and why the rollout ended."""
    padded = run.padded(length)
    ts = run.origin + padded.elapsed
    rollout = field.simulate(x0, padded.elapsed if field.law is None else ts, padded.us)
    values = np.asarray(rollout.xs)
    if extra:
        outputs = np.asarray(field.outputs(values, padded.us, ts))
        values = np.hstack([values, outputs[:, [*map(_measured(field).index, extra)]]])
    return values[: len(run.elapsed)], replace(rollout, ts=ts).message


def values_for(text: str | None, option: str, names: tuple[str, ...]) -> np.ndarray:
    try:
        values = np.array(text.split(",") if text else [], float)
    except ValueError:
        values = np.array([np.nan])
    if len(values) != len(names) or not np.isfinite(values).all():
        raise ValueError(
            f"`{option}` needs {len(names)} finite numbers with commas between them, for: "
            f"{', '.join(names)}. Got {text or 'none'}."
            if names
            else f"This model has no inputs. Leave out `{option}`."
        )
    return values
