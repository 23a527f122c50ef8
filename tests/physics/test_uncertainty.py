from functools import cache

import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import sfl_jax as sfl
from sfl_jax._kernels import Points, beyond_centres, normals_from
from tests.physics.common import (
    FLIP,
    FRESH,
    NOISE,
    SOLVERS,
    J,
    R,
    dense_rows,
    pendulum,
    pendulum_data,
    pendulum_windows,
    rbf,
)

each_solver = pytest.mark.parametrize("solver", SOLVERS)

# From inside the data to many length scales away.
QUERIES = np.vstack([FRESH[:4], [[3.0, 0.0], [3.0, 3.0], [30.0, -20.0]]])
DRAWS = 1000
KEYS = jax.random.split(jax.random.key(0), DRAWS)
LENGTH, VARIANCE = 1.5, np.array([2.0, 0.5])


def solved(solver, windows):
    kernel = sfl.RBF(LENGTH, VARIANCE)
    return sfl.solve(windows, kernel, noise=sfl.Noise(NOISE), solver=SOLVERS[solver])


@cache
def dense_covariance():
    """Of the field at `QUERIES`, by the textbook formula."""
    nodes, a, b, _ = dense_rows(pendulum_windows())

    def prior(x, y):
        return np.kron(rbf(x, y, LENGTH), np.diag(VARIANCE))

    cross = b @ prior(nodes, QUERIES)
    labels = b @ prior(nodes, nodes) @ b.T + NOISE**2 * a @ a.T
    return prior(QUERIES, QUERIES) - cross.T @ np.linalg.solve(labels, cross)


def dense_std():
    return np.sqrt(np.diag(dense_covariance())).reshape(QUERIES.shape)


@each_solver
def test_std_matches_the_dense_posterior_and_returns_to_the_prior(solver):
    std = solved(solver, pendulum_windows()).std(QUERIES)
    np.testing.assert_allclose(std, dense_std(), rtol=1e-5 if solver == "exact" else 0.03)
    np.testing.assert_allclose(std[-1], np.sqrt(VARIANCE), rtol=1e-6)
    assert std[:4].max() < std[4].min()


@each_solver
def test_samples_have_the_posterior_mean_and_covariance(solver):
    model = solved(solver, pendulum_windows())
    values = jax.jit(jax.vmap(lambda key: model.sample(key)(QUERIES) - model(QUERIES)))(KEYS)
    scores, std = np.reshape(np.asarray(values) / dense_std(), (DRAWS, -1)), dense_std().ravel()
    assert np.abs(scores.mean(axis=0)).max() < 4 / DRAWS**0.5
    correlation = dense_covariance() / std / std[:, None]
    np.testing.assert_allclose(scores.T @ scores / DRAWS, correlation, atol=0.2)


def test_random_functions_have_the_covariance_of_their_kernel():
    smooth = sfl.Periodic(coords=0) * sfl.Polynomial(1, coords=1) + sfl.Matern([1.0, 2.0], nu=1.5)
    kernel = sfl.Equivariant(FLIP, smooth, gain=sfl.RBF(), inputs=[1, -1])
    points = Points(FRESH[:3], FRESH[3:6, :1])
    centres = Points(np.zeros((2000, 2)), np.zeros((2000, 1)))

    @jax.jit
    def both():
        draws = beyond_centres(kernel, centres, normals_from(jax.random.key(1), float))
        values = draws.features(points, centres).values.reshape(6, -1)
        return values @ values.T, kernel.gram(points, points).reshape(6, 6)

    actual, expected = both()
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.max())


def test_samples_obey_the_law_and_give_bands_on_energy_and_rollouts():
    kernel = sfl.PortHamiltonian(J, R, sfl.RBF(2.0, 9.0))
    noise, solver = sfl.Noise(NOISE), SOLVERS["low_rank"]
    model = sfl.solve(pendulum_windows(), kernel, noise=noise, solver=solver)
    start, ts = np.array([1.5, 0.0]), np.linspace(0, 5, 11)

    def measured(key):
        sample = model.sample(key)
        slopes = jax.vmap(jax.grad(sample.energy))(QUERIES)
        energy = sample.energy(QUERIES)
        return sample(QUERIES), slopes, energy - energy[0], sample.simulate(start, ts, dt=0.25).xs

    rates, slopes, energy, paths = map(np.asarray, jax.jit(jax.vmap(measured))(KEYS[:300]))
    # A draw has large weights that cancel, so its rounding error is far above eps.
    np.testing.assert_allclose(rates, slopes @ (J - R).T, atol=1e-6)
    np.testing.assert_allclose(rates.std(axis=0), model.std(QUERIES), rtol=0.25)
    true_energy = QUERIES[:, 1] ** 2 / 2 - np.cos(QUERIES[:, 0])
    true_path = solve_ivp(lambda _, x: pendulum(x), (0, 5), start, t_eval=ts, rtol=1e-9).y.T
    for draws, truth in [(energy[:, 1:4], true_energy[1:4] - true_energy[0]), (paths, true_path)]:
        assert np.all(np.abs(draws.mean(axis=0) - truth) <= 3.5 * draws.std(axis=0))
        assert draws.std(axis=0).max() < 0.03
    assert energy[:, -1].std() > 2


def test_a_narrowed_model_keeps_its_bands_with_x64_off():
    # Precise data and a long length scale: float32 alone would lose every digit.
    kernel, noise = sfl.RBF(4.0, 100.0), sfl.Noise(1e-4)
    windows = sfl.make_windows(pendulum_data(noise=1e-4))
    model = sfl.solve(windows, kernel, noise=noise, solver=SOLVERS["low_rank"])
    points = QUERIES.astype(np.float32)

    def bands(model, points):
        keys = jax.random.split(jax.random.key(2), 3)
        return model.std(points), jax.jit(jax.vmap(lambda key: model.sample(key)(points)))(keys)

    std, values = map(np.asarray, bands(model, points.astype(float)))
    narrow = model.narrowed()
    with jax.enable_x64(False):
        narrow_std, narrow_values = map(np.asarray, bands(narrow, points))
    assert narrow_std.dtype == narrow_values.dtype == np.float32
    assert std.min() < 1e-3
    np.testing.assert_allclose(narrow_std, std, rtol=0.01)
    assert np.abs((narrow_values - values) / std).max() < 0.1


def test_std_stands_on_its_own_in_float32():
    expected = dense_std()
    with jax.enable_x64(False):
        std = np.asarray(solved("low_rank", sfl.make_windows(pendulum_data())).std(QUERIES))
    assert std.dtype == np.float32
    np.testing.assert_allclose(std, expected, rtol=0.3)


def test_std_has_a_slope_even_in_a_row_that_is_known_exactly():
    kernel = sfl.Projected(sfl.RBF(LENGTH), [[0.0], [1.0]])
    options = {"noise": sfl.Noise(NOISE), "solver": SOLVERS["low_rank"]}
    model = sfl.solve(
        pendulum_windows(), kernel, known=lambda x: x[::-1] * np.array([1.0, 0]), **options
    )
    x, steps = QUERIES[4], 1e-5 * np.eye(2)
    expected = (model.std(x + steps) - model.std(x - steps)).T / 2e-5
    np.testing.assert_allclose(jax.jit(jax.jacrev(model.std))(x), expected, atol=1e-5)
    np.testing.assert_array_equal(expected[0], 0)


@each_solver
def test_std_at_a_million_and_a_half_points_takes_bounded_memory(solver):
    model = solved(solver, pendulum_windows())
    points = jax.ShapeDtypeStruct((1_500_000, 2), float)
    program = jax.jit(lambda model, x: (model(x), model.std(x))).lower(model, points).compile()
    # One array of kernel values for all the points would take over 500 MB.
    assert program.memory_analysis().temp_size_in_bytes < 150e6


def test_fields_without_a_posterior_say_so():
    model = sfl.solve(pendulum_windows(), sfl.Polynomial(1), sfl.Landweber(5))
    with pytest.raises(ValueError, match="no posterior: the filter Landweber"):
        model.std(FRESH)
    with pytest.raises(ValueError, match="no posterior: the filter Landweber"):
        model.sample(jax.random.key(0))
    with pytest.raises(ValueError, match="no energy"):
        model.energy(FRESH)
