"""`neg_log_likelihood` and `smooth` of a function, against Gaussian algebra and shooting."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.optimize import least_squares, minimize_scalar
from scipy.stats import multivariate_normal

import sfl_jax as sfl
from tests import truth

MATRIX = np.array([[-0.1, 1], [-1, -0.4]])
SENSORS = np.array([[1.0, 0.5]])
TS, XS = truth.runs(count=2, samples=24, duration=5.0, noise=0.05)


def discretised(step, process):
    """The flow over one step and, by Van Loan's formula, the noise that it gathers."""
    blocks = expm(step * np.block([[-MATRIX, process**2 * np.eye(2)], [0 * MATRIX, MATRIX.T]]))
    return blocks[2:, 2:].T, blocks[2:, 2:].T @ blocks[:2, 2:]


def linear_gaussian(ts, ys, sensors, measurement, process):
    """The exact negative log likelihood and smoothed states, under a very wide first state."""
    wide, count = 1e5, len(ts)
    covariance = np.zeros((count, 2, count, 2))
    covariance[0, :, 0] = wide * np.eye(2)
    for k, step in enumerate(np.diff(ts)):
        flow, added = discretised(step, process)
        covariance[k + 1, :, : k + 1] = np.einsum("ab,bjc->ajc", flow, covariance[k, :, : k + 1])
        covariance[: k + 1, :, k + 1] = covariance[k + 1, :, : k + 1].transpose(1, 2, 0)
        covariance[k + 1, :, k + 1] = flow @ covariance[k, :, k] @ flow.T + added
    seen = ~np.isnan(ys.ravel())
    mixing = np.kron(np.eye(count), sensors)[seen]
    cross = covariance.reshape(2 * count, -1) @ mixing.T
    total = mixing @ cross + measurement**2 * np.eye(seen.sum())
    value = -multivariate_normal(cov=total, allow_singular=False).logpdf(ys.ravel()[seen])
    states = cross @ np.linalg.solve(total, ys.ravel()[seen])
    return value - np.log(2 * np.pi * wide), states.reshape(count, 2)


def smoother_deviations(ts, ys, sensors, measurement, process):
    """By a Kalman filter and Rauch, Tung and Striebel's pass back."""
    covariance, passes = 1e5 * measurement**2 * np.eye(2), []
    for step, y in zip(np.diff(ts, prepend=ts[0]), ys, strict=True):
        flow, added = discretised(step, process)
        predicted, seen = flow @ covariance @ flow.T + added, sensors[~np.isnan(y)]
        covariance = np.linalg.inv(np.linalg.inv(predicted) + seen.T @ seen / measurement**2)
        passes.append((flow, predicted, covariance))
    smoothed = [covariance]
    for (flow, predicted, _), (_, _, filtered) in zip(passes[:0:-1], passes[-2::-1], strict=True):
        gain = filtered @ flow.T @ np.linalg.inv(predicted)
        smoothed.append(filtered + gain @ (smoothed[-1] - predicted) @ gain.T)
    return np.sqrt(np.diagonal(smoothed[::-1], axis1=1, axis2=2))


@pytest.mark.parametrize("sensors", [None, SENSORS], ids=["states", "observed"])
def test_a_linear_system_has_the_gaussian_likelihood_mean_and_deviations(sensors):
    rng, ts = np.random.default_rng(0), np.sort(np.append(TS[0], TS[0, 7]))  # One time repeats.
    path = np.stack([expm(t * MATRIX) @ [1.0, 0] for t in ts])
    matrix = np.eye(2) if sensors is None else sensors
    ys = path @ matrix.T + 0.05 * rng.standard_normal((len(ts), len(matrix)))
    ys[3, 0] = np.nan
    options = {} if sensors is None else {"observe": lambda x: sensors @ x, "start": [0.5, 0.5]}

    @jax.jit
    def estimates(process):
        data, noise = sfl.Trajectories(ts, ys), sfl.Noise(0.05, process)
        field = lambda x: MATRIX @ x  # noqa: E731
        value = sfl.neg_log_likelihood(data, field, noise, nodes_per_sample=4, **options)
        smoothed, deviations = sfl.smooth(field, data, noise=noise, std=True, **options)
        return value, smoothed.xs[0], deviations[0]

    for process in (1e-6, 0.1):
        value, states, deviations = estimates(process)
        expected = linear_gaussian(ts, ys, matrix, 0.05, process)
        assert value == pytest.approx(expected[0], abs=0.05)
        np.testing.assert_allclose(states, expected[1], atol=1e-3)
        wanted = smoother_deviations(ts, ys, matrix, 0.05, process)
        np.testing.assert_allclose(deviations, wanted, rtol=0.01)


def test_float32_gives_the_deviations_of_a_hidden_state_without_process_noise():
    ts = 0.02 * np.arange(250)
    ys = np.stack([expm(t * MATRIX)[:, 0] * [1, np.nan] for t in ts])
    with jax.enable_x64(False):
        data, noise = sfl.Trajectories(ts, ys.astype("f")), sfl.Noise(0.01)
        _, found = sfl.smooth(lambda x: MATRIX.astype("f") @ x, data, noise=noise, std=True)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found[0], smoother_deviations(ts, ys, np.eye(2), 0.01, 0), rtol=0.01)


def loss(parameters, xs):
    gravity, damping, measurement, process = parameters
    return sfl.neg_log_likelihood(
        sfl.Trajectories(TS, xs),
        lambda x: jnp.array([x[1], -gravity * jnp.sin(x[0]) - damping * x[1]]),
        sfl.Noise(measurement, process, relative=0.01),
    )


def masked_sum(parameters, batch):
    values = jax.vmap(loss, (None, 0))(parameters, batch)
    return jnp.sum(jnp.where(jnp.isfinite(values), values, 0)), values


summed = jax.jit(jax.value_and_grad(masked_sum, (0, 1), has_aux=True))


def test_gradients_match_differences_and_ignore_a_failed_member():
    parameters, spiked = np.array([0.9, 0.2, 0.05, 0.03]), XS.copy()
    spiked[0, 9, 1] += 2
    batch = np.stack([spiked, np.nan * XS])
    (_, values), gradients = summed(parameters, batch)
    assert np.isfinite(values[0]) and values[1] == np.inf and not np.any(gradients[1][1])
    rng = np.random.default_rng(0)
    for _ in range(3):
        moves = parameters * rng.normal(size=4), 0.05 * rng.normal(size=batch.shape)

        def along(step, moves=moves):
            return float(summed(parameters + step * moves[0], batch + step * moves[1])[0][0])

        slope = sum(np.vdot(g, move) for g, move in zip(gradients, moves, strict=True))
        assert slope == pytest.approx(truth.central_difference(along, 1e-3), rel=1e-6)


def test_its_minimum_is_that_of_shooting_from_the_truth():
    def misses(p):
        field = lambda x: [x[1], -p[0] * np.sin(x[0]) - 0.15 * x[1]]  # noqa: E731
        paths = [truth.flow(field, x0, ts) for x0, ts in zip(p[1:].reshape(2, 2), TS, strict=True)]
        return np.ravel(paths - XS)

    shot = least_squares(misses, [1, *XS[:, 0].ravel()])
    error = 0.05 * np.linalg.inv(shot.jac.T @ shot.jac)[0, 0] ** 0.5
    batch = np.stack([XS, np.nan * XS])
    found = minimize_scalar(
        lambda gravity: float(summed(np.array([gravity, 0.15, 0.05, 1e-6]), batch)[0][0]),
        bounds=(0.7, 1.4),
    )
    assert abs(found.x - shot.x[0]) < error / 3 and error < 0.02


def test_float32_gives_the_gradient_of_float64():
    parameters = np.array([0.9, 0.2, 0.05, 0.03])
    (expected, _), (slopes, _) = summed(parameters, np.stack([XS, np.nan * XS]))
    with jax.enable_x64(False):
        narrow = jax.jit(jax.value_and_grad(loss))(parameters.astype("f"), XS.astype("f"))
    assert narrow[0].dtype == np.float32 and abs(float(narrow[0]) - float(expected)) < 0.5
    assert truth.relative_error(narrow[1], np.asarray(slopes)) < 0.03


def test_a_network_can_be_the_field_or_its_known_part():
    network, data = (
        eqx.nn.MLP(2, 2, 4, 1, jnp.tanh, key=jax.random.key(0)),
        sfl.Trajectories(TS, XS),
    )
    noise = sfl.Noise(0.05, 0.5)

    def both(network):
        field = sfl.solve(sfl.make_windows(data), sfl.Polynomial(1), noise=noise, known=network)
        return sfl.refine(data, field)(XS[0, 0]).sum() + sfl.neg_log_likelihood(
            data, network, noise
        )

    with jax.numpy_rank_promotion("allow"):
        value = eqx.filter_eval_shape(eqx.filter_grad(both), network)
    assert value.layers[0].weight.shape == (4, 2)


def test_a_search_that_does_not_converge_is_a_failure():
    data = sfl.Trajectories(TS, XS)
    with pytest.raises(RuntimeError, match="did not converge"):
        sfl.smooth(lambda x: jnp.log(x), data, noise=sfl.Noise(0.05))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no noise of its own"),
        ({"noise": sfl.Noise(0.1), "observe": lambda x: x}, "pass `start`"),
        ({"noise": sfl.Noise(0.1), "start": np.zeros((3, 2))}, "each of the 2 runs"),
        ({"noise": sfl.Noise(0.1), "observe": lambda x: x[0], "start": [0, 0]}, "per column"),
    ],
)
def test_missing_or_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sfl.smooth(lambda x: -x, sfl.Trajectories(TS, XS), **options)
