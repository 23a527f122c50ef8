"""Derivatives of rollouts that fail, reject steps or are stiff."""

import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tests.models.rollouts import run

TS, US = np.linspace(0, 1, 5), np.linspace(0.1, 0.2, 5)
# Healthy, blows up, starts at NaN, leaves the domain of the root, healthy.
STARTS = np.array([[0.5, 4.0], [30.0, 4.0], [np.nan, 4.0], [0.5, 0.02], [0.2, 3.0]])
HEALTHY = [0, 4]


def fragile(a, x, u, xp=jnp):
    return xp.stack([a * x[0] ** 3 + u[0], -a * xp.sqrt(x[1]) - 0.1])


def exact(a, x0, us, ts):
    """SciPy, one held input at a time."""
    xs = [x0]
    for span, u in zip(np.column_stack([ts[:-1], ts[1:]]), us[:, None], strict=False):
        solution = solve_ivp(lambda _, x, u=u: fragile(a, x, u, np), span, xs[-1], rtol=1e-12)
        xs.append(solution.y[:, -1])
    return np.array(xs)


def differences(fn, *args):
    """Central differences in every entry of every argument."""
    args = [np.array(arg, float) for arg in args]
    slopes = [np.zeros_like(arg) for arg in args]
    for arg, slope in zip(args, slopes, strict=True):
        for index in np.ndindex(arg.shape):
            centre, h = arg[index], 1e-5
            for sign in (1, -1):
                arg[index] = centre + sign * h
                slope[index] += sign * fn(*args) / (2 * h)
            arg[index] = centre
    return slopes


@pytest.mark.parametrize("dt, own_vmap", [(None, False), (0.01, True)])
def test_failed_members_leave_the_gradient_of_the_others(dt, own_vmap):
    def loss(a, starts, us, ts, early):
        def simulate(x0):
            return run(lambda x, u: fragile(a, x, u), x0, ts, us, dt=dt)

        rollout = jax.vmap(lambda x0: simulate(x0).xs)(starts) if own_vmap else simulate(starts).xs
        ok = jnp.isfinite(rollout).all(axis=(1, 2))
        # The norm of a failed member sends NaN, not zero, back to the rows that it reached.
        norms = jnp.sqrt(jnp.sum(jnp.where(early, 1, rollout) ** 2, axis=(1, 2)))
        return jnp.where(early, rollout[1, 1, 0], jnp.sum(jnp.where(ok, norms, 0))), ok

    gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))
    slopes, ok = gradient(0.5, STARTS, US, TS, False)
    np.testing.assert_array_equal(np.flatnonzero(ok), HEALTHY)
    expected = differences(
        lambda a, starts, *rest: sum(np.linalg.norm(exact(a, starts[k], *rest)) for k in HEALTHY),
        *(0.5, STARTS, US, TS),
    )
    for slope, truth in zip(slopes, expected, strict=True):
        np.testing.assert_allclose(slope, truth, atol=2e-5)

    # The rows that a failed member did reach keep their derivatives.
    starts = np.where(STARTS == 30, 1.5, STARTS)
    slopes, ok = gradient(0.5, starts, US, TS, True)
    expected = differences(lambda a: exact(a, starts[1], US, TS[:2])[1, 0], 0.5)
    assert not ok[1] and slopes[0] == pytest.approx(expected[0], rel=1e-4)


def test_rejected_steps_that_overflow_leave_the_gradient_and_it_exports():
    """The late input makes a step overflow long after the first."""
    ts, us = np.array([0, 2.5, 5, 1e3, 1e3 + 1]), np.array([0, 0, 0, 1e3, 0])

    def loss(a, x0):
        return run(lambda x, u: u - a * x**3, x0, ts, us).xs.sum()

    def truth(a, x0):
        return np.sum((x0**-2.0 + 2 * a * ts[:-1]) ** -0.5) + (1e3 / a) ** (1 / 3)

    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(loss, (0, 1)))
        exported = jax.export.export(gradient)(1.0, 10.0)
        np.testing.assert_allclose(exported.call(1.0, 10.0), differences(truth, 1, 10), rtol=1e-3)
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("dt", [None, 0.1])
def test_every_product_in_a_gradient_has_full_precision(dt):
    def loss(matrix, x0):
        return run(lambda x, u: matrix @ x + u, x0, TS, US, "smooth", dt=dt).xs.sum()

    with jax.enable_x64(False):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(np.eye(2), np.ones(2)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_a_stiff_batch_has_the_gradient_of_the_closed_form():
    """The first state comes to rest exactly, where any step would pass the error test."""
    ts = np.array([0, 20, 40, 1e4])

    def loss(rates, level):
        xs = run(lambda x: rates * (level - x), [2.0, 2.0], ts).xs
        return xs[1:].sum()

    rates = np.array([[1e5, 0.05], [100, 0.05], [0.01, 0.05]])
    with jax.enable_x64(False):
        in_rates, in_level = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(rates, 1.0)
    decays = np.exp(-rates[..., None] * ts[1:])
    np.testing.assert_allclose(in_rates, -(ts[1:] * decays).sum(axis=-1), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(in_level, (1 - decays).sum(axis=(1, 2)), rtol=1e-3)


def test_inputs_to_a_state_at_rest_have_the_gradient_of_the_closed_form():
    ts, rates = np.linspace(0, 100, 6), np.array([0.1, 1, 1e5])

    def total(us, rate):
        return run(lambda x, u: rate * (u - x), 0.0, ts, us).xs.sum()

    slopes = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(np.zeros(6), rates)
    np.testing.assert_allclose(slopes, -np.expm1(-rates[:, None] * (100 - ts)), atol=1e-3)


@pytest.mark.parametrize("adjoint", [diffrax.ForwardMode(), diffrax.DirectAdjoint()])
def test_adjoints_with_a_forward_mode(adjoint):
    def end(a):
        return run(lambda x: -a * x, 1.0, [0, 1], adjoint=adjoint, max_steps=16, rtol=1e-6).xs[1, 0]

    assert jax.jacfwd(end)(1.0) == pytest.approx(-np.exp(-1), rel=1e-4)


def test_a_batch_may_use_a_field_with_its_own_backward_rule():
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

    def loss(a):
        return jnp.nansum(run(lambda x: -doubled(a) * x, [[1.0], [np.nan]], [0, 1], dt=0.05).xs)

    assert jax.grad(loss)(1.0) == pytest.approx(-2 * np.exp(-1), rel=1e-5)
