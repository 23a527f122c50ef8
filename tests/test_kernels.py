import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gamma, kv

import sfl_jax as sfl
from tests.truth import rbf, tolerance

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(5, 3)), RNG.normal(size=(4, 3))


def points(z, dtype=float, states=2):
    return sfl.Points(z[:, :states].astype(dtype), z[:, states:].astype(dtype))


def matern(nu, r):
    r = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)


def test_grams_match_closed_forms(dtype):
    gaps = A[:, None] - B
    r = np.linalg.norm(gaps, axis=-1)
    on_states, inputs = rbf(A[:, :2], B[:, :2]), np.outer(A[:, 2], B[:, 2])
    scales = np.array([[1, 2, 3], [3, 2, 0.5]])
    cases = [
        (sfl.RBF(2.0, 3.0), 3 * rbf(A, B, 2)),
        (sfl.RBF(scales, [1, 5]), [rbf(A, B, scales[0]), 5 * rbf(A, B, scales[1])]),
        *((sfl.Matern(2.0, nu=nu), matern(nu, r / 2)) for nu in (0.5, 1.5, 2.5, 3.5)),
        (
            sfl.Periodic(2.0, period=3, coords=0),
            np.exp(-(np.sin(np.pi * gaps[..., 0] / 3) ** 2) / 2),
        ),
        (sfl.Polynomial(3, 2.0), (1 + A @ B.T / 4) ** 3),
        (sfl.RBF(coords=[0]) * sfl.RBF(coords=[1]) + sfl.Polynomial(0), on_states + 1),
        (sfl.ControlAffine(sfl.RBF(), sfl.Polynomial(0, variance=2)), on_states + 2 * inputs),
        (sfl.Terms(0, trig=True, coords=[1]), 1 + np.cos(gaps[..., 1])),
        (
            sfl.Projected(sfl.RBF(), [[1], [-2]]),
            np.einsum("ab,ij->aibj", rbf(A, B), [[1, -2], [-2, 4]]),
        ),
    ]
    grams = jax.jit(lambda kernels, a, b: [k.gram(a, b) for k in kernels])(
        [kernel for kernel, _ in cases], points(A, dtype), points(B, dtype)
    )
    for gram, (kernel, expected) in zip(grams, cases, strict=True):
        assert gram.dtype == dtype
        np.testing.assert_allclose(
            gram, expected, atol=tolerance(dtype, 1e-12, 1e-5), err_msg=repr(kernel)
        )


def test_many_dimensions_with_a_large_offset(dtype):
    z = (1000 + np.random.default_rng(1).normal(size=(6, 40))).astype(dtype)
    gram = jax.jit(lambda p: sfl.RBF(6.0).gram(p, p))(points(z, dtype, 40))
    np.testing.assert_allclose(gram, rbf(z.astype(float), z, 6), atol=tolerance(dtype, 1e-13, 1e-5))


def test_features_reproduce_the_gram_matrix():
    kernel = sfl.ControlAffine(sfl.Matern([1, 2], [1, 3]) + sfl.Polynomial(3), sfl.Terms(2))

    @jax.jit
    def both(a, b):
        first, second = kernel.features(a, b), kernel.features(b, b)
        return first.values[:, :, 0], first.inner, second.values[:, :, 0], kernel.gram(a, b)

    first, inner, second, gram = map(np.asarray, both(points(A), points(B)))
    np.testing.assert_allclose(first @ np.linalg.solve(inner, second.mT), gram, atol=1e-10)


@pytest.mark.parametrize("nu, curvature", [(1.5, -3), (2.5, -5 / 3)])
def test_matern_has_its_derivatives_at_zero_distance(nu, curvature, dtype):
    at = lambda x, lengthscale: sfl.Matern(lengthscale, nu=nu)(x, jnp.zeros_like(x))  # noqa: E731
    slopes, second = jax.jit(lambda *z: (jax.grad(at, (0, 1))(*z), jax.hessian(at)(*z)))(0.0, 1.0)
    assert slopes == (0, 0)
    assert second == pytest.approx(curvature)


def test_trainable_leaves_structure_alone():
    kernel = sfl.Projected(sfl.Periodic(period=3.0) + sfl.Polynomial(centre=1.0), np.eye(2))
    tree = {"kernel": kernel, "own": eqx.nn.Linear(1, 1, key=jax.random.key(0)), "count": 3}
    trained = jax.tree.leaves_with_path(eqx.filter(tree, sfl.trainable(tree)))
    names = [path[-1].name for path, _ in trained]
    assert names == ["log_lengthscale", "log_variance"] * 2 + ["weight", "bias"]


@pytest.mark.parametrize(
    "use, cause",
    [
        (lambda: sfl.RBF(-1.0), "`lengthscale` must be positive"),
        (lambda: sfl.Matern(nu=2), "`nu` must be"),
        (lambda: sfl.RBF(coords=[5])(A[0], B[0]), "out of range"),
        (lambda: sfl.RBF([1, 2])(A[0], B[0]), "sees 3 coordinates"),
        (lambda: sfl.ControlAffine()(A[0], B[0]), "needs inputs"),
        (lambda: sfl.Terms(0, custom={"x": lambda x: x})(A[0], B[0]), "one number"),
    ],
)
def test_bad_arguments_are_named(use, cause):
    with pytest.raises(ValueError, match=cause):
        use()
