"""The placing of nodes and the search for terms, without a whole fit."""

import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._fit.layout import first_layout, least_parts, usual_parts
from sfl_jax._fit.recording import record
from sfl_jax._fit.validation import stretches


def recorded(ts, xs, **options):
    return record(sfl.Trajectories(ts, xs, **options), order=1, hidden=0, affine=True)


def test_the_stencil_fits_between_any_two_switches_of_a_held_input():
    ts, us = np.arange(9.0), np.array([0, 0, 0, 0, 1, 2, 2, 3, 3.0])
    parts = least_parts(recorded(ts, np.sin(ts), us=us, input_mode="held"), sfl.CentredAdams(4))
    assert parts.tolist() == [1, 1, 1, 1, 3, 2, 2, 3, 1]


def test_long_intervals_get_more_nodes_and_a_gap_gets_none():
    steps = np.full(60, 0.1)
    steps[[20, 40]] = 0.8, 500
    ts = np.append(0, np.cumsum(steps))
    recording = recorded(ts, np.sin(ts))
    parts = usual_parts(recording, sfl.CentredAdams(4))
    assert recording.gaps == 1 and parts[20] > 4 and np.all(np.delete(parts, 20) == 1)


def test_steps_that_grow_steadily_are_not_gaps():
    ts = np.append(0, np.logspace(-5, 4, 80))
    assert recorded(ts, 1 / (1 + ts)).gaps == 0


def test_a_state_known_only_at_the_start_may_move_by_its_size():
    xs = np.full((3, 8, 2), np.nan)
    xs[:, 0, 0], xs[..., 1] = [4.0, 4.1, 3.9], np.arange(8)
    assert recorded(np.arange(8.0), xs).spread[0] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("runs", [2, 3, 4])
def test_held_out_rollouts_stay_inside_the_held_out_runs(runs):
    xs = np.random.default_rng(0).normal(size=(runs, 20, 1))
    recording = record(sfl.Trajectories(np.arange(20.0), xs), 1, 0, True)
    layout = first_layout(recording, sfl.CentredAdams(4), 4096)
    first, last, _ = stretches(layout, recording.runs == 1)
    nodes = layout.position[recording.runs == 1]
    assert first.min() == nodes.min() and last.max() == nodes.max()
