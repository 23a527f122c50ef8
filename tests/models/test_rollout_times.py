"""Stiff rollouts, time stamps, times for each run and backwards."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from tests import truth
from tests.models.rollouts import run

EPOCH = 1.7e9 + 37.25


def integrator(x, u):
    return u


def lag(x, u):
    return u - x


def robertson(x, xp=jnp):
    slow, fast = 0.04 * x[0] - 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
    return xp.stack([-slow, slow - fast, fast])


def relaxation(x, xp=jnp):
    return xp.stack([x[1], 1000 * (1 - x[0] ** 2) * x[1] - x[0]])


@pytest.mark.parametrize(
    "field, x0, ts, x64, rtol",
    [
        (robertson, [1.0, 0, 0], np.append(0, np.logspace(-5, 4, 28)), True, 1e-5),
        (relaxation, [2.0, 0], np.linspace(0, 3000, 7), False, 1e-3),
    ],
)
def test_stiff_models_match_scipy_in_few_steps(field, x0, ts, x64, rtol):
    expected = solve_ivp(
        lambda _, x: field(x, np), ts[[0, -1]], x0, "LSODA", ts, rtol=1e-8, atol=1e-11
    ).y.T
    with jax.enable_x64(x64):
        rollout = run(field, x0, ts, max_steps=5000)
    sizes = np.abs(expected).max(axis=0)
    np.testing.assert_allclose(np.asarray(rollout.xs) / sizes, expected / sizes, atol=rtol)


def test_fast_decays_and_fast_oscillations_export_and_finish_in_float32():
    ts = np.array([0, 0.01, 1, 10, 100, 1e4])
    matrices = np.array(
        [np.diag([-100, -0.05, 0]), [[-10, 1000, 0], [-1000, -10, 1], [0, 0, -0.01]]]
    )
    with jax.enable_x64(False):
        program = jax.jit(jax.vmap(lambda matrix: run(lambda x: matrix @ x, np.ones(3), ts).xs))
        xs = jax.export.export(program)(matrices).call(matrices)
    expected = expm(matrices[:, None] * ts[:, None, None]).sum(axis=-1)
    np.testing.assert_allclose(xs, expected, atol=1e-4)


def test_a_stiff_field_without_derivatives_follows_an_input_that_jumps():
    def field(x, u):
        fast = jax.pure_callback(lambda z: z, x[0], 1e5 * (u[0] - x[0]), vmap_method="expand_dims")
        return jnp.stack([fast, x[0]])

    def law(t, x):
        return jnp.sin(t) + jnp.where(t > 5.01, 1, 0)

    with jax.enable_x64(False):
        xs = run(field, [0.0, 0.0], [0, 5, 10], law, max_steps=2000).xs
    np.testing.assert_allclose(xs[-1], [np.sin(10) + 1, 1 - np.cos(10) + 4.99], atol=2e-4)


def test_a_state_at_the_edge_of_the_domain_fails_at_once():
    rollout = run(lambda x: 0 * jnp.log(x - 1) - 1, [[2.0], [np.nan]], [0, 5], max_steps=500)
    assert "2 of 2" in rollout.message and "not finite" in rollout.message
    np.testing.assert_allclose(rollout.reached, [1, 0], atol=1e-6)


class Switch(eqx.Module):
    time: np.ndarray
    gain: float

    def __call__(self, t, x):
        return jnp.where(t > self.time, self.gain, 0) - 0.01 * x


@pytest.mark.parametrize("dt", [None, 0.5])
def test_a_law_sees_time_stamps_exactly_in_float32(dt):
    origins = EPOCH + np.array([0, 20.0])
    ts = origins[:, None] + np.linspace(0, 100, 11)
    with jax.enable_x64(False):
        rollout = run(integrator, 0.0, ts, Switch(np.array(EPOCH + 50), 1.0), dt=dt)
    expected = -100 * np.expm1(-0.01 * np.maximum(ts - EPOCH - 50, 0))
    np.testing.assert_allclose(rollout.xs[..., 0], expected, rtol=1e-5)


def test_a_law_at_time_stamps_has_derivatives_in_what_it_closes_over():
    def end(gain, x0):
        def law(t, x):
            return gain * (t > EPOCH + 50) - 0.01 * x

        return run(integrator, x0, EPOCH + np.array([0, 50, 100]), law, dt=5.0).xs[-1, 0]

    with jax.enable_x64(False):
        slopes = jax.jit(jax.vmap(jax.grad(end, (0, 1))))(np.array([1.0, 2.0]), np.ones(2))
    np.testing.assert_allclose(
        np.transpose(slopes), [[-100 * np.expm1(-0.5), np.exp(-1)]] * 2, 1e-5
    )


def test_a_law_shares_a_numpy_array_with_float32_code():
    ts = EPOCH + np.array([0, 30, 100])
    with jax.enable_x64(False):
        rollout = run(integrator, 0.0, ts, lambda t, x: jnp.sum(t > ts), dt=100.0)
        later = jax.jit(lambda t: jnp.sum(t > ts))
        assert rollout.xs[-1, 0] == pytest.approx(170) and later(2e9) == 3
        with pytest.raises(ValueError, match="its own copy"):
            run(integrator, 0.0, ts, lambda t, x: jnp.interp(t, ts, ts - EPOCH), dt=100.0)


def test_time_stamps_that_float32_has_rounded_are_refused():
    ts = EPOCH + np.arange(100.0)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="float32 is too coarse"):
            run(integrator, 0.0, jnp.asarray(ts), 1.0)
        with pytest.raises(ValueError, match="float32 is too coarse"):
            run(integrator, 0.0, ts, Switch(jnp.asarray(EPOCH + 50), 1.0), dt=1.0)
        with pytest.raises(ValueError, match="float32 is too coarse"):
            run(integrator, 0.0, ts, lambda t, x: jnp.argmax(t < ts), dt=1.0)
        rollout = jax.jit(lambda ts: run(integrator, 0.0, ts, lambda t, x: t > EPOCH, dt=1.0))(ts)
    assert "float32 is too coarse" in rollout.message and np.isnan(rollout.xs).all()


@pytest.mark.parametrize("dt", [None, 0.02])
@pytest.mark.parametrize("form", ["constant", "held", "smooth", "law"])
def test_each_run_has_its_own_times_and_may_go_backwards(form, dt):
    forward = 1 + 2 * np.linspace(0, 1, 21) ** 1.2
    ts = np.stack([forward, forward[::-1]])
    if form == "held":
        us, xs = np.cos(forward), [1.0]
        for u, gap in zip(us, np.diff(forward), strict=False):
            xs.append(u + (xs[-1] - u) * np.exp(-gap))
        us, xs = np.stack([us, us[::-1]]), np.stack([xs, xs[::-1]])
    elif form == "constant":
        us, xs = 2.0, 2 + np.exp(-ts)
    else:
        us = np.sin(ts) + np.cos(ts) if form == "smooth" else lambda t, x: jnp.sin(t) + jnp.cos(t)
        xs = np.sin(ts)
    mode = "smooth" if form == "smooth" else "held"
    rollout = jax.jit(lambda ts: run(lag, xs[:, :1], ts, us, mode, dt=dt))(ts)
    np.testing.assert_allclose(rollout.xs[..., 0], xs, atol=1e-6)
    np.testing.assert_allclose(rollout.reached, [2, -2])


def test_the_message_gives_the_time_of_the_run_that_failed(dtype):
    ts = np.array([[5.0, 6, 7], [10, 9, 8]])
    rollout = run(lambda x: -(x**2), 0.8, ts)
    assert rollout.message.startswith("1 of 2 rollouts failed. The first stopped at t = 8.7")
    np.testing.assert_allclose(
        rollout.xs[1, :, 0], [0.8, 4, np.nan], truth.tolerance(dtype, 1e-6, 1e-3)
    )


@pytest.mark.parametrize(
    "ts, us, cause",
    [
        ([0, 1], lambda t: t, r"`us\(t, x\)`, but this one takes \(t\)"),
        ([0, 1], lambda t, y, args: t, r"takes \(t, y, args\)"),
        ([[0, 1]] * 3, np.ones((2, 2, 1)), "batch shapes"),
    ],
)
def test_bad_inputs_are_named(ts, us, cause):
    with pytest.raises(ValueError, match=cause):
        run(lag, 1.0, ts, us)
