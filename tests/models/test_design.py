"""Designed inputs, judged on the true system."""

import jax
import numpy as np
import pytest

import sfl_jax as sfl
from tests.edges.samples import FOLDER

TS = np.linspace(0, 12, 40)


def spring(us):
    """The exact states of `x'' = u - x` from rest, under held inputs."""
    z = [0j]
    for u, step in zip(np.ravel(us), np.diff(TS), strict=False):
        z.append(u + (z[-1] - u) * np.exp(-1j * step))
    return np.stack([np.real(z), np.imag(z)], axis=-1)


def information(us):
    """Of linear regression on the true path."""
    rows = np.column_stack([np.ones(len(TS)), spring(us), us])
    return np.linalg.slogdet(rows.T @ rows)[1]


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    us = rng.uniform(-1, 1, 40)
    data = sfl.Trajectories(TS, spring(us) + rng.normal(0, 0.01, (40, 2)), us, input_mode="held")
    kernel, noise = sfl.Polynomial(1), sfl.Noise(0.01)
    return sfl.solve(sfl.make_windows(data), kernel, noise=noise, solver=sfl.LowRank(8))


def test_the_design_finds_the_resonance_or_keeps_to_its_region(model):
    us = sfl.design_input(model, [0, 0], TS, -1, 1)
    assert us.shape == (40, 1) and np.abs(us).max() <= 1
    rng = np.random.default_rng(1)
    binary = [rng.choice([-1, 1], 40)[np.arange(40) // hold] for hold in [2, 4, 8, 16] * 50]
    assert information(us) > np.quantile(list(map(information, binary)), 0.97)
    assert np.abs(spring(us)).max() > 4  # It takes resonance: a constant input reaches 2.
    us = sfl.design_input(model, [0, 0], TS, -1, 1, region=(-2, 2))
    assert 1.5 < np.abs(spring(us)).max() < 2.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low": 2}, "no greater than"),
        ({"low": [0, 0]}, "one value for each"),
        ({"high": np.inf}, "must be finite"),
        ({"low": 1}, "nothing to choose"),
        ({"x0": [0, np.nan]}, "`x0` needs"),
        ({"ts": TS[::-1]}, "increasing"),
        ({"region": ([0, 0], [0, 1])}, "some width"),
    ],
)
def test_bad_arguments(model, changes, message):
    with pytest.raises(ValueError, match=message):
        sfl.design_input(model, **{"x0": [0, 0], "ts": TS, "low": -1, "high": 1} | changes)


def test_models_that_cannot_be_designed_for(model):
    with pytest.raises(ValueError, match="no inputs"):
        sfl.design_input(sfl.load(FOLDER / "v1" / "exact.sfl"), [0, 0], TS, -1, 1)
    with pytest.raises(ValueError, match="no posterior"):
        sfl.design_input(model.sample(jax.random.key(0)), [0, 0], TS, -1, 1)
