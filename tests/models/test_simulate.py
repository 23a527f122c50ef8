from functools import cache

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sfl_jax as sfl
from tests import truth


def given(known, states, input_mode=None):
    """A field that is `known` to rounding: its kernel has almost no variance."""
    us = None if input_mode is None else np.arange(4.0)
    data = sfl.Trajectories(np.arange(4.0), np.ones((4, states)), us, input_mode=input_mode)
    kernel = sfl.Polynomial(0, variance=1e-20)
    return sfl.solve(
        sfl.make_windows(data, sfl.AdamsMoulton(1)), kernel, sfl.Tikhonov(1.0), known=known
    )


def integrator(x, u):
    return u


@cache
def learned_square():
    ts = np.linspace(0, 9.5, 200)
    windows = sfl.make_windows(sfl.Trajectories(ts, 1 / (10 - ts)))
    return sfl.solve(windows, sfl.Polynomial(2), sfl.Tikhonov(1e-12))


def test_a_blow_up_says_when_and_why():
    rollout = learned_square().simulate(5.0, np.linspace(0, 100, 1001))
    assert not rollout.ok and "blew up" in rollout.message
    assert rollout.reached == pytest.approx(0.2, rel=0.01)
    assert rollout.xs[1, 0] == pytest.approx(10, rel=0.01) and np.isnan(rollout.xs[3:]).all()


def test_one_diverging_start_leaves_the_others_alone():
    ts = np.linspace(0, 2, 21)
    rollout = learned_square().simulate(np.array([[0.2], [5.0], [0.3]]), ts)
    np.testing.assert_array_equal(rollout.ok, [True, False, True])
    np.testing.assert_allclose(rollout.xs[2, :, 0], 1 / (1 / 0.3 - ts), rtol=1e-3)
    assert rollout.message.startswith("1 of 3")


def test_a_thousand_periods_finish(dtype):
    ts = np.linspace(0, 2000 * np.pi, 11)
    rollout = given(lambda x: jnp.stack([x[1], -x[0]]), 2).simulate([1.0, 0.0], ts)
    assert rollout.ok and rollout.xs.dtype == dtype
    np.testing.assert_allclose(rollout.xs[-1], [1, 0], atol=truth.tolerance(dtype, 1e-4, 0.05))


@pytest.mark.parametrize("dt", [None, 0.5])
def test_every_form_of_input_and_a_short_pulse(dt, dtype):
    ts, pulse = 1e9 + np.arange(200.0), np.arange(200) == 150
    held, atol = given(integrator, 1, "held"), truth.tolerance(dtype, 1e-7, 1e-3)
    np.testing.assert_allclose(
        held.simulate(0.0, ts, pulse, dt=dt).xs[:, 0], ts > ts[150], atol=atol
    )
    np.testing.assert_allclose(
        held.simulate(0.0, ts, 2.0, dt=dt).xs[:, 0], 2 * np.arange(200), atol=atol
    )

    def law(t, x):
        return jnp.where((t >= 150) & (t < 151), jnp.sin(jnp.pi * t) ** 2 * 2, 0)

    assert held.simulate(0.0, np.arange(200.0), law, dt=dt).xs[-1, 0] == pytest.approx(1, abs=1e-3)


def test_smooth_inputs_are_interpolated_to_high_order():
    ts = np.linspace(0, 10, 31)
    rollout = given(integrator, 1, "smooth").simulate(0.0, ts, np.cos(ts))
    np.testing.assert_allclose(rollout.xs[:, 0], np.sin(ts), atol=1e-5)


def test_scipy_and_diffrax_integrate_the_model_as_simulate_does():
    ts, xs = truth.runs()
    model = sfl.solve(sfl.make_windows(sfl.Trajectories(ts, xs)), sfl.RBF(), sfl.Tikhonov(1e-3))
    expected = solve_ivp(
        lambda _, x: model(x), (0, 4), xs[0, 0], t_eval=ts[0], rtol=1e-10, atol=1e-12
    ).y.T
    np.testing.assert_allclose(model.simulate(xs[0, 0], ts[0]).xs, expected, atol=1e-6)
    np.testing.assert_allclose(model.simulate(xs[0, 0], ts[0], dt=0.02).xs, expected, atol=1e-6)
    term = diffrax.ODETerm(model.vector_field)
    solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 4.0, 0.002, jnp.asarray(xs[0, 0]))
    np.testing.assert_allclose(solution.ys[0], expected[-1], atol=1e-4)


def test_derivatives_of_a_rollout_match_the_closed_form():
    model, ts = given(lambda x, u: u - x, 1, "held"), np.arange(4.0)
    expected = (1 - np.exp(-1)) * np.exp([-2, -1, 0, -np.inf])

    def end(us, ts, dt=None):
        return model.simulate(0.0, ts, us, dt=dt).xs[-1, 0]

    np.testing.assert_allclose(jax.grad(end)(np.ones(4), ts), expected, atol=1e-6)
    for mode in (jax.jacfwd, jax.jacrev):
        slopes = jax.jit(mode(end), static_argnums=2)(np.ones(4), ts, 0.05)
        np.testing.assert_allclose(slopes, expected, atol=1e-6)


def test_large_batches_match_small_ones():
    x = np.linspace(0.1, 2, 5000).reshape(2, 2500, 1)
    np.testing.assert_allclose(learned_square()(x), x**2, atol=1e-3)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda m: m(np.ones(2)), "has 1 inputs"),
        (lambda m: m(np.ones(3), 1.0), "2 states"),
        (lambda m: m.simulate([1, 1], [0, 1]), "Pass `us`"),
        (lambda m: m.simulate([1, 1], [0, 1, 2], [1, 2]), "one row per time"),
        (lambda m: m.simulate([1, 1], [1, 0, 2], 1.0), "increasing"),
        (lambda m: m.simulate([1, np.nan], [0, 1], 1.0), "`x0` must be finite"),
        (lambda m: m.simulate([1, 1], [0, 1], 1.0, dt=-1), "`dt` must be"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(given(sfl.reference.driven_pendulum, 2, "held"))
