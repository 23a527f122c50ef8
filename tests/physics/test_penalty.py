from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import sfl_jax as sfl
from tests.physics.common import (
    FRESH,
    FRESH_INPUTS,
    NOISE,
    SOLVERS,
    dense_rows,
    divergence,
    pendulum,
    pendulum_data,
    pendulum_windows,
    rbf,
    rms,
)

each_solver = pytest.mark.parametrize("solver", SOLVERS)
LENGTH, WEIGHT, PLACES, QUERIES = 2.0, 300.0, FRESH[:12], FRESH[12:]


def shrinks_as_the_pendulum(f, x):
    return divergence(f, x) + 0.15


@cache
def dense_reference():
    """Condition the prior on the penalty's rows, with derivatives of the kernel written out."""
    nodes, a, b, labels = dense_rows(pendulum_windows())
    rows = len(labels) // 2
    z = np.vstack([nodes, QUERIES])
    cross = (z - PLACES[:, None]) / LENGTH**2 * rbf(PLACES, z, LENGTH)[..., None]
    cross = cross.reshape(len(PLACES), -1)
    squares = np.sum((PLACES[:, None] - PLACES) ** 2, axis=-1) / LENGTH**2
    own = rbf(PLACES, PLACES, LENGTH) * (2 - squares) / LENGTH**2
    gain = np.linalg.solve(own + len(PLACES) / (WEIGHT * rows) * np.eye(len(own)), cross).T
    mean = gain @ np.full(len(PLACES), -0.15)
    prior = np.kron(rbf(z, z, LENGTH), np.eye(2)) - gain @ cross

    forcing, noise = np.pad(b, ((0, 0), (0, QUERIES.size))), NOISE**2 * a @ a.T
    signal, residual = forcing @ prior @ forcing.T, labels - forcing @ mean
    update = prior @ forcing.T @ np.linalg.inv(signal + noise)
    hat = forcing @ update
    left_over = residual - hat @ residual
    squares = left_over @ np.linalg.solve(noise, left_over) / len(labels)
    return {
        "mean": (mean + update @ residual)[nodes.size :].reshape(-1, 2),
        "std": np.diag(prior - update @ forcing @ prior)[nodes.size :].reshape(-1, 2) ** 0.5,
        "evidence": -multivariate_normal(cov=signal + noise).logpdf(residual),
        "gcv": squares / (1 - np.trace(hat) / len(labels)) ** 2,
    }


@each_solver
def test_every_estimator_matches_the_dense_conditioned_prior(solver):
    windows, kernel, noise = pendulum_windows(), sfl.RBF(LENGTH), sfl.Noise(NOISE)
    penalty = sfl.Penalty(shrinks_as_the_pendulum, WEIGHT, PLACES)
    options = {"noise": noise, "penalty": penalty, "solver": SOLVERS[solver]}
    model = sfl.solve(windows, kernel, **options)
    path = sfl.solve_path(windows, kernel, sfl.Tikhonov([1.0, 1 / int(windows.count)]), **options)
    actual = {
        "mean": model(QUERIES),
        "std": model.std(QUERIES),
        "evidence": sfl.neg_log_evidence(windows, kernel, **options),
        "gcv": sfl.gcv(windows, kernel, **options),
    }
    expected = dense_reference()
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(path[1](QUERIES), expected["mean"], atol=1e-5)
    np.testing.assert_allclose(path.gcv[1], expected["gcv"], rtol=1e-3)
    if solver == "exact":  # Low-rank samples do not see the penalty's rows.
        keys = jax.random.split(jax.random.key(0), 400)
        draws = jax.jit(jax.vmap(lambda key: model.sample(key)(QUERIES)))(keys)
        np.testing.assert_allclose(draws.std(axis=0), expected["std"], rtol=0.2)


def test_a_heavier_weight_leaves_less_violation_and_has_a_gradient():
    windows = pendulum_windows(inputs=True)
    kernel = sfl.ControlAffine(sfl.RBF(LENGTH))

    def gain_is_constant(f, x, u):
        return jax.jacfwd(jax.jacfwd(f, 1))(x, u)

    @jax.jit
    @jax.value_and_grad
    def violation(log_weight):
        penalty = sfl.Penalty(gain_is_constant, jnp.exp(log_weight), 32)
        model = sfl.solve(
            windows, kernel, sfl.Tikhonov(1e-6), penalty=penalty, solver=sfl.LowRank(24)
        )
        values = jax.vmap(lambda x, u: gain_is_constant(model, x, u))(FRESH, FRESH_INPUTS)
        return jnp.log(jnp.mean(values**2)) / 2

    assert violation(5.0)[0] < violation(-12.0)[0] - np.log(100)
    expected = (violation(1e-3)[0] - violation(-1e-3)[0]) / 2e-3
    np.testing.assert_allclose(violation(0.0)[1], expected, rtol=1e-3)


def test_refine_keeps_the_penalty_of_its_start():
    penalty = sfl.Penalty(shrinks_as_the_pendulum, 1e6, 48)
    options = {"noise": sfl.Noise(NOISE, 1e-3), "solver": sfl.LowRank(32)}
    start = sfl.solve(pendulum_windows(), sfl.RBF(LENGTH), penalty=penalty, **options)

    @jax.jit
    def violation(model):
        return jnp.abs(jax.vmap(lambda x: shrinks_as_the_pendulum(model, x))(FRESH)).max()

    model = sfl.refine(pendulum_data(), start)
    assert violation(model) < 3e-3
    assert rms(model(FRESH) - pendulum(FRESH)) < 0.01
    weak = sfl.Penalty(shrinks_as_the_pendulum, 1e-6, np.asarray(start.recipe.penalty.points.x))
    assert violation(sfl.refine(pendulum_data(), start, penalty=weak)) > 0.02


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: divergence, TypeError, "sfl.Penalty"),
        (lambda: sfl.Penalty(1.0), TypeError, "must be a function"),
        (lambda: sfl.Penalty(divergence, -1.0), ValueError, "positive"),
        (lambda: sfl.Penalty(divergence, 1.0, [[np.nan, 0]]), ValueError, "finite"),
        (lambda: sfl.Penalty(divergence, 1.0, np.ones((4, 3))), ValueError, "has 2 states"),
        (lambda: sfl.Penalty(lambda f, x: divergence(f, x) ** 2), ValueError, "linear in `f`"),
        (lambda: sfl.Penalty(lambda f, x: jnp.abs(f(x))), ValueError, "linear in `f`"),
    ],
)
def test_bad_penalties_are_refused(build, error, message, unchecked):
    with pytest.raises(error, match=message):
        sfl.solve(pendulum_windows(), sfl.RBF(), sfl.Tikhonov(1e-6), penalty=build())
