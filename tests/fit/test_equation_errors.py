import jax
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._models import Baseline
from sfl_jax._numerics.trees import replace
from sfl_jax._symbolic import ODE


@pytest.fixture(scope="module")
def model():
    data = sfl.reference.pendulum.sample(jax.random.key(0), runs=3, samples=20, noise=0.01)
    kernel, solver = sfl.Terms(1, trig=True), sfl.LowRank(8)
    return sfl.solve(sfl.make_windows(data), kernel, sfl.Tikhonov(1e-4), solver=solver)


def test_standard_errors_are_the_spread_of_posterior_draws(model):
    draws = jax.vmap(model.sample)(jax.random.split(jax.random.key(1), 2000))
    spread = np.std(draws.expansion.coefficients, axis=0).swapaxes(1, 2).reshape(2, -1)
    errors = [list(row.values()) for row in model.equations().errors.values()]
    np.testing.assert_allclose(errors, spread, rtol=0.06)
    assert not any(model.sample(jax.random.key(0)).equations().errors.values())


def test_the_text_is_in_the_grammar_of_ode(model):
    ODE(str(replace(model, baseline=Baseline(np.eye(2), np.ones(2))).equations()))
