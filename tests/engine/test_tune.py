"""`refine(tune=True)`, in one program that is compiled once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import sfl_jax as sfl
from sfl_jax._numerics.fixed_point import at_fixed_point
from sfl_jax._numerics.quasi_newton import Minimum, minimise
from tests import truth

TS, XS = truth.runs(count=1, samples=48, duration=5.0, noise=0.03)


class Swing(eqx.Module):
    gravity: jax.Array

    def __call__(self, x):
        return jnp.array([x[1], -self.gravity * jnp.sin(x[0]) - 0.15 * x[1]])


def tuned(gravity, xs):
    """From a noise level ten times too high, and a kernel that has nothing to learn."""
    data, kernel = sfl.Trajectories(TS, xs), sfl.RBF(variance=1e-6)
    options = {"noise": sfl.Noise(0.3), "known": Swing(gravity), "solver": sfl.LowRank(3)}
    first = sfl.solve(sfl.make_windows(data, sfl.AdamsMoulton(1)), kernel, **options)
    field = sfl.refine(data, first, tune=True)
    return jnp.stack([field.known.gravity, field.noise.measurement, field(XS[0, 0])[1]]), field.ok


@jax.jit
@lambda loss: jax.value_and_grad(loss, (0, 1), has_aux=True)
def summed(gravity, batch):
    values, ok = jax.vmap(tuned, (None, 0))(gravity, batch)
    return jnp.sum(jnp.where(ok[:, None], values, 0)), (values, ok)


def test_tuning_finds_what_shooting_does_and_has_its_derivative():
    def misses(p):
        field = lambda x: [x[1], -p[0] * np.sin(x[0]) - 0.15 * x[1]]  # noqa: E731
        return np.ravel(truth.flow(field, p[1:], TS[0]) - XS[0])

    shot, batch = least_squares(misses, [1, *XS[0, 0]]), np.stack([XS, np.nan * XS])
    (_, (values, ok)), gradients = summed(np.array(0.7), batch)
    assert ok.tolist() == [True, False] and not np.any(gradients[1][1])
    assert values[0, 0] == pytest.approx(shot.x[0], abs=2e-3)
    assert values[0, 1] == pytest.approx(np.sqrt(2 * shot.cost / (XS.size - 2)), rel=0.02)

    moves = 0.3, 0.02 * np.random.default_rng(0).normal(size=batch.shape)
    slope = sum(np.vdot(g, move) for g, move in zip(gradients, moves, strict=True))
    expected = truth.central_difference(
        lambda step: float(summed(np.array(0.7 + step * moves[0]), batch + step * moves[1])[0][0]),
        1e-2,
    )
    assert slope == pytest.approx(expected, rel=1e-6)


def test_the_search_follows_a_curved_valley(dtype):
    def valley(p):
        return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, p[0]

    point, zero = np.array([-1.2, 1], dtype), np.zeros((), dtype)
    start = Minimum(point, zero, 0 * point, np.zeros((2, 2), dtype), zero)
    best, _ = minimise(valley, start, 4.0, 1e-12, 1e-9, 100)
    np.testing.assert_allclose([*best.point, best.extra], 1, atol=1e-3)


def test_a_fixed_point_that_repels_has_a_derivative():
    matrix = np.array([[3.0, 1, 0], [-2, 0.5, 1], [0, 4, -2]])
    inverse = np.linalg.inv(np.eye(3) - matrix)

    def solution(b):
        return at_fixed_point(lambda x: matrix @ x + b, inverse @ b, 1e-12, 10)

    np.testing.assert_allclose(jax.jit(jax.jacrev(solution))(np.ones(3)), inverse, atol=1e-10)
