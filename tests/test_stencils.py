from fractions import Fraction as F

import jax
import numpy as np
import pytest
from scipy.signal import savgol_coeffs

import sfl_jax as sfl
from sfl_jax import BDF, SavitzkyGolay
from sfl_jax import AdamsBashforth as AB
from sfl_jax import AdamsMoulton as AM
from sfl_jax import CentredAdams as CA
from tests.truth import tolerance


def over(denominator, *numerators):
    return np.array(numerators) / denominator


# Stencil, times (None is uniform), alpha (None is Adams'), beta, order, error constant.
EXACT = [
    (AB(1), None, None, [1, 0], 1, F(1, 2)),
    (AB(2), None, None, over(2, -1, 3, 0), 2, F(5, 12)),
    (AB(3), None, None, over(12, 5, -16, 23, 0), 3, F(3, 8)),
    (AB(4), None, None, over(24, -9, 37, -59, 55, 0), 4, F(251, 720)),
    (AM(1), None, None, over(2, 1, 1), 2, F(-1, 12)),
    (CA(2), None, None, over(2, 1, 1), 2, F(-1, 12)),
    (AM(2), None, None, over(12, -1, 8, 5), 3, F(-1, 24)),
    (AM(3), None, None, over(24, 1, -5, 19, 9), 4, F(-19, 720)),
    (AM(4), None, None, over(720, -19, 106, -264, 646, 251), 5, F(-3, 160)),
    (CA(4), None, [0, -1, 1, 0], over(24, -1, 13, 13, -1), 4, F(11, 720)),
    (CA(6), None, [0, 0, -1, 1, 0, 0], over(1440, 11, -93, 802, 802, -93, 11), 6, F(-191, 60480)),
    (BDF(1), None, [-1, 1], [0, 1], 1, F(-1, 2)),
    (BDF(2), None, over(3, 1, -4, 3), over(3, 0, 0, 2), 2, F(-2, 9)),
    (BDF(3), None, over(11, -2, 9, -18, 11), over(11, 0, 0, 0, 6), 3, F(-3, 22)),
    (BDF(4), None, over(25, 3, -16, 36, -48, 25), over(25, 0, 0, 0, 0, 12), 4, F(-12, 125)),
    (SavitzkyGolay(5, 2), None, over(10, -2, -1, 0, 1, 2), [0, 0, 1, 0, 0], 2, F(17, 30)),
    (SavitzkyGolay(5, 3), None, over(12, 1, -8, 0, 8, -1), [0, 0, 1, 0, 0], 4, F(-1, 30)),
    (SavitzkyGolay(5, 2, 4), None, over(70, 26, -27, -40, -13, 54), [0, 0, 0, 0, 1], 2, F(-43, 30)),
    (AB(2), [0, 1, 3], None, [-1, 2, 0], 2, F(7, 24)),
    (AM(2), [0, 1, 3], None, [-2 / 9, 5 / 6, 7 / 18], 3, F(-1, 36)),
    (BDF(2), [0, 1, 3], [4 / 5, -9 / 5, 1], [0, 0, 3 / 5], 2, F(-3, 20)),
    (CA(4), [0, 1, 3, 6], [0, -1, 1, 0], [-4 / 27, 7 / 10, 25 / 54, -2 / 135], 4, F(13, 960)),
]


def test_exact_coefficients_and_error_constants(dtype):
    @jax.jit
    def computed(scale):
        grids = [scale * np.array(row[1] or range(row[0].nodes), dtype) for row in EXACT]
        return [
            (*row[0](ts), row[0].error_constant(ts, row[4]))
            for row, ts in zip(EXACT, grids, strict=True)
        ]

    atol = tolerance(dtype, 1e-13, 2e-5)
    for row, result in zip(EXACT, computed(np.array(0.25, dtype)), strict=True):
        stencil, _, alpha, beta, order, constant = row
        alpha = [0] * (stencil.nodes - 2) + [-1, 1] if alpha is None else alpha
        for actual, expected in zip(result, (alpha, beta, float(constant)), strict=True):
            assert actual.dtype == dtype
            np.testing.assert_allclose(actual, expected, atol=atol, err_msg=repr(stencil))
        assert stencil.order == order or stencil == SavitzkyGolay(5, 3)


def test_two_step_formulas_at_any_ratio(dtype):
    w = np.geomspace(0.01, 100, 9)
    ts = np.stack([-np.ones(9), np.zeros(9), w], axis=1).astype(dtype)
    ab, am, bdf = jax.jit(jax.vmap(lambda t: (AB(2)(t), AM(2)(t), BDF(2)(t))))(ts)
    close = {"rtol": tolerance(dtype, 1e-11, 2e-4), "atol": 0}
    np.testing.assert_allclose(ab.beta.T, [-w / 2, 1 + w / 2, 0 * w], **close)
    expected = [-(w**2) / (6 * (w + 1)), (w + 3) / 6, (2 * w + 3) / (6 * (w + 1))]
    np.testing.assert_allclose(am.beta.T, expected, **close)
    np.testing.assert_allclose(
        bdf.alpha.T, [w**2, -((w + 1) ** 2), 2 * w + 1] / (2 * w + 1), **close
    )
    np.testing.assert_allclose(bdf.beta[:, 2], (w + 1) / (2 * w + 1), **close)


def test_savitzky_golay_matches_scipy(dtype):
    alpha, _ = jax.jit(lambda ts: SavitzkyGolay(11, 4, at=3)(ts))(np.arange(11, dtype=dtype))
    expected = savgol_coeffs(11, 4, deriv=1, pos=3, use="dot")
    np.testing.assert_allclose(alpha, expected, atol=tolerance(dtype, 1e-11, 1e-5))


def test_order_on_irregular_grids_against_diffrax():
    stencils = [*map(AB, (1, 2, 3, 4)), *map(AM, (1, 2, 3, 4)), *map(BDF, (1, 2, 3, 4))]
    stencils += [CA(4), CA(6), SavitzkyGolay(5, 2), SavitzkyGolay(6, 3)]
    steps = np.array([0.16, 0.08, 0.04, 0.02])
    pattern = np.cumsum([0, 0.7, 1.3, 0.8, 1.2, 1.0])
    starts = np.random.default_rng(1).uniform(-1.5, 1.5, (1, 20, 2)).repeat(4, 0).reshape(80, 2)
    ts = np.repeat(steps, 20)[:, None] * pattern
    field = sfl.reference.pendulum
    xs = sfl.reference.sample(field, starts, ts).xs

    def defects(t, x):
        def defect(stencil):
            alpha, beta = stencil(t[: stencil.nodes])
            step = t[stencil.anchor + 1] - t[stencil.anchor]
            return alpha @ x[: stencil.nodes] / step - beta @ field(x[: stencil.nodes])

        return [defect(stencil) for stencil in stencils]

    for stencil, defect in zip(stencils, jax.jit(jax.vmap(defects))(ts, xs), strict=True):
        sizes = np.linalg.norm(np.reshape(defect, (4, -1)), axis=1)
        resolved = sizes > 3e-9  # Smaller defects are the integrator's own error.
        assert resolved.sum() >= 2, stencil
        slope = np.polyfit(np.log(steps[resolved]), np.log(sizes[resolved]), 1)[0]
        assert slope == pytest.approx(stencil.order, abs=0.25), stencil


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: AB(0), "steps"),
        (lambda: BDF(1.5), "whole number"),
        (lambda: CA(3), "even"),
        (lambda: SavitzkyGolay(3, 3), "nodes"),
        (lambda: SavitzkyGolay(5, 2, at=5), "at"),
        (lambda: AM(2)(np.arange(5.0)), "spans 3"),
    ],
)
def test_bad_arguments_are_named(make, cause, unchecked):
    with pytest.raises(ValueError, match=cause):
        make()
