import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._kernels import Scales
from tests.physics.common import (
    FLIP,
    FRESH,
    FRESH_INPUTS,
    NOISE,
    SOLVERS,
    J,
    R,
    pendulum,
    pendulum_data,
    pendulum_windows,
    rms,
)

each_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


def rotations(count):
    angles = 2 * np.pi * np.arange(count) / count
    return np.array([[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles])


def spin(x):
    return jnp.array([[0, -x[2], x[1]], [x[2], 0, -x[0]], [-x[1], x[0], 0]])


def drag(x):
    return jnp.diag(x**2)


def test_kernels_match_their_closed_forms(dtype):
    x, y, length = np.array([0.3, -0.4, 0.9], dtype), np.array([-0.5, 0.2, 0.4], dtype), 1.3
    base, eye = sfl.RBF(dtype.type(length)), np.eye(3)
    cycle = [np.roll(eye, k, axis=0) for k in range(3)]
    kernels = (
        sfl.CurlFree(base),
        sfl.DivergenceFree(base),
        sfl.PortHamiltonian(spin, drag, base),
        sfl.Equivariant(cycle, base),
    )
    actual = jax.jit(lambda kernels: [kernel(x, y) for kernel in kernels])(kernels)

    def k(d):
        return np.exp(-d @ d / (2 * length**2))

    d = x - y
    outer = np.outer(d, d) / length**2
    gradient = k(d) / length**2 * (eye - outer)
    left, right = (np.cross(eye, z) - np.diag(z**2) for z in (x, y))
    expected = [
        gradient,
        k(d) / length**2 * ((2 - d @ d / length**2) * eye + outer),
        left @ gradient @ right.T,
        np.mean([k(x - q @ y) * q for q in cycle], axis=0),
    ]
    np.testing.assert_allclose(actual, expected, atol=20 * np.finfo(dtype).eps)


def test_features_span_the_kernel_with_states_and_inputs():
    rng = np.random.default_rng(2)
    centres = sfl.Points(rng.uniform(-1, 1, (100, 3)), rng.uniform(-1, 1, (100, 1)))
    points = sfl.Points(rng.uniform(-0.5, 0.5, (4, 3)), rng.uniform(-1, 1, (4, 1)))
    kernels = (
        sfl.DivergenceFree(sfl.RBF(3.0, [1.0, 2.0, 3.0])),
        sfl.PortHamiltonian(spin, drag, sfl.Polynomial(2), gain=sfl.Polynomial(0)),
        sfl.Equivariant([np.eye(3), -np.eye(3)], sfl.Polynomial(3), inputs=[1, -1]),
    )
    both = jax.jit(lambda: [(k.features(points, centres), k.gram(points, points)) for k in kernels])
    for (values, inner, _), gram in both():
        values, inner = np.reshape(values, (12, -1)), np.asarray(inner[0])
        spanned = values @ np.linalg.solve(inner + 1e-12 * np.eye(len(inner)), values.T)
        np.testing.assert_allclose(spanned, gram.reshape(12, 12), atol=1e-4)


@each_solver
def test_energy_balance_holds_with_inputs(solver):
    kernel = sfl.PortHamiltonian(J, R, sfl.RBF(2.0, 9.0), gain=sfl.Polynomial(0))
    model = sfl.solve(pendulum_windows(inputs=True), kernel, noise=sfl.Noise(NOISE), solver=solver)

    @jax.jit
    @jax.vmap
    def parts(x, u):
        return model(x, u), *jax.value_and_grad(model.energy)(x), model.input_matrix(x)

    rates, energy, slope, gain = map(np.asarray, parts(FRESH, FRESH_INPUTS))
    supplied = np.einsum("pi,pim,pm->p", slope, gain, FRESH_INPUTS)
    dissipated = np.einsum("pi,ij,pj->p", slope, R, slope)
    np.testing.assert_allclose(np.sum(slope * rates, axis=1), supplied - dissipated, atol=1e-9)
    assert rms(rates - pendulum(FRESH, FRESH_INPUTS)) < 0.02
    assert np.std(energy - (FRESH[:, 1] ** 2 / 2 - np.cos(FRESH[:, 0]))) < 0.01
    np.testing.assert_allclose(gain[0, :, 0], [0, 0.5], atol=0.02)


def test_energy_is_that_of_the_hamiltonian_part_of_a_larger_kernel():
    drift = sfl.PortHamiltonian(J, R, sfl.Polynomial(4)) + sfl.Polynomial(0, variance=1e-12)
    kernel = sfl.ControlAffine(drift, sfl.Polynomial(0))
    model = sfl.solve(pendulum_windows(inputs=True), kernel, noise=sfl.Noise(NOISE))
    slope, rates = jax.jit(jax.vmap(lambda x: (jax.grad(model.energy)(x), model.drift(x))))(FRESH)
    np.testing.assert_allclose(slope @ (J - R).T, rates, atol=1e-6)


@each_solver
def test_divergence_and_curl_vanish_for_any_input(solver):
    windows, base = pendulum_windows(inputs=True, damping=0.0), sfl.Matern([3.0, 4.0], 9.0, nu=3.5)

    def solved(kernel):
        model = sfl.solve(windows, kernel, noise=sfl.Noise(NOISE), solver=solver)
        both = jax.jit(jax.vmap(lambda x, u: (model(x, u), jax.jacfwd(model)(x, u))))
        return map(np.asarray, both(FRESH, FRESH_INPUTS))

    rates, slopes = solved(sfl.DivergenceFree(base))
    assert np.abs(np.trace(slopes, axis1=1, axis2=2)).max() < 1e-9
    assert rms(rates - pendulum(FRESH, FRESH_INPUTS, damping=0.0)) < 0.04
    if isinstance(solver, sfl.LowRank):  # The two kernels share the code that `Exact` uses.
        _, slopes = solved(sfl.CurlFree(base))
        assert np.abs(slopes - slopes.mT).max() < 1e-9 * np.abs(slopes).max()


@each_solver
def test_symmetry_holds_for_states_and_inputs_together(solver):
    kernel = sfl.Equivariant(FLIP, sfl.RBF([2.0, 4.0], 4.0), inputs=[1, -1])
    model = sfl.solve(pendulum_windows(inputs=True), kernel, noise=sfl.Noise(NOISE), solver=solver)
    rates = model(FRESH, FRESH_INPUTS)
    np.testing.assert_allclose(model(-FRESH, -FRESH_INPUTS), -rates, atol=1e-9)
    assert rms(rates - pendulum(FRESH, FRESH_INPUTS)) < 0.03


def test_symmetry_needs_no_symmetric_base_and_no_orthogonal_group():
    units = np.array([100.0, 0.01])
    group = units[:, None] * rotations(3) / units
    kernel = sfl.Equivariant(group, sfl.RBF(units * [[1.0, 2.0], [3.0, 0.5]], units**2))
    x, y = FRESH[:2] * units
    grams = (
        np.asarray(jax.jit(jax.vmap(lambda q: kernel(q @ x, y)))(group)) / units[:, None] / units
    )
    np.testing.assert_allclose(grams, rotations(3) @ grams[0], atol=1e-12)
    assert np.abs(grams[0]).max() > 0.01


def test_a_centre_on_a_fixed_point_of_the_group_does_not_break_the_basis(dtype):
    centres = np.vstack([FRESH, [[0, 0], [1e-6, 0], [0, 1e-3]]])
    solver = sfl.LowRank(27, sfl.Points(*(z.astype(dtype) for z in (centres, centres[:, :0]))))
    kernel = sfl.Equivariant(FLIP, sfl.RBF(2.5, 4.0))
    windows = sfl.make_windows(pendulum_data())
    model = sfl.solve(windows, kernel, noise=sfl.Noise(NOISE), solver=solver)
    assert rms(model(FRESH) - pendulum(FRESH)) < 0.02


@each_solver
def test_evidence_has_the_right_slope_in_every_hyperparameter(solver):
    parameters, rest = eqx.partition(kernel := sfl.PortHamiltonian(J), sfl.trainable(kernel))
    flat, unravel = jax.flatten_util.ravel_pytree(parameters)
    windows = pendulum_windows()

    @jax.jit
    @jax.value_and_grad
    def loss(flat):
        kernel = eqx.combine(unravel(flat), rest)
        return sfl.neg_log_evidence(windows, kernel, sfl.Noise(NOISE, 0.01), solver=solver)

    flat = flat + 0.3
    steps = 1e-4 * np.eye(len(flat))
    expected = [(loss(flat + h)[0] - loss(flat - h)[0]) / 2e-4 for h in steps]
    np.testing.assert_allclose(loss(flat)[1], expected, rtol=1e-4, atol=1e-4)
    assert np.count_nonzero(expected) == 5  # Length scale, variance and three entries of R.


def test_a_learned_damping_is_positive_semidefinite_for_any_parameters():
    rng = np.random.default_rng(3)
    parameters, rest = eqx.partition(kernel := sfl.PortHamiltonian(J), sfl.trainable(kernel))
    for _ in range(5):
        moved = jax.tree.map(lambda leaf: leaf + 3 * rng.standard_normal(leaf.shape), parameters)
        kernel = eqx.combine(moved, rest)
        assert np.linalg.eigvalsh(kernel.R).min() >= 0
        np.testing.assert_array_equal(kernel.J, J)


def test_starting_values_follow_the_units():
    def covariances(units, rate):
        x, u = FRESH * units, 7 * rate * (FRESH_INPUTS + 0.5)
        z = np.hstack([x, u])
        scales = Scales(z.mean(axis=0), z.std(axis=0), rate * units, sfl.Points(x, u))
        kernels = (
            sfl.PortHamiltonian(J),
            sfl.DivergenceFree(),
            sfl.Equivariant(FLIP),
        )
        grams = grams_on([kernel.scaled_to(scales) for kernel in kernels], scales.sample)
        return np.array(grams) / (rate**2 * units[:, None, None] * units)

    grams_on = jax.jit(lambda kernels, points: [kernel.gram(points, points) for kernel in kernels])
    plain = covariances(np.ones(2), 1.0)
    np.testing.assert_allclose(covariances(np.array([100, 0.02]), 30.0), plain, atol=1e-10)
    variances = np.einsum("kpipi->ki", plain) / len(FRESH)
    assert np.all((variances > 0.3) & (variances < 30))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sfl.PortHamiltonian([[0, 1], [1, 0]]), "skew-symmetric"),
        (lambda: sfl.PortHamiltonian([[0, 1], [-1, -1e-3]]), "skew-symmetric"),
        (lambda: sfl.PortHamiltonian([[0, np.nan], [-1, 0]]), "finite"),
        (lambda: sfl.PortHamiltonian([0, 1]), "square matrix"),
        (lambda: sfl.PortHamiltonian(J, -R), "positive semidefinite"),
        (lambda: sfl.PortHamiltonian(J, [[1e4, 2], [2, 1e-4]]), "positive semidefinite"),
        (lambda: sfl.PortHamiltonian(J, [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: sfl.CurlFree(sfl.Matern(nu=0.5)), "must have a gradient"),
        (lambda: sfl.Equivariant(np.eye(2)), "list of square matrices"),
        (lambda: sfl.Equivariant(FLIP[1:]), "identity is missing"),
        (lambda: sfl.Equivariant(rotations(4)[:2]), "elements 1 and 1 is missing"),
        (lambda: sfl.Equivariant([*FLIP, FLIP[1]]), "repeated"),
        (lambda: sfl.Equivariant([np.eye(2), np.diag([1, 0])]), "no inverse"),
        (lambda: sfl.Equivariant(FLIP, inputs=[1, 2]), "do not form a group"),
        (lambda: sfl.Equivariant(FLIP, inputs=[1]), "one for each element"),
    ],
)
def test_bad_structure_is_refused_when_it_is_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sfl.PortHamiltonian(lambda x: J + jnp.diag(x)), "skew-symmetric"),
        (lambda: sfl.PortHamiltonian(J, lambda x: R * x[0]), "positive semidefinite"),
        (lambda: sfl.PortHamiltonian(np.kron(J, np.eye(2))), r"shape \(2, 2\)"),
        (lambda: sfl.CurlFree(sfl.RBF(variance=[1, 2])), "scalar potential"),
        (lambda: sfl.Equivariant([np.eye(3), -np.eye(3)]), "acts on 3 states"),
    ],
)
def test_structure_that_does_not_suit_the_data_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        sfl.solve(pendulum_windows(), build(), sfl.Tikhonov(1e-6))


def test_rounded_group_elements_are_accepted():
    kernel = sfl.Equivariant(rotations(6).astype(np.float32))
    np.testing.assert_allclose(kernel.drift.inverses, rotations(6).mT, atol=1e-6)
