import math

import jax
import numpy as np
import pytest
from scipy.special import eval_jacobi

import sfl_jax as sfl
from tests.truth import tolerance

EXACT = {
    "tikhonov": (lambda: sfl.Tikhonov(0.25), [4 / 3, 8 / 3, 4], 1, 1),
    "iterated": (lambda: sfl.IteratedTikhonov(0.25, 2), [16 / 9, 40 / 9, 8], 2, 1),
    "landweber": (lambda: sfl.Landweber(4), [15 / 8, 1695 / 512, 4], math.inf, 1),
    "flow": (
        lambda: sfl.GradientFlow(0.25),
        [2 * (1 - math.exp(-2)), 8 * (1 - math.exp(-0.5)), 4],
        math.inf,
        1,
    ),
    "cutoff": (lambda: sfl.SpectralCutoff(0.25), [2, 0, 0], math.inf, None),
    "soft": (lambda: sfl.SpectralCutoff(0.25, 0.5), [8 / 5, 8 / 5, 0], 2, 1),
    "nu": (lambda: sfl.NuMethod(2, 1), [72 / 35, 102 / 35, 16 / 5], 1, 1),
}
call = jax.jit(lambda filter, spectrum: filter(spectrum))


@pytest.mark.parametrize("name", EXACT)
def test_exact_values(name, dtype):
    make, values, qualification, exponent = EXACT[name]
    filter = make()
    gains = call(filter, np.array([0.5, 0.125, 0], dtype))
    assert gains.dtype == dtype
    np.testing.assert_allclose(gains, values, rtol=tolerance(dtype, 1e-14, 2e-6))
    assert (filter.qualification, filter.lipschitz_exponent) == (qualification, exponent)
    assert filter.strength() == pytest.approx(0.25)


@pytest.mark.parametrize("nu", [0.5, 1.0, 2.5])
def test_nu_method_leaves_a_jacobi_polynomial(nu):
    s = np.linspace(0, 1, 50)
    expected = eval_jacobi(9, 2 * nu - 0.5, -0.5, 1 - 2 * s) / eval_jacobi(9, 2 * nu - 0.5, -0.5, 1)
    np.testing.assert_allclose(1 - s * call(sfl.NuMethod(9, nu), s), expected, atol=1e-12)


def test_landweber_takes_a_real_count():
    s, count = np.array([1e-9, 0.3, 0.9, 1]), 2.5
    np.testing.assert_allclose(call(sfl.Landweber(count), s), (1 - (1 - s) ** count) / s, rtol=1e-6)
    slope = jax.jacrev(lambda count: sfl.Landweber(count)(s))(count)
    expected = -((1 - s[:3]) ** count) * np.log1p(-s[:3]) / s[:3]
    np.testing.assert_allclose(slope, [*expected, 0], atol=1e-12)


def test_slopes_are_right_at_both_ends_of_the_spectrum(dtype):
    filters = (sfl.GradientFlow(0.1), sfl.Landweber(10), sfl.IteratedTikhonov(0.1, 3))
    slopes = jax.jit(jax.vmap(lambda s: [jax.grad(f)(s) for f in filters]))
    at_zero, at_one = [-50, -45, -600], [11 * math.exp(-10) - 1, -1, -1 + 11**-3 + 30 / 11**4]
    np.testing.assert_allclose(
        np.array(slopes(np.array([0, 1e-17, 1], dtype))).T, [at_zero, at_zero, at_one], rtol=1e-5
    )


def test_residuals_obey_the_qualification():
    s, lam = np.append(0, np.geomspace(1e-6, 1, 400)), 0.01

    def worst(filter, r):
        return np.max(np.abs(1 - s * call(filter, s)) * (s / lam) ** r)

    assert worst(sfl.Tikhonov(lam), 2) == pytest.approx(99, rel=1e-3)
    assert worst(sfl.IteratedTikhonov(lam, 2), 2) <= 1
    assert worst(sfl.GradientFlow(lam), 2) == pytest.approx((2 / math.e) ** 2, rel=1e-3)
    assert worst(sfl.Landweber(100), 2) <= (2 / math.e) ** 2
    assert worst(sfl.NuMethod(10), 1) < 0.8


@pytest.mark.parametrize("lam", [0.0, -1.0, np.nan, np.inf])
def test_lam_must_be_positive(lam):
    with pytest.raises(ValueError, match="`lam` must be positive"):
        sfl.Tikhonov(lam)
