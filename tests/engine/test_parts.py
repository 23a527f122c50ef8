"""The engine's pieces, each against its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad

import sfl_jax as sfl
from sfl_jax._engine.dynamics import Dynamics, Given
from sfl_jax._engine.nodes import _despiked, place_nodes
from sfl_jax._engine.problem import Problem, State
from sfl_jax._engine.step import step
from sfl_jax._numerics import heavy_tails
from sfl_jax._numerics.linalg import log_determinants
from sfl_jax._numerics.line_search import backtrack
from tests import truth


def test_every_step_lowers_the_plain_objective_until_it_is_stationary():
    data, noise = sfl.Trajectories(*truth.runs(noise=0.05)), sfl.Noise(0.05, 0.3)
    nodes = jax.jit(lambda d: place_nodes(d, sfl.CentredAdams(4), 1, Given(), np.zeros(2)))(data)
    segment = jax.tree.map(lambda x: x[0], nodes.segments)
    dynamics = Dynamics(Given(), sfl.RBF(), segment.windows.nodes[::3])
    problem, windows = Problem(dynamics, noise, np.ones(2)), segment.windows

    @jax.jit
    @jax.value_and_grad
    def objective(state):
        states, field = state.states[0], dynamics.field(dynamics.basis(True), state.weights)
        defects = windows.label_map(states) - windows.forcing(field(segment.nodes(states)))
        squares = ((segment.grid.measured - states) / 0.05) ** 2
        tails = 16 + 5 * jnp.log1p(jnp.maximum(squares - 16, 0) / 5)
        process = defects**2 * windows.steps[:, None] / 0.3**2
        return (jnp.minimum(squares, tails).sum() + process.sum() + jnp.sum(state.weights**2)) / 2

    state, advance = State(nodes.guess + 0.5, np.full((1, 22, 1), 3.0)), jax.jit(step)
    values = [objective(state)[0]]
    for _ in range(25):
        state = advance(problem, nodes.segments, state).state
        values.append(objective(state)[0])
    assert np.all(np.diff(values) < 1e-6) and values[-1] < values[0] / 10
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(objective(state)[1])) < 1e-4


@pytest.mark.parametrize(("minimum", "share"), [(1.0, 1.0), (0.2, 0.25), (0.01, 1 / 64), (-1, 0)])
def test_the_line_search_stops_near_the_minimum(minimum, share):
    def objective(share):
        return jnp.where(share > 50 * abs(minimum), jnp.nan, (share / minimum - 1) ** 2)

    found, value = backtrack(objective, *jnp.ones(3))
    assert found == pytest.approx(share, rel=0.5) and value == objective(found)


def test_an_outlier_weight_gives_the_heavy_tailed_cost():
    squares = np.array([1.0, 16, 30, 1e4])
    weights = 1 / (1 + np.maximum(squares - 16, 0) / 5)
    gaussian = (weights * squares - np.log(weights)) / 2
    expected = np.minimum(squares, 16) / 2 - 2.5 * np.log(weights)
    np.testing.assert_allclose(gaussian + heavy_tails.excess(weights), expected)


def test_a_miss_is_the_integral_of_one_over_the_deviation():
    miss = sfl.Noise(0.1, relative=0.05).standardised(np.array([[300.0]]), np.array([[-1.0]]))
    assert miss[0, 0] == pytest.approx(quad(lambda x: 1 / np.hypot(0.1, 0.05 * x), -1, 300)[0])


def test_small_determinants():
    matrices = np.eye(4) + 0.3 * np.random.default_rng(0).normal(size=(9, 4, 4))
    expected = np.linalg.slogdet(matrices)[1].sum()
    assert log_determinants(jnp.asarray(matrices)) == pytest.approx(expected)


def test_the_first_guess_loses_its_spikes_and_keeps_its_trends():
    clean, linked = np.tile(np.arange(6.0), 2)[:, None], np.arange(12) % 6 < 5
    np.testing.assert_array_equal(_despiked(clean, linked), clean)
    spiked = clean + 1000 * np.isin(np.arange(12), [2, 6, 11])[:, None]
    assert np.abs(_despiked(spiked, linked) - clean).max() <= 1
