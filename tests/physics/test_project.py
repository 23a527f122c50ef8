import jax
import numpy as np
import pytest

import sfl_jax as sfl
from tests.physics.common import (
    FLIP,
    FRESH,
    FRESH_INPUTS,
    NOISE,
    SOLVERS,
    STARTS,
    divergence,
    pendulum,
    pendulum_windows,
    rms,
    trajectories,
)


def test_projection_removes_divergence_and_error_in_any_units():
    units = np.array([100.0, 0.01])
    plain = trajectories(lambda x: pendulum(x, damping=0.0), STARTS, noise=0.03)
    windows = sfl.make_windows(sfl.Trajectories(plain.ts, plain.xs * units))
    kernel = sfl.RBF(1.5 * units, units**2)
    model = sfl.solve(windows, kernel, noise=sfl.Noise(0.03 * units), solver=SOLVERS["low_rank"])
    points, truth = FRESH * units, pendulum(FRESH, damping=0.0)

    projected = sfl.project(model, sfl.DivergenceFree())
    sources = jax.jit(jax.vmap(lambda x: divergence(projected, x)))(points)
    assert np.abs(sources).max() < 1e-9
    after, before = (rms(np.asarray(f(points)) / units - truth) for f in (projected, model))
    assert after < 0.9 * before
    with pytest.raises(ValueError, match="no posterior"):
        projected.std(points)

    expected, narrow = np.asarray(projected(points)), model.narrowed()
    with jax.enable_x64(False):
        actual = np.asarray(sfl.project(narrow, sfl.DivergenceFree())(points))
    np.testing.assert_allclose(actual / units, expected / units, atol=1e-4)


def test_on_symmetric_points_it_is_the_group_average_with_its_gradient():
    windows, points = pendulum_windows(), np.vstack([FRESH, -FRESH])
    kernel = sfl.Equivariant(FLIP, sfl.Polynomial(3))

    def both(offset):
        options = {"known": lambda x: offset * (1 + x**2 + x**3), "noise": sfl.Noise(NOISE)}
        model = sfl.solve(windows, sfl.Polynomial(2), **options)
        projected = sfl.project(model, kernel, sfl.Tikhonov(1e-12), points=points)
        return projected(2 * FRESH), (model(2 * FRESH) - model(-2 * FRESH)) / 2

    for actual, expected in jax.jit(lambda offset: jax.jvp(both, (offset,), (1.0,)))(0.3):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert np.abs(expected).max() > 1


def test_centres_at_a_single_input_still_carry_the_gain():
    # `fit` picks such centres.
    solver = sfl.LowRank(24, sfl.Points(1.3 * FRESH, np.full((24, 1), 0.2)))
    kernel = sfl.Equivariant(FLIP, sfl.RBF([2.0, 4.0], 4.0), inputs=[1, -1])
    model = sfl.solve(pendulum_windows(inputs=True), kernel, noise=sfl.Noise(NOISE), solver=solver)
    projected = sfl.project(model, sfl.ControlAffine(sfl.Polynomial(5), sfl.Polynomial(0)))
    for field in (model, projected):
        assert rms(field(FRESH, FRESH_INPUTS) - pendulum(FRESH, FRESH_INPUTS)) < 0.03


def test_points_must_suit_the_field(unchecked):
    model = sfl.solve(pendulum_windows(), sfl.Polynomial(1), sfl.Landweber(5))
    with pytest.raises(ValueError, match="has 2 states and 0 inputs"):
        sfl.project(model, sfl.CurlFree(), points=FRESH, inputs=FRESH)
    with pytest.raises(TypeError, match="must be a kernel"):
        sfl.project(model, divergence)
