"""What `fit` recovers, and what its result can do."""

import importlib
import logging
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import sfl_jax as sfl
from sfl_jax._models import Positivity
from tests import truth

SHAPE = {"count": 4, "samples": 40, "duration": 6.0}
FRESH = truth.runs(seed=1, **SHAPE)[1].reshape(-1, 2)


def error(model, field=truth.pendulum, xs=FRESH):
    return truth.relative_error(model(xs), field(xs))


@cache
def fitted(field=truth.pendulum):
    return sfl.fit(sfl.Trajectories(*truth.runs(field, noise=0.02, **SHAPE)))


def bumpy(x):
    """No derived variable has a product inside it."""
    a, b = np.moveaxis(np.asarray(x), -1, 0)
    return np.stack([b, np.cos(a * b + a**2) / 2 - a], axis=-1)


def test_recovers_a_polynomial_equation_and_the_noise():
    model = fitted(truth.van_der_pol)
    terms = model.equations().terms
    assert terms["x0"] == pytest.approx({"x1": 1}, rel=0.02)
    assert terms["x1"] == pytest.approx({"x0": -1, "x1": 1.5, "x0**2*x1": -1.5}, rel=0.02)
    assert model.report.choice == "sparse" and "Chose the sparse model" in str(model.report)
    assert repr(model).startswith("Field of x0, x1: sparse model, rollout error 0.0")
    np.testing.assert_allclose(model.report.measurement_noise, 0.02, rtol=0.2)


def test_an_equation_takes_little_room_in_a_file(tmp_path):
    sfl.save(tmp_path / "model.sfl", fitted(truth.van_der_pol))
    assert (tmp_path / "model.sfl").stat().st_size < 30_000


def test_printed_equations_are_the_model():
    model = fitted()
    assert "sin(" in model.equations() and error(model) < 0.01
    names = {"x0": FRESH[:, 0], "x1": FRESH[:, 1], "sin": np.sin}
    printed = [eval(line.split(" = ")[1], names) for line in model.equations().splitlines()]
    np.testing.assert_allclose(np.transpose(printed), model(FRESH), atol=1e-4)


def test_a_field_outside_the_library_goes_to_the_kernel():
    model = fitted(bumpy)
    report, xs = model.report, truth.runs(bumpy, **SHAPE)[1]
    assert error(model, bumpy, xs) < 0.04 and model.equations().kernel_share["x1"] > 0.9
    assert list(model.equations().terms["x0"]) == ["x1"]  # Each row is chosen on its own.
    assert report.rollout_error <= report.rollout_errors[0]


def test_refitting_does_not_recompile_the_users_code():
    traces = []

    @jax.jit
    def use(model, x):
        traces.append(1)
        return model(x)

    assert use(fitted(), FRESH)[0, 1] != use(fitted(bumpy), FRESH)[0, 1]
    assert len(traces) == 1


def test_longer_data_does_not_recompile_fit(caplog):
    fitted()
    data = sfl.Trajectories(*truth.runs(noise=0.02, count=4, samples=42, duration=6.3))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        sfl.fit(data)
    assert not [record for record in caplog.records if "Compiling" in record.message]


@pytest.mark.parametrize("noise", [0.0, 0.02])
@pytest.mark.slow
def test_x64_off_gives_the_same_model_and_it_exports(noise):
    xs = truth.runs(bumpy, **SHAPE)[1].reshape(-1, 2).astype(np.float32)
    ts, measured = truth.runs(bumpy, noise=noise, **SHAPE)
    ts = ts + 1e6  # Steps that float32 could not hold.
    kernel = None if noise else sfl.RBF()  # On clean data its weights cancel the most.
    expected = error(
        sfl.fit(sfl.Trajectories(ts, measured), kernel=kernel), bumpy, xs.astype(float)
    )
    with jax.enable_x64(False):
        model = sfl.fit(sfl.Trajectories(ts, measured), kernel=kernel)
        exported = jax.export.export(jax.jit(lambda x: model(x)))(xs)
        assert exported.call(xs).dtype == np.float32
        assert error(exported.call, bumpy, xs) == pytest.approx(expected, rel=1e-3)
        slope = jax.jit(jax.grad(lambda x: model(x)[1]))(xs[5])
        gradient = eqx.filter_grad(lambda m: m(xs[5])[1])(model)
    a, b = xs[5]
    true_slope = [-1, 0] - np.sin(a * b + a**2) / 2 * np.array([b + 2 * a, a])
    np.testing.assert_allclose(slope, true_slope, atol=0.2 if noise else 0.02)
    assert np.any(gradient.expansion.coefficients)


@pytest.mark.parametrize("field", [truth.pendulum, bumpy])
def test_units_origin_order_and_padding_change_nothing(field):
    rng = np.random.default_rng(0)
    ts, xs = truth.runs(field, noise=0.02, **SHAPE)
    units, minute, order = 10 ** rng.uniform(-3, 3, 2), 60.0, rng.permutation(4)
    if field is not bumpy:  # Radians, and a velocity in their units, each save a parameter.
        units = np.array([1, 1 / minute])
    junk = rng.normal(size=(4, 5, 2))
    data = sfl.Trajectories(
        np.hstack([1.7e9 + minute * ts[order], junk[..., 0]]),
        np.hstack([units * xs[order], junk]),
        mask=np.tile(np.arange(45) < 40, (4, 1)),
    )
    model, reference = sfl.fit(data), fitted(field)
    assert model.report.choice == reference.report.choice
    gap = truth.relative_error(np.asarray(model(units * xs)) * minute / units, reference(xs))
    assert gap < error(reference, field, xs) / 5


@pytest.mark.parametrize("size", [1.0, 1000.0])
@pytest.mark.slow
def test_spikes_at_most_double_the_error(size):
    ts, xs = truth.runs(noise=0.02, **SHAPE)
    spiked = xs.copy()
    spiked[[0, 1, 3], [7, 20, 33], [0, 1, 1]] += size * np.array([1, -2, 3])
    model = sfl.fit(sfl.Trajectories(ts, spiked))
    assert model.report.outliers == 3
    assert error(model) < 2 * error(fitted())
    data = sfl.Trajectories(ts, spiked)
    assert error(sfl.refine(data, model)) < 1.2 * error(model)
    assert np.abs(sfl.smooth(model, data).xs - truth.runs(**SHAPE)[1]).max() < 0.03


def test_relative_noise_is_learned():
    ts, xs = truth.runs(**SHAPE)
    noisy = xs * (1 + 0.05 * np.random.default_rng(0).standard_normal(xs.shape))
    report = sfl.fit(sfl.Trajectories(ts, noisy)).report
    np.testing.assert_allclose(report.relative_noise, 0.05, rtol=0.2)
    assert np.all(report.measurement_noise < 0.005)


@pytest.mark.slow
def test_process_noise_is_learned():
    rng, xs = np.random.default_rng(0), [np.array([2.0, 0.0])]
    for _ in range(159):  # Kicks of 0.1 per root of time, on the velocity.
        x = xs[-1]
        for _ in range(50):
            x = x + 0.003 * truth.pendulum(x) + [0, 0.1 * 0.003**0.5 * rng.standard_normal()]
        xs.append(x)
    measured = np.array(xs) + 0.005 * rng.standard_normal((160, 2))
    data = sfl.Trajectories(0.15 * np.arange(160), measured)
    report = sfl.fit(data, kernel=sfl.RBF() + sfl.Polynomial(1)).report
    assert report.process_noise[1] == pytest.approx(0.1, rel=0.25)
    assert report.process_noise[0] < 0.02


def test_selects_from_the_users_terms_in_their_names():
    data = sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE), state_names=["angle", "speed"])
    terms = sfl.Terms(
        2, custom={"gravity": lambda x: jnp.sin(x[0]), "drag": lambda x: x[1] * abs(x[1])}
    )
    found = sfl.fit(data, kernel=terms).equations().terms
    assert found["angle"] == pytest.approx({"speed": 1}, rel=0.03)
    assert found["speed"] == pytest.approx({"speed": -0.15, "gravity": -1}, rel=0.03)


@pytest.mark.slow
def test_given_parts_are_used():
    data = sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE))
    parts = {
        "stencil": sfl.AdamsMoulton(3),
        "filter": sfl.GradientFlow(1e-3),
        "noise": sfl.Noise(0.02, 1e-3),
        "solver": sfl.Exact(),
    }
    model = sfl.fit(data, kernel=sfl.Matern(), **parts)
    assert isinstance(model.kernel, sfl.Matern) and error(model, xs=data.xs) < 0.05
    assert all(eqx.tree_equal(getattr(model.recipe, name), part) for name, part in parts.items())


def test_a_hidden_state_lets_an_input_be_followed():
    def lagged(x, u):
        return np.array([x[1] - 0.5 * x[0], u - x[1]])

    rng, ts = np.random.default_rng(0), 0.25 * np.arange(240)
    us = rng.uniform(-1, 1, 30).repeat(8)
    ys = truth.flow(lagged, [0, 0], ts, us)[:, 0]
    noisy = ys + 0.005 * rng.standard_normal(240)
    model = sfl.fit(
        sfl.Trajectories(ts[:160], noisy[:160], us[:160], input_mode="held"), hidden="auto"
    )
    assert model.state_names == ("x0", "hidden0") and model.report.verdict == "good"
    start = sfl.smooth(
        model, sfl.Trajectories(ts[140:160], noisy[140:160], us[140:160], input_mode="held")
    )
    rollout = model.simulate(start.xs[0, -1], ts[159:], us[159:])
    assert truth.relative_error(rollout.xs[:, 0], ys[159:]) < 0.05


@pytest.mark.slow
def test_positive_states_stay_positive_where_the_field_would_cross_zero():
    ts = np.linspace(0, 3, 30)
    data = sfl.Trajectories(ts, 4 - ts + 0.01 * np.random.default_rng(0).standard_normal(30))
    xs = sfl.fit(data, positive=True).simulate(4.0, np.arange(10.0)).xs[:, 0]
    np.testing.assert_allclose(xs[:4], [4, 3, 2, 1], atol=0.02)
    assert np.all(xs > 0) and xs[-1] < 1e-3


@pytest.mark.slow
def test_the_limit_on_decay_keeps_several_invariants():
    invariants = np.array([[1.0, 1, 1, 0], [0, 1, 2, 1]])
    limit = Positivity(np.array(10.0), np.ones(4, bool), invariants)
    xs, rates = np.array([[0.0, 1, 2, 3]]), np.array([[-1.0, 2, -1, 0]])
    limited = np.asarray(limit(xs, rates))[0]
    assert limited[0] == 0 and limited[1] > 0
    np.testing.assert_allclose(invariants @ limited, 0, atol=1e-12)


@pytest.mark.slow
def test_a_plain_kernel_of_your_own_sees_the_inputs():
    ts = 0.1 * np.arange(100)
    x = truth.flow(lambda z: [np.sin(3 * z[1]) ** 2 - z[0], 1], [2, 0], ts)[:, 0]
    model = sfl.fit(sfl.Trajectories(ts, x, np.sin(3 * ts), input_mode="smooth"), kernel=sfl.RBF())
    np.testing.assert_allclose(model(x, np.sin(3 * ts))[:, 0], np.sin(3 * ts) ** 2 - x, atol=0.01)


@pytest.mark.slow
def test_data_that_no_equation_fits_gets_bounded_rollouts():
    rng, ts = np.random.default_rng(0), np.arange(28.0)
    phases = 0.3 * ts + rng.uniform(0, 6, (6, 1))
    # Each run has its own slow disturbance, which the state does not reveal.
    wander = 0.3 * np.sin(0.17 * ts[:, None] + rng.uniform(0, 6, (6, 1, 2)))
    xs = np.stack([np.sin(phases), np.cos(phases)], axis=-1) + wander
    model = sfl.fit(sfl.Trajectories(ts, xs))
    report = model.report
    assert report.held_out and report.tried[:5].all() and report.verdict == "approximate", report
    assert report.rollout_errors[report.chosen] < 1.1 * report.rollout_errors[report.tried].min()
    assert np.abs(model.simulate(xs[:, 0], np.arange(100.0)).xs).max() < 3 * np.abs(xs).max()


def test_progress_is_silent_unless_watched_or_asked_for(capsys):
    data = sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE))
    sfl.fit(data)
    assert capsys.readouterr() == ("", "")
    sfl.fit(data, progress=True)
    assert "Refining" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"order": 0}, "`order` must be"),
        ({"hidden": 99}, "up to 100 states"),
        ({"hidden": 40, "solver": sfl.Exact()}, "other than `LowRank`.*up to 24 states"),
        ({"learn": [2]}, "`learn` must list"),
        ({"conserve": [[1, 1, 1]]}, "2 finite weights"),
        ({"conserve": np.eye(2)}, "nothing to learn"),
        ({"conserve": [1, 1], "known": lambda x, u: x}, "`known` itself"),
        ({"known": lambda x: jnp.log(x)}, "not finite"),
        ({"positive": True}, "clearly negative"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        sfl.fit(sfl.Trajectories(*truth.runs(**SHAPE)), **options)


def test_too_little_data_and_tracing_are_refused(unchecked):
    with pytest.raises(ValueError, match="Too few samples"):
        sfl.fit(sfl.Trajectories([0, 1, 2], [1, 2, 3]))
    with pytest.raises(ValueError, match="x1 is measured 0 times"):
        sfl.fit(sfl.Trajectories(np.arange(5), np.ones((5, 2)) * [1, np.nan]))
    with pytest.raises(TypeError, match="cannot run under"):
        jax.eval_shape(lambda xs: sfl.fit(sfl.Trajectories(np.arange(5), xs)), np.ones(5))


@pytest.mark.slow
def test_damping_is_not_hidden_by_process_noise():
    # A stationary record looks the same backwards, so a centred regression alone finds no decay.
    rng, step = np.random.default_rng(0), 0.1
    kicks = np.sqrt((1 - np.exp(-2 * step)) / 2) * rng.standard_normal(2000)
    xs = lfilter([1], [1, -np.exp(-step)], kicks)
    model = sfl.fit(sfl.Trajectories(step * np.arange(2000), xs), kernel=sfl.Polynomial(1))
    assert (model(1.0) - model(0.0))[0] == pytest.approx(-1, abs=0.3)


def test_a_model_that_finishing_broke_is_not_returned(monkeypatch):
    entry = importlib.import_module("sfl_jax._fit.discovery")
    finished_model, broken = entry.finished_model, {"sparse"}

    def finish(choice, *rest):
        model = finished_model(choice, *rest)
        factor = 1e60 if choice.name in broken else 1  # Finite, but not in float32.
        return eqx.tree_at(
            lambda m: m.expansion.coefficients, model, replace_fn=lambda c: c * factor
        )

    monkeypatch.setattr(entry, "finished_model", finish)
    data = sfl.Trajectories(*truth.runs(noise=0.02, **SHAPE))
    model = sfl.fit(data)
    assert model.report.choice == "smooth" and error(model) < 0.1
    assert model.report.rollout_error < 0.05
    broken |= {"smooth", "first pass"}
    with jax.enable_x64(False), pytest.raises(RuntimeError, match=r"No model .* is finite"):
        sfl.fit(data)


@pytest.mark.slow
def test_a_noisy_culture_gives_a_model_that_its_report_describes(shared_data):
    table = pd.read_csv(shared_data / "lab" / "chemostat.csv")
    data = sfl.read_table(table[table.split == "train"])
    with jax.enable_x64(False):
        model = sfl.fit(data, positive=True)
        rollout = model.simulate(data.xs[0, 1], data.ts[0, 1:])
    misses = (np.asarray(rollout.xs) - data.xs[0, 1:]) / np.nanstd(data.xs[0], axis=0)
    assert rollout.ok and np.sqrt(np.nanmean(misses**2)) < 2 * model.report.rollout_error < 3
