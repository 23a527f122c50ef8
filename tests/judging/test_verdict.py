"""The verdict, on predictions whose faults are known."""

import numpy as np
import pytest
from scipy.signal import lfilter

import sfl_jax as sfl
from sfl_jax._judging.assessment import Doubt, assess
from sfl_jax._judging.baselines import Baselines
from sfl_jax._judging.replay import Replay

TS = np.linspace(0, 30, 200)
SIGNAL = np.sin(TS) + np.sin(0.13 * TS**1.5)


def judged(measured, predicted, freedom=5.0):
    data = sfl.Trajectories(TS[: len(measured)], measured)
    replay = Replay(data, np.reshape(predicted, data.xs.shape), np.ones(1, int))
    return assess(data, replay, None, freedom)


def noise(seed, size=0.05):
    return size * np.random.default_rng(seed).standard_normal(len(TS))


def test_white_misses_are_good_whatever_their_spikes_or_growth():
    spikes = 3.0 * (np.arange(len(TS)) % 70 == 30)
    for seed in range(30):
        assert judged(SIGNAL + noise(seed) + spikes, SIGNAL).verdict == "good"
        assert judged(np.exp(TS / 5) * (1 + noise(seed)), np.exp(TS / 5)).verdict == "good"


def test_a_misfit_as_large_as_the_noise_is_seen_and_measured():
    for seed in range(30):
        found = judged(SIGNAL + noise(seed) + 0.07 * np.sin(0.3 * TS), SIGNAL)
        assert found.verdict == "approximate" and Doubt.MISFIT in found.found
        assert found.noise[0] * np.std(SIGNAL) == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize(
    "measured, predicted, doubt",
    [
        (np.cumsum(noise(0)), 0 * TS, Doubt.WANDERS),
        (noise(0), 0 * TS, Doubt.NO_SKILL),
        (np.minimum(SIGNAL + noise(0), 1.2), np.minimum(SIGNAL, 1.2), Doubt.CLIPPED),
        (SIGNAL + noise(0) + 0.3 * np.sin(2 * TS), SIGNAL, Doubt.PERIODIC),
        (SIGNAL[:5] + noise(0, 0.001)[:5], SIGNAL[:5], Doubt.FEW),
        (np.tile(SIGNAL + noise(0), (2, 1)).T, np.tile(SIGNAL, (2, 1)).T, Doubt.TWINS),
        (SIGNAL + noise(0), np.where(TS < 9, SIGNAL, np.nan), Doubt.NO_SKILL),
    ],
)
def test_each_likely_cause_is_named(measured, predicted, doubt):
    found = judged(measured, predicted)
    assert found.verdict != "good" and doubt.value in found.reason


def test_the_linear_baseline_is_exact_for_a_linear_system():
    us = np.random.default_rng(0).standard_normal((2, len(TS)))
    ys = 3 + lfilter([0, 0.5, 0.2], [1, -1.5, 0.7], us)
    data = sfl.Trajectories(TS, ys[..., None], us[..., None], input_mode="held")
    mean, last, linear = Baselines.of(data[0]).predict(data[1], np.array([10]))[:, 0, 10:, 0]
    np.testing.assert_allclose(linear, ys[1, 10:], atol=0.02)
    np.testing.assert_allclose([mean, last], [0 * mean + ys[0].mean(), 0 * last + ys[1, 9]])


def test_bands_from_a_few_slow_misses_are_as_wide_as_students():
    def coverage(seed):
        rng = np.random.default_rng(seed)
        old, new = lfilter([0.1], [1, -0.97], rng.standard_normal((2, 600)))[:, -len(TS) :]
        found = judged(5 * SIGNAL + old, 5 * SIGNAL)
        typical = np.hypot(found.misfit[-1], found.noise) * found.baselines.spread
        return np.mean(np.abs(new) < 1.645 * typical)

    assert 0.9 < np.mean([coverage(seed) for seed in range(100)]) < 0.99
