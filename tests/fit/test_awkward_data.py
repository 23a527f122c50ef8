"""Situations that users of similar tools report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth
from tests.fit.test_fit import SHAPE, error

pytestmark = pytest.mark.slow


def noisy(xs, level=0.02, seed=0):
    return xs + level * np.random.default_rng(seed).standard_normal(np.shape(xs))


@pytest.mark.parametrize("kind", ["constant", "feedback", "random"])
def test_report_says_when_inputs_cannot_separate_f_from_g(kind):
    ts = 0.1 * np.arange(100)
    law = {
        "constant": lambda x, t: 0.7 + 0 * t,
        "feedback": lambda x, t: -np.tanh(2 * x),
        "random": lambda x, t: np.sin(3 * t),
    }[kind]
    x = truth.flow(lambda z: [law(*z) - 0.3 * z[0], 1], [4, 0], ts)[:, 0]
    model = sfl.fit(sfl.Trajectories(ts, noisy(x, 0.002), law(x, ts), input_mode="smooth"))
    assert ("f and g cannot be told apart" in str(model.report)) == (kind != "random")
    if kind == "random":
        np.testing.assert_allclose(model.input_matrix(x), 1, atol=0.01)
        np.testing.assert_allclose(model.drift(x)[:, 0], -0.3 * x, atol=0.01)


def test_only_the_damping_is_learned():
    data = sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE))
    model = sfl.fit(data, known=lambda x, u: jnp.array([x[1], -jnp.sin(x[0])]), learn=[1])
    xs = np.random.default_rng(0).uniform(-5, 5, (20, 2))
    np.testing.assert_array_equal(model(xs)[:, 0], xs[:, 1])
    assert model.equations().terms == {"x0": {}, "x1": pytest.approx({"x1": -0.15}, rel=0.03)}


@pytest.mark.parametrize("positive", [False, True])
def test_an_epidemic_conserves_its_population(positive):
    def sir(x):
        infections, recoveries = 0.5 * x[0] * x[1], 0.15 * x[1]
        return [-infections, infections - recoveries, recoveries]

    ts = np.arange(60.0)
    xs = truth.flow(sir, [0.97, 0.03, 0], ts)
    model = sfl.fit(
        sfl.Trajectories(ts, noisy(xs, 0.02 * xs.std(0))), conserve=[[1, 1, 1]], positive=positive
    )
    rollout = model.simulate(xs[0], np.arange(200.0))
    np.testing.assert_allclose(rollout.xs.sum(axis=1), 1, atol=1e-8)
    np.testing.assert_allclose(rollout.xs[:60], xs, atol=0.03)


def test_one_long_clean_run_needs_no_arguments():
    ts = np.linspace(0, 30, 1500)
    xs = truth.flow(truth.van_der_pol, [2, 0], ts)
    model = sfl.fit(sfl.Trajectories(ts, xs))
    np.testing.assert_allclose(model.simulate(xs[0], ts).xs, xs, atol=1e-4)
    assert "Rollout error" in str(model.report) and model.report.rollout_error < 1e-5


def test_runs_of_very_different_lengths_are_all_used():
    rng = np.random.default_rng(0)
    ts = [truth.irregular_times(rng, length, 0.05 * length) for length in (2, 10, 11, 500)]
    xs = [noisy(truth.flow(truth.pendulum, rng.uniform(1, 1.5, 2), t), 0.01) for t in ts]
    data = sfl.Trajectories(ts, xs)
    model = sfl.fit(data)
    assert (model.report.samples, model.report.trajectories) == (523, 4)
    assert sfl.make_windows(data).count == 519
    assert error(model) < 0.01


def test_positions_alone_with_order_two():
    ts, xs = truth.runs(truth.van_der_pol, **SHAPE)
    model = sfl.fit(sfl.Trajectories(ts, noisy(xs[..., 0], 0.01)), order=2)
    assert error(model, truth.van_der_pol, xs) < 0.03
    assert model.equations().startswith("dx0/dt = x0_dot\n")
    np.testing.assert_allclose(model.simulate(xs[0, 0], ts[0]).xs, xs[0], atol=0.1)


def test_many_subjects_with_few_visits_and_empty_cells():
    rng = np.random.default_rng(0)
    ts = [np.sort(rng.uniform(0, 3, rng.integers(5, 11))) for _ in range(500)]
    xs = [truth.flow(truth.pendulum, rng.uniform([-2, -1], [2, 1]), t) for t in ts]
    xs = [np.where(rng.random(x.shape) < 0.3, np.nan, noisy(x, 0.03, k)) for k, x in enumerate(xs)]
    model = sfl.fit(sfl.Trajectories(ts, xs))
    assert model.report.samples == sum(map(len, ts)) and error(model) < 0.005


def test_channels_sampled_at_different_times():
    ts, xs = truth.runs(noise=0.02, **SHAPE)
    alternating = (np.arange(40)[:, None] + [0, 1]) % 2 == 0
    assert error(sfl.fit(sfl.Trajectories(ts, np.where(alternating, xs, np.nan)))) < 0.02


def test_exponential_steps_a_huge_gap_and_a_repeated_time():
    steps = np.random.default_rng(0).exponential(0.1, 150)
    steps[[60, 90]] = 1000 * steps[59].clip(0.05), 0
    ts = np.append(0, np.cumsum(steps))
    xs = truth.flow(truth.van_der_pol, [0.5, 0], np.unique(ts))[
        np.unique(ts, return_inverse=True)[1]
    ]
    model = sfl.fit(sfl.Trajectories(ts, noisy(xs)))
    assert model.report.gaps == 1 and error(model, truth.van_der_pol, xs) < 0.02


def test_a_run_that_mostly_rests_in_float32():
    ts = np.linspace(0, 100, 200)
    xs = np.stack([1 + np.exp(-ts), 2 - np.exp(-0.8 * ts)], axis=1).astype(np.float32)
    assert np.mean(xs == xs[-1]) > 0.8
    with jax.enable_x64(False):
        data = sfl.Trajectories(ts.astype(np.float32), xs)
        for model in (
            sfl.fit(data),
            sfl.solve(sfl.make_windows(data), sfl.RBF(), sfl.Tikhonov(1e-6)),
        ):
            np.testing.assert_allclose(model.simulate(xs[0], ts).xs, xs, atol=0.01)


def test_a_constant_column_does_no_harm():
    ts = np.linspace(0, 3, 40)
    xs = np.stack([np.exp(-ts), np.full(40, 7.0)], axis=1)
    np.testing.assert_allclose(
        sfl.fit(sfl.Trajectories(ts, xs)).simulate(xs[0], ts).xs, xs, atol=1e-4
    )


def test_a_parameter_as_an_input_predicts_a_new_value():
    def path(rate):
        return 2 * np.exp(-(rate**2) * ts)

    ts, rates = np.linspace(0, 3, 20), np.array([0.5, 0.7, 0.9, 1.3, 1.5])
    xs, us = noisy([path(rate) for rate in rates], 0.005), rates[:, None].repeat(20, axis=1)
    model = sfl.fit(sfl.Trajectories([ts] * 5, xs, us, input_mode="held"), affine=False)
    np.testing.assert_allclose(model.simulate(2.0, ts, 1.1).xs[:, 0], path(1.1), atol=0.01)
    with pytest.raises(ValueError, match="not affine"):
        model.input_matrix(1.0)


def test_dates_and_states_of_very_different_sizes():
    ts, xs = truth.runs(noise=0.02, **SHAPE)
    stamps = np.datetime64("2026-03-01") + (ts * 3600e3).astype("timedelta64[ms]")
    units = np.array([1e-2, 1e2])
    model = sfl.fit(sfl.Trajectories(stamps, xs * units))
    assert error(lambda x: np.asarray(model(x * units)) * 3600 / units) < 0.01
    clean = truth.runs(**SHAPE)[1][0]
    np.testing.assert_allclose(
        np.asarray(model.simulate(clean[0] * units, stamps[0]).xs) / units, clean, atol=0.05
    )


@pytest.mark.parametrize("seed", range(3))
def test_relative_noise_over_four_decades(seed):
    def outbreak(x):
        infections, recoveries = 5e-7 * x[0] * x[1], 0.15 * x[1]
        return [-infections, infections - recoveries, recoveries]

    ts = np.linspace(0, 100, 101)
    xs, new = (truth.flow(outbreak, [s, 100, 1e6 - 100 - s], ts) for s in (1e6 - 100, 7e5))
    model = sfl.fit(sfl.Trajectories(ts, xs * noisy(np.ones_like(xs), 0.02, 10 + seed)))
    np.testing.assert_allclose(model.report.relative_noise, 0.02, rtol=0.3)
    misses = np.asarray(model.simulate(new[0], ts).xs) - new
    assert np.all(np.sqrt(np.mean(misses**2, axis=0)) < 0.1 * new.std(axis=0))


def test_a_species_that_a_run_lacks_does_not_spoil_the_noise_levels():
    def competition(x):
        return x * (np.array([0.8, 0.7]) - np.array([[4, 3], [2, 4]]) @ x / 1000)

    ts = np.arange(18.0)
    xs = np.stack([truth.flow(competition, start, ts) for start in ([5, 0], [0, 5], [5, 5])])
    model = sfl.fit(sfl.Trajectories(ts, xs * noisy(np.ones_like(xs), 0.1)), positive=True)
    np.testing.assert_allclose(model.report.relative_noise, 0.1, rtol=0.4)
    assert min(model.report.measurement_noise) > 0.01
    assert truth.relative_error(model.simulate(xs[2, 0], ts).xs, xs[2]) < 0.1
    assert "..." not in model.equations()


def test_a_dose_that_is_known_only_at_the_start_predicts_the_response():
    def absorption(x):
        return [-1.5 * x[0], 3 * x[0] - 0.2 * x[1]]

    ts = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12])
    *xs, new = (truth.flow(absorption, [dose, 0], ts) for dose in (3, 3.5, 4, 5, 5.5, 6, 4.5))
    seen = noisy(np.array(xs), 0.3)
    seen[:, 0, 0], seen[:, 1:, 0] = np.array(xs)[:, 0, 0], np.nan
    model = sfl.fit(sfl.Trajectories(ts, seen))
    assert truth.relative_error(model.simulate(new[0], ts).xs[:, 1], new[:, 1]) < 0.1
