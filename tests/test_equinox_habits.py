"""What users of Equinox expect of any module."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth
from tests.edges.samples import Cauchy

TS, XS = truth.runs(count=4)
A, B = (sfl.Points(XS[k, :3], np.cos(XS[k, :3, :1])) for k in (0, 1))
ROTATION = [[0, 1], [-1, 0]]


@pytest.fixture(scope="module")
def windows():
    return sfl.make_windows(sfl.Trajectories(*truth.runs()))


@pytest.mark.parametrize("index", [[2, 0], np.array([3, 3]), slice(1, 3), 1, -1, TS[:, 1] > 0.25])
def test_indexing_takes_runs(index):
    options = {"input_mode": "held", "state_names": ["q", "v"]}
    data = sfl.Trajectories(TS + 1e9, XS, np.sin(TS), **options)
    rows = np.atleast_1d(np.arange(4)[index])
    expected = sfl.Trajectories(TS[rows] + 1e9, XS[rows], np.sin(TS[rows]), **options)
    assert len(data) == 4 and eqx.tree_equal(data[index], expected)


def test_a_minibatch_can_be_traced():
    data, index = sfl.Trajectories(TS, XS), np.array([3, 1])
    labels = jax.jit(lambda index: sfl.make_windows(data[index]).labels)(index)
    np.testing.assert_allclose(labels, sfl.make_windows(data[index]).labels, atol=1e-12)
    with pytest.raises(IndexError):
        data[[4]]
    with pytest.raises(IndexError, match="one list of runs"):
        data[0, :5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: sfl.RBF(variance=[1, 2]),
        lambda: sfl.Matern() + sfl.Terms(1) * sfl.Periodic(),
        lambda: sfl.Projected(sfl.ControlAffine(), [[1], [2]]),
        lambda: sfl.PortHamiltonian(ROTATION),
        lambda: sfl.Equivariant([np.eye(2), -np.eye(2)]),
        lambda: Cauchy(jnp.array(2.0)),
    ],
)
def test_a_number_times_a_kernel_scales_its_gram_matrix(make):
    kernel = make()

    @jax.jit
    def grams(factor):
        products = (2 * kernel, kernel * 2.0, np.float64(2) * kernel, factor * kernel)
        return kernel.gram(A, B), [product.gram(A, B) for product in products]

    plain, scaled = grams(2.0)
    for gram in scaled:
        np.testing.assert_allclose(gram, 2 * plain, atol=1e-12)
    assert isinstance(kernel, Cauchy) or type(2.0 * kernel) is type(kernel)
    with pytest.raises(ValueError, match="must be positive"):
        -1 * kernel


def test_values_print_and_can_be_replaced():
    kernel = sfl.RBF([1, 2.5], 3)
    assert repr(kernel) == "RBF(lengthscale=[1, 2.5], variance=3)"
    assert repr(sfl.Noise(0.1).replace(process=0.25)) == "Noise(measurement=0.1, process=0.25)"
    assert repr(sfl.Landweber(20).replace(iterations=7.5)) == "Landweber(iterations=7.5)"
    assert "Tikhonov(lam=0.001)" in repr(eqx.nn.Lambda(sfl.Tikhonov(1e-3)))
    assert "R=[[0, 0], [0, 0]]" in repr(sfl.PortHamiltonian(ROTATION))
    assert eqx.tree_equal(kernel.replace(lengthscale=4), sfl.RBF(4, 3))
    assert jax.grad(lambda v: kernel.replace(variance=v)([0, 0], [1, 0]))(5.0) == pytest.approx(
        np.exp(-0.5), rel=1e-14
    )
    with pytest.raises(TypeError, match="It sets: lengthscale, variance"):
        kernel.replace(width=1)
    with pytest.raises(ValueError, match="must be positive"):
        sfl.Noise(0.1).replace(measurement=0)


@pytest.mark.parametrize("field", [lambda t, y, args: -y, lambda t, y: -y, lambda s, y, p: -y])
def test_a_function_of_time_is_named(field, windows):
    with pytest.raises(TypeError, match=r"as for Diffrax.*lambda x: f\(0.0, x, args\)"):
        sfl.residual(windows, field)
    with pytest.raises(TypeError, match="as for Diffrax"):
        sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(0.1), known=field)


def test_misplaced_calls_of_a_field_are_named(windows):
    field = sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(0.1))
    with pytest.raises(TypeError, match="vector_field"):
        field(0.0, XS[0, 0], None)
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), field)
    for call in (batch, batch.std, lambda x: batch.simulate(x, TS[0]), lambda _: batch.equations()):
        with pytest.raises(ValueError, match=r"batch of fields of shape \(2,\).*vmap"):
            call(XS[0, 0])
    np.testing.assert_allclose(jax.vmap(lambda one: one(XS[0, 0]))(batch)[1], field(XS[0, 0]))
