"""Stated equations, beside SciPy's least squares and closed forms."""

from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, curve_fit

import sfl_jax as sfl
from sfl_jax import Parameter
from tests import truth

TS = np.linspace(0.25, 12, 16)
ABSORPTION = """
    dgut/dt = -ka*gut
    dblood/dt = ka*gut - ke*blood
    conc = blood/V
    gut(0) = dose
    blood(0) = 0
"""


def concentration(ts, ka, ke, volume, dose=4.0):
    return dose / volume * ka / (ka - ke) * (np.exp(-ke * ts) - np.exp(-ka * ts))


def doses(ys):
    us = np.full((*ys.shape, 1), 4.0)
    names = {"state_names": ["conc"], "input_names": ["dose"]}
    return sfl.Trajectories(TS, ys[..., None], us, input_mode="held", **names)


def measured(seed, noise=0.1):
    clean = concentration(TS, 1.5, 0.2, 0.5)
    return clean + noise * np.random.default_rng(seed).standard_normal((2, len(TS)))


def positive(**guesses):
    return {name: Parameter(guess, low=0) for name, guess in guesses.items()}


@cache
def fitted():
    return sfl.fit(doses(measured(0)), sfl.ODE(ABSORPTION, **positive(ka=30, ke=0.004, V=8)))


def least_squares(ys):
    return curve_fit(concentration, np.tile(TS, 2), ys.ravel(), (1.5, 0.2, 0.5), xtol=1e-13)


def test_estimates_and_errors_are_those_of_least_squares():
    values, covariance = least_squares(measured(0))
    found, errors = fitted().parameters, np.sqrt(np.diag(covariance))
    # Swapping the two rates fits as well, and lies farther from the guess.
    np.testing.assert_allclose([one.value for one in found.values()], values, rtol=1e-4)
    np.testing.assert_allclose([one.std for one in found.values()], errors, rtol=0.01)
    np.testing.assert_allclose(found.correlation, covariance / np.outer(errors, errors), atol=0.01)
    reach = stats.t.ppf(0.975, 32 - 3) * errors[0]
    assert found["ka"].high - found["ka"].low == pytest.approx(2 * reach, rel=0.02)
    assert "ka" in str(found) and not found.unidentified
    assert fitted().report.verdict == "good"


def test_the_model_simulates_scores_forecasts_and_exports(tmp_path):
    sfl.save(tmp_path / "model.sfl", fitted())
    model = sfl.load(tmp_path / "model.sfl")
    assert model.parameters["ka"] == fitted().parameters["ka"]
    values = [one.value for one in model.parameters.values()]
    path = model.simulate(model.start(4.0), np.append(0, TS), 4.0).xs
    np.testing.assert_allclose(model.outputs(path)[1:, 0], concentration(TS, *values), rtol=1e-6)

    new = measured(1)
    score = model.score(doses(new), lead=0)
    expected = np.sqrt(np.mean((new - concentration(TS, *values)) ** 2))
    assert (
        score.rmse[0] == pytest.approx(expected, rel=1e-3) and score.rmse < score.baseline_rmse / 5
    )

    band = model.forecast(doses(measured(0))[0], [13.0, 20.0])
    np.testing.assert_allclose(
        band.mean[:, 0], concentration(np.array([13, 20]), *values), rtol=1e-3
    )
    noise = float(model.noise.measurement[0])
    assert np.all((band.high - band.mean > 1.64 * noise) & (band.high - band.mean < 2.2 * noise))

    namespace = {}
    exec(model.equations().python(), namespace)
    np.testing.assert_allclose(namespace["rates"](0, [1, 2], [4]), model([1.0, 2.0], 4.0))
    again = sfl.ODE(model.equations())
    assert again.system.definitions["ka"].value == pytest.approx(values[0], rel=1e-5)
    draws = jax.vmap(lambda key: fitted().sample(key)([1.0, 0.0], 4.0)[0])
    spread = np.std(draws(jax.random.split(jax.random.key(0), 400)))
    assert spread == pytest.approx(model.parameters["ka"].std, rel=0.15)
    assert model.std([1.0, 0.0], 4.0)[0] == pytest.approx(model.parameters["ka"].std, rel=1e-3)


def test_refining_under_vmap_and_grad_ignores_a_failed_member():
    start = fitted()

    def rate(ys):
        model = sfl.refine(doses_traced(ys), start, tune=True)
        return jnp.where(model.ok, model.law.values[0], 0), model.ok

    def doses_traced(ys):
        return eqx.tree_at(lambda data: data.xs, doses(measured(0)), ys[..., None])

    ys = np.stack([measured(2), 1e300 * measured(3)])
    (values, ok), slopes = jax.jit(jax.vmap(jax.value_and_grad(rate, has_aux=True)))(ys)
    assert ok.tolist() == [True, False] and not np.any(slopes[1])
    assert values[0] == pytest.approx(least_squares(ys[0])[0][0], rel=1e-4)
    direction = np.random.default_rng(0).standard_normal(ys[0].shape)
    ends = [least_squares(ys[0] + h * direction)[0][0] for h in (1e-3, -1e-3)]
    assert np.vdot(slopes[0], direction) == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=2e-3)


def test_parameters_that_differ_by_run_are_pooled():
    rng = np.random.default_rng(0)
    volumes = 0.5 * np.exp(0.3 * rng.standard_normal(12))
    ys = concentration(TS, 1.5, 0.2, volumes[:, None]) + 0.1 * rng.standard_normal((12, len(TS)))
    ode = sfl.ODE(ABSORPTION + "V = Parameter(1, low=0, per_run=True)", **positive(ka=1, ke=0.1))
    with jax.enable_x64(False):
        model = sfl.fit(doses(ys), ode)
        volume = model.parameters["V"]
        assert model.for_run(3).outputs([0.0, 1.0])[0] == pytest.approx(1 / volumes[3], rel=0.03)
        # A new subject's volume comes from its first samples.
        new = doses(concentration(TS, 1.5, 0.2, 0.8)[None])
        assert model.score(new, lead=4).rmse[0] < 0.05
    np.testing.assert_allclose(volume.runs, volumes, rtol=0.03)
    assert volume.spread == pytest.approx(np.std(np.log(volumes), ddof=1), rel=0.05)
    assert volume.low < 0.5 < volume.high


def test_what_the_data_cannot_separate_is_named_and_a_lopsided_interval_is_profiled():
    ts = np.linspace(0, 4, 12)
    ys = 2 * np.exp(-2.2 * ts) + 0.2 * np.random.default_rng(3).standard_normal(12)
    ode = sfl.ODE("dx/dt = -k*x \n x(0) = a*b", **positive(k=1, a=1, b=4))
    found = sfl.fit(sfl.Trajectories(ts, ys), ode, noise=sfl.Noise(0.2)).parameters
    assert found.unidentified == [("a", "b")] and np.isinf(found["a"].std)
    assert found["b"].value / found["a"].value == pytest.approx(4, rel=0.05)

    def squares(k):
        shape = np.exp(-k * ts)
        return (ys @ ys - (ys @ shape) ** 2 / (shape @ shape)) / 0.2**2

    k = found["k"]
    ends = [
        brentq(lambda x: squares(x) - squares(k.value) - 3.8415, k.value, far) for far in (0.1, 50)
    ]
    np.testing.assert_allclose([k.low, k.high], ends, rtol=0.03)


def test_doses_delays_and_time():
    ts, rng = 0.25 * np.arange(60), np.random.default_rng(0)
    us = rng.uniform(0, 2, 10).repeat(6)

    def response(t):
        """Of dx/dt = -x + u(t - 0.6) + t / 10, with doses of 2."""
        steps = np.diff(us, prepend=0) @ -np.expm1(-np.maximum(t - 0.6 - ts[:, None], 0))
        boluses = sum(2 * (t > at) * np.exp(at - t) for at in (3, 7.1))
        return steps + boluses + (t - 1 + np.exp(-t)) / 10 + np.exp(-t)

    ode = sfl.ODE(
        "dx/dt = -k*x + u(t - delay) + t/10 \n x(3, 7.1) += dose \n x(0) = 1 \n u(0) = 0",
        delay=Parameter(0.2, low=0),
    )
    ys = response(ts) + 0.01 * rng.standard_normal(60)
    model = sfl.fit(sfl.Trajectories(ts, ys, us, input_mode="held", input_names=["u"]), ode)
    found = {name: one.value for name, one in model.parameters.items()}
    assert found == pytest.approx({"k": 1, "delay": 0.6, "dose": 2}, rel=0.02)
    np.testing.assert_allclose(model.simulate([1.0], ts, us).xs[:, 0], response(ts), atol=0.02)
    assert model([0.0], 0.0, t=5.0)[0] == pytest.approx(0.5)
    with pytest.raises(ValueError, match="depends on time"):
        model([0.0], 0.0)


def test_stiff_kinetics_with_relative_noise():
    def rates(_, x):
        a, b, c = 0.04 * x[0], 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
        return [b - a, a - b - c, c]

    ts = np.logspace(-4, 4, 40)
    xs = solve_ivp(rates, (0, 1e4), [1, 0, 0], "Radau", ts, rtol=1e-9, atol=1e-16).y.T
    ys = xs * (1 + 0.01 * np.random.default_rng(0).standard_normal(xs.shape))
    text = """
        da/dt = k2*b*c - k1*a
        db/dt = k1*a - k2*b*c - k3*b**2
        dc/dt = k3*b**2
        a(0) = 1
        b(0) = 0
        c(0) = 0
    """
    model = sfl.fit(sfl.Trajectories(ts, ys), sfl.ODE(text, **positive(k1=1, k2=1e3, k3=1e6)))
    found = {name: one.value for name, one in model.parameters.items()}
    assert found == pytest.approx({"k1": 0.04, "k2": 1e4, "k3": 3e7}, rel=0.03)
    np.testing.assert_allclose(model.report.relative_noise[1:], 0.01, rtol=0.4)


def test_a_grey_box_learns_only_what_the_stated_terms_leave():
    def duffing(x):
        x = np.asarray(x)
        return np.stack([x[..., 1], -x[..., 0] - 0.3 * x[..., 1] - 0.5 * x[..., 0] ** 3], -1)

    data = sfl.Trajectories(*truth.runs(duffing, noise=0.01, count=3, samples=30, duration=6.0))
    model = sfl.fit(data, sfl.ODE("dx/dt = v \n dv/dt = -k*x - c*v + ..."))
    for name, value in (("k", 1), ("c", 0.3)):
        assert model.parameters[name].value == pytest.approx(value, rel=0.03)
    assert model.equations().terms["v"]["x**3"] == pytest.approx(-0.5, rel=0.05)
    assert model.equations().terms["x"] == {"v": 1}


class Absorption(eqx.Module):
    rates: jax.Array

    def __call__(self, x, u):
        return jnp.stack([-self.rates[0] * x[0], self.rates[0] * x[0] - self.rates[1] * x[1]])


def test_a_module_with_an_observation():
    known = Absorption(jnp.array([2.0, 0.1]))
    options = {"learn": [], "observe": lambda x: 2 * x[1], "start": [3.0, 0.5]}
    model = sfl.fit(doses(measured(0, 0.01)), known=known, **options)
    np.testing.assert_allclose(model.known.rates, [1.5, 0.2], rtol=0.03)
    assert list(model.parameters) == ["rates[0]", "rates[1]"]
    np.testing.assert_allclose(model([1.0, 1.0], 0.0), model.known(jnp.ones(2), None))


@pytest.mark.parametrize(
    "text, options, cause",
    [
        ("dx/dt = -k*x", {}, "Nothing is measured"),
        ("dconc/dt = -k*conc \n conc(1) = 2", {}, "sample at t = 0.25"),
        ("dconc/dt = -k*conc \n conc(-1900) = 2", {}, "long before"),
        ("dconc/dt = -k*conc", {"order": 2}, "`order` has no effect"),
        ("dconc/dt = -k*conc", {"observe": abs}, "need `known=`"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(text, options, cause):
    ys = measured(0)[..., None] * [1, 2]
    with pytest.raises(ValueError, match=cause):
        sfl.fit(sfl.Trajectories(TS, ys, state_names=["conc", "other"]), sfl.ODE(text), **options)


def test_doses_alone_can_be_stated():
    ts = np.linspace(0, 10.5, 100)
    xs = 2 * np.exp(-ts) + sum((ts > at) * np.exp(at - ts) for at in (1, 2, 4, 8))
    ys = xs + 0.01 * np.random.default_rng(0).standard_normal(100)
    model = sfl.fit(sfl.Trajectories(ts, ys), sfl.ODE("dx/dt = ... \n x(1, 2, 4, 8) += 1"))
    assert truth.relative_error(model(xs)[:, 0], -xs) < 0.02
