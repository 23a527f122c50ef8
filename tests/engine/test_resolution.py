"""Stiff fields, and long data that needs few nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sfl_jax as sfl
from sfl_jax._engine.dynamics import Given
from sfl_jax._engine.nodes import place_nodes
from sfl_jax._engine.resolution import Resolution
from sfl_jax._fit.recording import record


def robertson(x):
    first, second, third = 0.04 * x[0], 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
    return [second - first, first - second - third, third]


@pytest.fixture(scope="module")
def kinetics():
    ts, options = np.append(0, np.logspace(-5, 4, 80)), {"rtol": 1e-8, "atol": 1e-14}
    xs = solve_ivp(lambda _, x: robertson(x), (0, 1e4), [1, 0, 0], "LSODA", ts, **options).y.T
    return xs, sfl.Trajectories(ts, xs * np.random.default_rng(0).normal(1, 0.01, xs.shape))


def test_smoothing_damps_a_mode_that_is_too_fast_for_the_steps(kinetics):
    xs, data = kinetics
    noise = sfl.Noise([1e-6, 1e-8, 1e-6], relative=0.01)
    path = sfl.smooth(lambda x: jnp.array(robertson(x)), data, noise=noise).xs[0]
    assert np.all(np.sqrt(np.mean((path - xs) ** 2, axis=0)) < 0.005 * xs.std(axis=0))


def test_the_scales_of_log_spaced_data_come_from_its_short_steps(kinetics):
    recording = record(kinetics[1], 1, 0, True)
    assert recording.scales.amplitude[1] == pytest.approx(0.04, rel=0.3)
    assert recording.decays[1] == pytest.approx(6e7 * kinetics[0][:, 1].max(), rel=0.5)
    # Steps as uneven as those, but with nothing fast to see.
    ts = np.cumsum(np.repeat([1e-4, 0.1], 50))
    assert not record(sfl.Trajectories(ts, np.sin(ts + 1)), 1, 0, True).decays.any()


def test_only_the_nodes_that_the_field_needs_are_used():
    ts, stencil = 0.1 * np.arange(50), sfl.CentredAdams(6)

    @jax.jit
    def intervals(rate, level, data):
        field = Given(lambda x: rate * jnp.array([x[1], -x[0]]))
        resolve = lambda guess: Resolution.of(field, level, stencil, guess)  # noqa: E731
        nodes = place_nodes(data, stencil, 4, field, np.zeros(2), True, resolve, True)
        return nodes.grid.chain.linked.sum() // 49

    def circle(rate, missing=-1):
        xs = np.stack([np.sin(rate * ts), np.cos(rate * ts)], axis=1)
        return sfl.Trajectories(ts, np.where(ts[:, None] == missing, np.nan, xs))

    assert intervals(1.0, 0.05, circle(1)) == 1 and intervals(6.0, 0.05, circle(6)) == 4
    assert intervals(1.0, 1e-9, circle(1)) == 4
    assert intervals(1.0, 0.05, circle(1, missing=0)) == 4
