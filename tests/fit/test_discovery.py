"""Derived variables through the public `fit`: at size, beside a kernel, under laws, and refined."""

import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth

pytestmark = pytest.mark.slow


def drawn(field, low, high, runs=4, samples=40, duration=6.0, noise=0.005, seed=0):
    rng, ts = np.random.default_rng(seed), np.linspace(0, duration, samples)
    xs = np.stack([truth.flow(field, x0, ts) for x0 in rng.uniform(low, high, (runs, len(low)))])
    return sfl.Trajectories(ts, xs + noise * rng.standard_normal(xs.shape))


def rates(function):
    return lambda x: np.stack(function(*np.moveaxis(np.asarray(x), -1, 0)), axis=-1)


def error(model, field, data):
    xs = np.asarray(data.xs).reshape(-1, data.xs.shape[-1])
    return truth.relative_error(model(xs), field(xs))


def test_refine_moves_a_shared_parameter_and_leaves_an_equation():
    def culture(half):
        return rates(
            lambda x, y: [1 - x * y / (half + x) - x / 5, (2 * x / (half + x) - 1) * y / 2]
        )

    box = [0.3, 0.3], [3, 3]
    model = sfl.fit(drawn(culture(0.8), *box))
    data = drawn(culture(1.3), *box, seed=1)
    refined = sfl.refine(data, model)
    equations = refined.equations()
    assert error(refined, culture(1.3), data) < 0.01
    assert not any(equations.kernel_share.values())
    (shared,) = {term for row in equations.terms.values() for term in row if "/" in term}
    assert float(shared.split("(")[1].split()[0]) == pytest.approx(1.3, rel=0.03)


def test_one_row_has_terms_and_a_remainder():
    field = rates(lambda x, y: [y, 0.3 * np.cos(x * y + x**2) - 4 * np.sin(2 * x) - 0.3 * y])
    data = drawn(field, [-1.2, -2], [1.2, 2], noise=0.002)
    model = sfl.fit(data)
    equations = model.equations()
    assert list(equations.terms["x0"]) == ["x1"] and equations.kernel_share["x0"] == 0
    assert equations.terms["x1"]["sin(2*x0)"] == pytest.approx(-4, rel=0.1)
    assert 0 < equations.kernel_share["x1"] < 0.5
    assert error(model, field, data) < 0.04


@pytest.mark.parametrize("gain", [1.0, 0.97])
def test_a_velocity_has_a_coefficient_of_one_unless_the_data_denies_it(gain):
    field = rates(lambda x, y: [gain * y, -np.sin(x) - 0.15 * y])
    equations = sfl.fit(drawn(field, [-2.5, -1], [2.5, 1])).equations()
    assert equations.terms["x0"] == pytest.approx({"x1": gain}, rel=1e-12 if gain == 1 else 0.01)
    assert equations.startswith("dx0/dt = x1\n") == (gain == 1)


def sticky(x, y):
    return [y, -4 * np.sin(x) - 0.1 * y - 0.01 * np.tanh(20 * y) * (2 + np.sin(5 * x * y + 3 * x))]


def test_a_small_effect_in_precise_data_does_not_draw_in_many_terms():
    data = drawn(rates(sticky), [-1.5, -2], [1.5, 2], samples=120, noise=1e-4)
    model = sfl.fit(data)
    row = model.equations().terms["x1"]
    assert len(row) <= 4 and row["sin(x0)"] == pytest.approx(-4, rel=0.02)
    assert error(model, rates(sticky), data) < 0.005


def test_a_saturating_reaction_with_a_conserved_total_and_positive_states():
    field = rates(lambda s, p, q: [-s / (0.5 + s), s / (0.5 + s) - 0.4 * p, 0.4 * p])
    data = drawn(field, [1, 0.1, 0.1], [4, 1, 1], duration=4.0)
    model = sfl.fit(data, conserve=[[1, 1, 1]], positive=True)
    assert [len(row) for row in model.equations().terms.values()] == [1, 2, 1]
    xs = np.maximum(np.asarray(data.xs).reshape(-1, 3), 0.02)  # Noise takes some below zero.
    assert truth.relative_error(model(xs), field(xs)) < 0.005
    path = np.asarray(model.simulate(np.array([2.0, 0, 0]), np.linspace(0, 20, 30)).xs)
    assert path.min() > -1e-6 and np.ptp(path.sum(axis=-1)) < 1e-6


@pytest.mark.parametrize(
    ("kernel", "field", "expected"),
    [
        (
            sfl.CurlFree(),
            rates(lambda x, y: [np.sin(y - x) - x / 2, np.sin(x - y) - y / 5]),
            [{"x0", "sin(x1 - x0)"}, {"x1", "sin(x1 - x0)"}],
        ),
        (sfl.Equivariant([np.eye(2), -np.eye(2)]), truth.pendulum, [{"x1"}, {"x1", "sin(x0)"}]),
    ],
)
def test_a_law_holds_with_derived_variables(kernel, field, expected):
    data = drawn(field, [-2.5, -1], [2.5, 1])
    model = sfl.fit(data, kernel=kernel)
    assert [set(row) for row in model.equations().terms.values()] == expected
    assert error(model, field, data) < 0.01


def test_a_ring_of_ten_neurons():
    def ring(x):
        return 2 * np.tanh(1.5 * np.roll(x, 1, axis=-1) - np.roll(x, -1, axis=-1)) - x

    data = drawn(ring, [-2] * 10, [2] * 10, runs=8, samples=20, duration=2.5)
    model = sfl.fit(data)
    for k, row in enumerate(model.equations().terms.values()):
        assert [term[:5] for term in row] == [f"x{k}", "tanh("]
    assert error(model, ring, drawn(ring, [-2] * 10, [2] * 10, seed=1)) < 0.01
