"""Scores and forecasts of learned models, and the candidates that simulation error fits."""

from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter

import sfl_jax as sfl
from benchmarks.trust import records
from sfl_jax._fit.contest import bounds_of, pieces_of
from sfl_jax._fit.recording import record
from tests import truth

SHAPE = {"count": 4, "samples": 40, "duration": 6.0}


@cache
def oscillator():
    return sfl.fit(sfl.Trajectories(*truth.runs(truth.van_der_pol, noise=0.02, **SHAPE)))


def test_a_right_model_is_good_and_scores_the_noise():
    model = oscillator()
    assert model.report.verdict == "good" and str(model.report).startswith("Verdict: good")
    coefficient = model.parameters["x1: x0**2*x1"]
    assert abs(coefficient.value + 1.5) < 3 * coefficient.std < 0.03
    new = sfl.Trajectories(*truth.runs(truth.van_der_pol, noise=0.02, seed=5, **SHAPE))
    score = model.score(new, lead=10)
    assert np.all((score.rmse > 0.015) & (score.rmse < 0.05) & (score.baseline_rmse > 0.3))
    with pytest.raises(ValueError, match="Lower `lead`"):
        model.score(new, lead=40)


def test_bands_hold_their_share_and_widen_when_the_history_disagrees():
    ts, xs = truth.runs(truth.van_der_pol, noise=0.02, seed=6, **SHAPE | {"count": 24})
    band = oscillator().forecast(sfl.Trajectories(ts[:, :8], xs[:, :8]), ts[:, 8:])
    assert 0.85 < np.mean((band.low < xs[:, 8:]) & (xs[:, 8:] < band.high)) < 0.97
    odd = oscillator().forecast(sfl.Trajectories(ts[:, :8], 1.5 * xs[:, :8]), ts[:, 8:])
    assert np.median(odd.std / band.std) > 2
    with pytest.raises(ValueError, match="history's own clock"):
        oscillator().forecast(sfl.Trajectories(ts[0], xs[0]), [0.0, 1.0])


@pytest.mark.slow
def test_a_dead_time_and_the_offset_of_each_run_are_found():
    rng, ts, kept = np.random.default_rng(0), 4.0 * np.arange(120), np.exp(-4 / 60)

    def runs(offsets):
        us = rng.uniform(0, 100, (len(offsets), 8)).repeat(15, axis=1)
        clean = np.array(offsets)[:, None] + lfilter([0] * 6 + [0.6 * (1 - kept)], [1, -kept], us)
        ys = clean + 0.1 * rng.standard_normal(clean.shape)
        return sfl.Trajectories(ts, ys[..., None], us[..., None], input_mode="held"), clean

    model = sfl.fit(runs([20, 26, 23])[0], equation=True)
    assert model.report.choice == "linear" and model.report.verdict == "good"
    assert "u0(t - 20" in model.equations() or "u0(t - 19.9" in model.equations()
    new, clean = runs([29])
    assert model.score(new, lead=30).rmse[0] < 0.3
    start = sfl.smooth(model, new).xs[0, 0]
    np.testing.assert_allclose(model.simulate(start, ts, new.us[0]).xs[:, 0], clean[0], atol=0.3)


@pytest.mark.slow
def test_the_drift_of_a_room_is_not_learned_as_dynamics():
    train, stated, test, lead = records.oven(np.random.default_rng(2))
    model = sfl.fit(train, **stated)
    assert model.report.choice == "linear" and model.report.verdict == "approximate"
    assert model.score(test, lead).rmse[0] < 1.2  # The room alone wanders by 0.6 degrees.
    assert sfl.refine(train, model).score(test, lead).rmse[0] < 1.2

    def width(shift):
        ts, xs, us = test.ts[0], test.xs[0], test.us[0]
        history = sfl.Trajectories(ts[:lead], xs[:lead] + shift, us[:lead], input_mode="held")
        return model.forecast(history, ts[lead:], us[lead:]).std.mean()

    assert width(10.0) > 3 * width(0.0)


def test_runs_joined_end_to_end_keep_their_times_in_order():
    rng = np.random.default_rng(0)
    ts = np.sort(rng.uniform(0, 10, (50, 7)), axis=1)
    recording = record(sfl.Trajectories(ts, rng.normal(size=(50, 7, 1))), 1, 0, True)
    runs = pieces_of(recording, *bounds_of(recording.runs))
    np.testing.assert_allclose(runs.elapsed[:, :7], ts - ts[:, :1], atol=1e-12)
