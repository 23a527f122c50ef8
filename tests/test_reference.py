import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth
from tests.conftest import ROOT


def test_field_suite_matches_its_published_definition():
    for entry in json.loads((ROOT / "benchmarks/accuracy/field_suite.json").read_text()):
        system = sfl.reference.FIELD_SUITE[entry["name"]]
        x = np.random.default_rng(0).uniform(entry["low"], entry["high"])
        names = {f"x_{k}": value for k, value in enumerate(x)} | {"sin": np.sin}
        np.testing.assert_allclose(system(x), [eval(text, names) for text in entry["rhs"]])
        assert (list(system.low), system.duration) == (entry["low"], entry["duration"])


def test_sample_matches_scipy(dtype):
    rng = np.random.default_rng(0)
    ts, us = truth.irregular_times(rng, 20, 5.0), rng.uniform(-1, 1, 20)
    data = sfl.reference.sample(sfl.reference.driven_pendulum, [1.0, 0.0], ts, us)
    assert data.input_mode == "held"
    expected = truth.flow(truth.pendulum, [1, 0], ts, us)
    np.testing.assert_allclose(data.xs[0], expected, atol=truth.tolerance(dtype, 1e-10, 1e-4))


def test_sample_with_a_callable_input_and_noise():
    ts = 5 + np.linspace(0, 3, 500)
    data = sfl.reference.sample(
        lambda x, u: u, 0.0, ts, lambda t, x: jnp.cos(t), 0.1, jax.random.key(0)
    )
    assert data.input_mode == "smooth"
    np.testing.assert_allclose(data.us[0, :, 0], np.cos(ts), atol=1e-12)
    assert np.std(data.xs[0, :, 0] - np.sin(ts)) == pytest.approx(0.1, rel=0.1)
    with pytest.raises(ValueError, match="needs a `key`"):
        sfl.reference.sample(lambda x: -x, 1.0, ts, noise=0.1)


def test_a_callable_input_sees_large_time_stamps_exactly():
    ts = 1.7e9 + np.arange(0, 101, 10.0)
    with jax.enable_x64(False):
        data = sfl.reference.sample(lambda x, u: u, 0.0, ts, us=lambda t, x: (t - 1.7e9) / 100)
    np.testing.assert_allclose(data.us[0, :, 0], np.arange(11) / 10, rtol=1e-6)
    np.testing.assert_allclose(data.xs[0, -1], 50, rtol=1e-5)
