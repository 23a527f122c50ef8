import jax
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth


def lorenz_96(x):
    return (np.roll(x, -1, axis=-1) - np.roll(x, 2, axis=-1)) * np.roll(x, 1, axis=-1) - x + 8


@pytest.mark.slow
def test_fit_finds_the_equations_of_states_too_many_to_couple():
    rng, ts = np.random.default_rng(0), 0.02 * np.arange(42)
    xs = np.stack([truth.flow(lorenz_96, 2 + 4 * rng.normal(size=25), ts) for _ in range(5)])
    data = sfl.Trajectories(ts, xs[:4] + 0.02 * rng.standard_normal(xs[:4].shape))
    model, fresh = sfl.fit(data), xs[4]
    expected = {"1": 8, "x5": -1, "x4*x6": 1, "x3*x4": -1}
    assert model.equations().terms["x5"] == pytest.approx(expected, rel=0.02)
    misses = model(fresh) - lorenz_96(fresh)
    assert truth.relative_error(model(fresh), lorenz_96(fresh)) < 0.005
    assert 0.3 < np.std(misses / model.std(fresh)) < 3
    assert np.std(model.sample(jax.random.key(0))(fresh) - model(fresh)) < 3 * misses.std()
    head = sfl.Trajectories(ts[:32], data.xs[0, :32])
    assert np.std(sfl.smooth(model, head, nodes_per_sample=1).xs[0] - xs[0, :32]) < 0.01


@pytest.mark.parametrize("solver", [sfl.Exact(), sfl.LowRank(64), sfl.Iterative(rank=16)])
def test_solve_with_a_thousand_states(solver):
    rng, ts = np.random.default_rng(0), 0.1 * np.arange(60)
    embedding = rng.normal(size=(2, 1000)) / np.sqrt(1000)
    circle = np.stack([np.cos(ts), np.sin(ts)], axis=1)
    windows = sfl.make_windows(sfl.Trajectories(ts, circle @ embedding))
    field = sfl.solve(windows, sfl.RBF(2.0), noise=sfl.Noise(1e-4, 1e-4), solver=solver)
    expected = circle[:, ::-1] * [-1, 1] @ embedding
    assert truth.relative_error(field(circle @ embedding), expected) < 1e-3
