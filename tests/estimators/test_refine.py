import numpy as np
import pytest
from scipy.optimize import least_squares

import sfl_jax as sfl
from tests import truth
from tests.estimators.test_transforms import assert_gradient_matches_differences


def linear(x):
    return np.asarray(x) @ np.array([[-0.1, 1], [-1, -0.2]]).T


def test_refinement_finds_the_least_squares_trajectory(dtype):
    ts, xs = truth.runs(linear, count=1, samples=40, duration=8.0, noise=0.1)
    xs = np.where(np.arange(80).reshape(xs.shape) % 7 == 3, np.nan, xs)

    def misses(p):
        path = truth.flow(lambda x: p[:2] + x @ p[2:6].reshape(2, 2), p[6:], ts[0])
        return np.append(np.nan_to_num(path - xs[0]) / 0.1, p[:6])

    best = least_squares(misses, [0, 0, 0, -1, 1, 0, 1, 0], x_scale="jac").x
    data = sfl.Trajectories(ts, xs.astype(dtype))
    first = sfl.solve(sfl.make_windows(data), sfl.Polynomial(1), noise=sfl.Noise(0.1))
    expected = best[:2] + np.eye(2) @ best[2:6].reshape(2, 2)
    error = truth.relative_error(sfl.refine(data, first)(np.eye(2)), expected)
    assert (
        error
        < truth.tolerance(dtype, 1e-4, 5e-3)
        < truth.relative_error(first(np.eye(2)), expected)
    )


@pytest.mark.parametrize("solver", [sfl.Exact(), sfl.LowRank(8)])
def test_gradients_of_the_fixed_point(solver):
    ts, xs = truth.runs(samples=8, duration=2.0, noise=0.02)

    def loss(kernel, noise, ts, xs):
        data = sfl.Trajectories(ts, xs)
        first = sfl.solve(
            sfl.make_windows(data, sfl.AdamsMoulton(1)), kernel, noise=noise, solver=solver
        )
        return sfl.refine(data, first)(np.array([0.3, -0.2])).sum()

    assert_gradient_matches_differences(
        loss, (sfl.RBF(1.5), sfl.Noise(0.03, 0.02), ts, xs), step=2e-4
    )


def test_inserted_nodes_restore_the_order_with_held_inputs():
    rng = np.random.default_rng(0)
    ts, us = 0.3 * np.arange(60), rng.uniform(-1, 1, 60)
    data = sfl.Trajectories(ts, truth.flow(truth.pendulum, [2, 0], ts, us), us, input_mode="held")
    first = sfl.solve(sfl.make_windows(data), sfl.Terms(1, trig=True), noise=sfl.Noise(1e-4))
    x, u = rng.uniform(-1, 1, (20, 2)), rng.uniform(-1, 1, 20)
    before, after = (
        truth.relative_error(f(x, u), truth.pendulum(x, u))
        for f in (first, sfl.refine(data, first))
    )
    assert after < 1e-4 and after < before / 30


def test_smoothing_fills_gaps_and_unmeasured_states(dtype):
    ts, xs = truth.runs(count=3, samples=100, duration=10.0)
    windows = sfl.make_windows(sfl.Trajectories(ts, xs))
    model = sfl.solve(windows, sfl.Terms(1, trig=True), sfl.Tikhonov(1e-9))
    angles = xs[..., 0] + 0.02 * np.random.default_rng(0).standard_normal(ts.shape)
    angles[:, 30:60] = np.nan
    smoothed = sfl.smooth(model, sfl.Trajectories(ts, angles), noise=sfl.Noise(0.02, 1e-4))
    assert np.sqrt(np.mean((smoothed.xs - xs) ** 2)) < 0.006


def test_refinement_says_what_it_needs():
    data = sfl.Trajectories(*truth.runs(noise=0.02))
    windows = sfl.make_windows(data)
    with pytest.raises(ValueError, match="GradientFlow"):
        sfl.refine(data, sfl.solve(windows, sfl.RBF(), sfl.GradientFlow(1e-3)))
    field = sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(1e-3))
    with pytest.raises(ValueError, match="noise"):
        sfl.refine(data, field)
    with pytest.raises(RuntimeError, match="did not converge"):
        sfl.refine(data, field, noise=sfl.Noise(0.02), max_steps=1)
    with pytest.raises(ValueError, match="3 states"):
        sfl.smooth(field, sfl.Trajectories(np.arange(5), np.ones((5, 3))))
