"""Physics through `fit`. Each kind of call compiles anew, so each test asks several things."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sfl_jax as sfl
from tests.physics.common import (
    FRESH,
    FRESH_INPUTS,
    STARTS,
    J,
    pendulum,
    pendulum_data,
    rms,
    trajectories,
)


@pytest.mark.slow
def test_damping_energy_and_bands_in_other_units_with_x64_off():
    units, second = np.array([100.0, 0.01]), 20.0
    plain = pendulum_data(samples=48, noise=0.02)
    ts, xs = np.asarray(plain.ts) * second, np.asarray(plain.xs) * units
    with jax.enable_x64(False):
        kernel = sfl.PortHamiltonian(J, kernel=sfl.RBF())
        model = sfl.fit(sfl.Trajectories(ts, xs), kernel=kernel)
        points = FRESH * units
        damping, energy = np.asarray(model.kernel.R), np.asarray(model.energy(points))
        rates, std = (np.asarray(fn(points)) * second / units for fn in (model, model.std))
    np.testing.assert_allclose(damping[1, 1], 0.15 * units[1] / units[0], rtol=0.1)
    true_energy = FRESH[:, 1] ** 2 / 2 - np.cos(FRESH[:, 0])
    assert np.std(energy * second / units.prod() - true_energy) < 0.01
    assert 0.3 < rms((rates - pendulum(FRESH)) / std) < 2


@pytest.mark.slow
def test_a_stated_energy_comes_out_as_an_expression(tmp_path):
    def spring(x):
        return np.stack([x[..., 1], -np.tanh(2 * x[..., 0]) - 0.2 * x[..., 1]], axis=-1)

    data = trajectories(spring, STARTS, samples=48, noise=0.02)
    sfl.save(tmp_path / "model.sfl", sfl.fit(data, kernel=sfl.PortHamiltonian(J)))
    model = sfl.load(tmp_path / "model.sfl")
    assert rms(model(FRESH) - spring(FRESH)) < 0.005
    np.testing.assert_allclose(model.kernel.R, np.diag([0, 0.2]), rtol=0.02)
    energy = FRESH[:, 1] ** 2 / 2 + np.log(np.cosh(2 * FRESH[:, 0])) / 2
    assert np.std(model.energy(FRESH) - energy) < 0.005
    equations = model.equations()
    first, second = equations.terms.values()
    assert list(first) == ["x1"] and [term[:5] for term in second] == ["x1", "tanh("]
    assert "log(cosh(" in equations.splitlines()[-1] and "Terms of H. Certain:" in str(model.report)
    sfl.ODE(equations)


class Gravity(eqx.Module):
    strength: jax.Array

    def __call__(self, x, u):
        return jnp.array([x[1], -self.strength * jnp.sin(x[0])])


@pytest.mark.slow
def test_known_parameters_are_estimated_and_unlearned_rows_stay_exact():
    options = {"known": Gravity(jnp.asarray(0.6)), "learn": [1]}
    kernel = sfl.Polynomial(1, coords=[1, 2])
    model = sfl.fit(pendulum_data(inputs=True), kernel=kernel, **options)
    rates = model(FRESH, FRESH_INPUTS)
    np.testing.assert_allclose(model.known.strength, 1, rtol=0.02)
    np.testing.assert_array_equal(rates[:, 0], FRESH[:, 1])
    assert rms(rates - pendulum(FRESH, FRESH_INPUTS)) < 0.01
    assert not any("told apart" in warning for warning in model.report.warnings)

    # The same shapes, so nothing compiles: now a feedback law sets the input.
    def law(x):
        return -0.4 * x[..., 1:] - 0.2 * x[..., :1]

    data = trajectories(pendulum, STARTS, inputs=law, noise=1e-3)
    report = sfl.fit(data, kernel=kernel, **options).report
    assert "f and g cannot be told apart" in str(report)


def epidemic(x):
    infections, recoveries = 2 * x[..., 0] * x[..., 1], x[..., 1] / 2
    return np.stack([-infections, infections - recoveries, recoveries], axis=-1)


def test_conserved_totals_hold_along_rollouts_of_the_model_and_its_samples():
    starts = [[0.95, 0.05, 0.0], [0.8, 0.2, 0.0], [0.7, 0.1, 0.2], [0.5, 0.3, 0.1]]
    data = trajectories(epidemic, starts, noise=0.005)
    model = sfl.fit(data, kernel=sfl.Polynomial(2), conserve=[[1, 1, 1]])
    start, ts = np.array([0.85, 0.1, 0.05]), np.linspace(0, 4, 9)

    @jax.jit
    def rollouts(key):
        return jnp.stack([m.simulate(start, ts, dt=0.1).xs for m in (model, model.sample(key))])

    paths = rollouts(jax.random.key(0))
    np.testing.assert_allclose(paths.sum(axis=-1), 1, atol=1e-12)
    truth = solve_ivp(lambda _, x: epidemic(x), (0, 4), start, t_eval=ts, rtol=1e-9).y.T
    np.testing.assert_allclose(paths, [truth, truth], atol=0.02)
