"""`fit` as it runs on a TPU, which has no float64."""

import re

import jax
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._fit import candidate
from tests import truth
from tests.fit.test_fit import SHAPE, bumpy, error
from tests.scale.worker import QUERIES, spiral_field, spirals


@pytest.fixture(autouse=True)
def no_float64(monkeypatch):
    monkeypatch.setattr("sfl_jax._numerics.device.platform", lambda: "tpu")
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize(
    "field, noise, choice, limit",
    [
        (truth.van_der_pol, 0.02, "sparse", 0.01),
        (truth.pendulum, 0.0, "sparse", 1e-3),
        (bumpy, 0.02, "sparse", 0.04),
    ],
)
@pytest.mark.slow
def test_accuracy(field, noise, choice, limit):
    model = sfl.fit(sfl.Trajectories(*truth.runs(field, noise=noise, **SHAPE)))
    xs = truth.runs(field, **SHAPE)[1]
    assert model.report.choice == choice and error(model, field, xs) < limit
    assert model.remainder is None and np.isfinite(model.std(xs)).all()


@pytest.mark.slow
def test_large_data():
    model = sfl.fit(spirals(100, 100), kernel=sfl.Polynomial(1))
    assert truth.relative_error(model(QUERIES), spiral_field(QUERIES)) < 1e-3


def test_its_step_lowers_for_a_tpu_at_full_precision(monkeypatch):
    class Seen(Exception):
        pass

    def interrupt(*arguments, **options):
        raise Seen(*arguments)

    step = candidate.step
    monkeypatch.setattr(candidate, "step", interrupt)
    with pytest.raises(Seen) as seen:
        sfl.fit(sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE)))
    traced = jax.jit(lambda *arrays: step(*arrays, averages=True)).trace(*seen.value.args)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 20 and all("HIGHEST" in product for product in products)
    assert "callback" not in text and "f64" not in text
