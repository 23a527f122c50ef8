"""A linear plant is learned exactly, so every result has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import sfl_jax as sfl
from tests.physics.common import STARTS, trajectories

A, B = np.array([[0.0, 1.0], [-2.0, -0.3]]), np.array([[0.0], [0.7]])
START, TS = np.array([1.0, -0.5]), np.linspace(0, 2, 9)


@pytest.fixture(scope="module")
def plant():
    data = trajectories(lambda x, u: x @ A.T + u @ B.T, STARTS, step=1e-3, inputs=True, noise=0)
    return sfl.solve(sfl.make_windows(data), sfl.Polynomial(1), sfl.Tikhonov(1e-12))


def test_jacfwd_gives_the_linearisation(plant, dtype):
    model = plant if dtype == np.float64 else narrowed(plant)
    a, b = jax.jit(jax.jacfwd(model, (0, 1)))(START.astype(dtype), np.zeros(1, dtype))
    np.testing.assert_allclose(np.hstack([a, b]), np.hstack([A, B]), atol=1e-5)


def narrowed(model):
    with jax.enable_x64(True):
        return model.narrowed()


def test_feedback_gives_the_closed_loop_and_its_gradient(plant):
    def final(gains):
        return plant.simulate(START, TS, lambda t, x: -gains @ x, dt=0.05).xs[-1]

    def closed_form(gains):
        return expm(TS[-1] * (A - B * gains)) @ START

    gains = np.array([1.0, 2.0])
    slopes = [(closed_form(gains + h) - closed_form(gains - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    value, slope = jax.jit(lambda gains: (final(gains), jax.jacrev(final)(gains)))(gains)
    np.testing.assert_allclose(value, closed_form(gains), atol=1e-5)
    np.testing.assert_allclose(slope, np.transpose(slopes), atol=1e-5)


def test_both_derivative_modes_give_the_impulse_response(plant, dtype):
    model = plant if dtype == np.float64 else narrowed(plant)

    def final(us):
        return model.simulate(START.astype(dtype), TS, us, dt=0.05).xs[-1]

    step = expm(TS[1] * np.block([[A, B], [np.zeros((1, 3))]]))
    responses = [np.linalg.matrix_power(step[:2, :2], k) @ step[:2, 2] for k in range(7, -1, -1)]
    expected = np.transpose([*responses, np.zeros(2)])

    def cost(us):
        return jnp.sum(final(us) ** 2) / 2

    # A narrowed model has second derivatives through a rollout in forward mode only.
    hessian = jax.hessian if dtype == np.float64 else lambda fn: jax.jacfwd(jax.jacfwd(fn))
    every = jax.jit(lambda us: (jax.jacfwd(final)(us), jax.jacrev(final)(us), hessian(cost)(us)))
    forward, reverse, curvature = every(np.zeros(len(TS), dtype))
    np.testing.assert_allclose([forward, reverse], [expected, expected], atol=1e-5)
    np.testing.assert_allclose(curvature, expected.T @ expected, atol=1e-5)
