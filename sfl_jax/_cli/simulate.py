"""The runs that `sfl simulate` is asked for, and their rollouts."""

from pathlib import Path
from typing import Any

import numpy as np

from .._engine.replay import Run, runs_of, starts
from .._io.tables import read_table
from .._models import Field, Rollout
from .._numerics.trees import replace
from .files import read_for
from .output import as_csv
from .shell import write


def constant_run(field: Field, until: float, samples: int, input: str | None) -> Run:
    us = np.tile(values_for(input, "--input", field.input_names), (samples, 1))
    ts = np.linspace(0, until, samples)
    return Run(0.0, ts, np.zeros((samples, 0)), us if us.size else None)


def recorded_runs(field: Field, tables: list[Path], has_start: bool, reading: Any) -> list[Run]:
    if has_start and field.input_names:  # A planned experiment has inputs, but no measurements.
        runs = runs_of(read_table(tables, states=field.input_names, **reading))
        if any(np.isnan(run.xs).any() for run in runs):
            raise ValueError("Some inputs in the table are empty. Fill them in.")
        return [run._replace(us=run.xs) for run in runs]
    return runs_of(read_for(field, tables, reading))


def write_rollouts(field: Field, runs: list[Run], x0: np.ndarray | None, out: Path | None) -> None:
    rollouts = _rollouts(field, runs, starts(field, runs) if x0 is None else [x0] * len(runs))
    blocks = [np.column_stack([rollout.ts, rollout.xs]) for rollout in rollouts]
    reached = [rows[~np.isnan(rows[:, 1])] for rows in blocks]
    write(as_csv(field.state_names, [run.label for run in runs], reached), out)
    for run, rollout in zip(runs, rollouts, strict=True):
        if not rollout.ok:
            raise RuntimeError(f"Run {run.label} is written only in part. {rollout.message}")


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


def _rollouts(field: Field, runs: list[Run], x0s: Any) -> list[Rollout]:
    longest, rollouts = max(len(run.elapsed) for run in runs), []
    for run, x0 in zip(runs, x0s, strict=True):
        padded = run.padded(longest)
        rollout = field.simulate(x0, padded.elapsed, padded.us)
        xs = np.asarray(rollout.xs)[: len(run.elapsed)]
        rollouts.append(replace(rollout, ts=run.origin + run.elapsed, xs=xs))
    return rollouts
