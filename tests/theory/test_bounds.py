"""Each constant and term of the bounds, against dense NumPy."""

import equinox as eqx
import numpy as np
import pytest
from scipy.linalg import eigh

import sfl_jax as sfl
from sfl_jax import theory

RNG = np.random.default_rng(0)
STEPS, XS = RNG.uniform(0.1, 0.3, 11), RNG.uniform(-1, 1, (12, 2))
DATA = sfl.Trajectories(np.append(0, np.cumsum(STEPS)), XS)
QUERIES = RNG.uniform(-1, 1, (3, 2))
A, B = np.diff(np.eye(12), axis=0) / STEPS[:, None], (np.eye(12)[1:] + np.eye(12)[:-1]) / 2
LAM, KERNEL, FILTER = 0.01, sfl.RBF(), sfl.Tikhonov(0.01)


def rbf(a, b):
    return np.exp(-np.sum((a[:, None] - b) ** 2, axis=2) / 2)


@pytest.fixture(scope="module")
def windows():
    return sfl.make_windows(DATA, sfl.AdamsMoulton(1))


@pytest.mark.parametrize(
    ("filter", "r", "expected"),
    [
        (sfl.Tikhonov(1e-5), 0.5, (1, 1, 0.5)),
        (sfl.Tikhonov(1e-5), 1.0, (1, 1, 1)),
        (sfl.IteratedTikhonov(1e-5, 3), 2.0, (1, 3, 4 / 27)),
        (sfl.GradientFlow(1e-5), 1.5, (1, 1, (1.5 / np.e) ** 1.5)),
        (sfl.Landweber(10_000), 1.5, (1, 1, (1.5 / np.e) ** 1.5)),
        (sfl.SpectralCutoff(1e-5), 1.5, (1, 1, 1)),
    ],
)
def test_filter_constants_match_their_closed_forms(filter, r, expected):
    np.testing.assert_allclose(theory.filter_constants(filter, r)[1:], expected, rtol=2e-4)


def test_constants_of_the_nu_method_are_within_their_known_limits():
    lam, D, E, gamma = theory.filter_constants(sfl.NuMethod(20), 1.0)
    assert lam == pytest.approx(1 / 400) and 1 < D <= 2 and 0.5 < gamma < 0.8
    assert pytest.approx(2 * 20 * 22 / 5 / 400) == E


def test_regularised_observability_is_the_least_rayleigh_quotient(windows):
    gram, weights = rbf(XS, XS), B.T @ STEPS / STEPS.sum()
    seen = B.T @ B / 11 + LAM * np.linalg.inv(gram)  # As forms on the values at the samples.
    expected = np.sqrt(eigh(seen, np.diag(weights))[0][0])
    assert theory.regularised_observability(windows, KERNEL, LAM) == pytest.approx(expected)


def test_field_bound_follows_theorem_2(windows):
    given = {"radius": 3.0, "label_noise": 0.5, "derivative": 2.0}
    bound = theory.field_bound(windows, KERNEL, sfl.GradientFlow(LAM), r=2.0, **given)
    kappa2, w = np.diag(B @ rbf(XS, XS) @ B.T).max(), np.sqrt(2 * np.log(40) / 11)
    theta, gamma = 1 + np.sqrt(2) * kappa2 * w / LAM, (1.5 / np.e) ** 1.5
    terms = (
        (theta * LAM) ** 1.5 * np.sqrt(2) * (1 + gamma) * 3 * np.sqrt(kappa2),
        np.sqrt(2 * theta * kappa2 / LAM) * 0.5 * w,
        np.sqrt(2 * theta * np.mean((2 * STEPS**2 / 12) ** 2)),
    )
    expected = np.array(terms) / theory.regularised_observability(windows, KERNEL, LAM)
    np.testing.assert_allclose([bound.regularisation, bound.noise, bound.bias], expected, 1e-4)
    assert bound.value == pytest.approx(expected.sum(), rel=1e-4)
    assert bound.estimated == ("kappa2", "observability")
    assert "observability = " in str(bound) and "`fit`" in str(bound)


def test_omitted_constants_are_estimated_and_marked(windows):
    bound = theory.field_bound(windows, KERNEL, FILTER, derivative=1.0)
    gram = B @ rbf(XS, XS) @ B.T
    weights = np.linalg.solve(gram + 11 * LAM * np.eye(11), A @ XS)
    largest_residual = np.linalg.norm(A @ XS - gram @ weights, axis=1).max()
    assert bound.constants["radius"] == pytest.approx(np.sqrt(np.vdot(weights, gram @ weights)))
    assert bound.constants["label_noise"] == pytest.approx(largest_residual)
    assert {"radius", "label_noise"} < set(bound.estimated)
    assert str(bound).count("(estimated)") == 4


MIXING = np.array([[1.0, 0.0], [0.7, 0.5]])


@pytest.mark.parametrize(
    ("kernel", "outputs", "levels", "whiten"),
    [
        (KERNEL, np.eye(2), 0.1, True),
        (KERNEL, np.eye(2), 0.1, False),
        (KERNEL, np.eye(2), [0.1, 0.3], True),
        (sfl.Projected(KERNEL, MIXING), MIXING @ MIXING.T, [0.1, 0.3], True),
    ],
)
def test_certificate_matches_dense_algebra(windows, kernel, outputs, levels, whiten):
    options = {"noise": sfl.Noise(levels), "whiten": whiten, "radius": 3.0, "derivative": 2.0}
    bound = theory.certificate(windows, kernel, FILTER, QUERIES, **options)
    blocks = B @ rbf(XS, XS) @ B.T, rbf(QUERIES, XS) @ B.T, rbf(QUERIES, QUERIES)
    gram, cross, prior = (np.kron(block, outputs) for block in blocks)
    noise = np.kron(A @ A.T, np.eye(2) * np.square(levels))
    smoother = cross @ np.linalg.inv(gram + 11 * LAM * (noise if whiten else np.eye(22)))
    missed = prior - smoother @ cross.T - cross @ smoother.T + smoother @ gram @ smoother.T
    assert bound.regularisation == pytest.approx(3 * np.sqrt(np.linalg.norm(missed, 2) / 3))

    spread, t = smoother @ noise @ smoother.T / 3, np.log(10)
    tail = 2 * np.sqrt(t) * np.linalg.norm(spread) + 2 * t * np.linalg.norm(spread, 2)
    assert bound.noise == pytest.approx(np.sqrt(np.trace(spread) + tail))

    lengths, defects = 2 * STEPS[:, None] ** 2 / 12, np.ones((11, 2))
    for _ in range(50):  # Climb to the worst defects of these lengths.
        defects = (smoother.T @ smoother @ defects.ravel()).reshape(11, 2)
        defects *= lengths / np.linalg.norm(defects, axis=1, keepdims=True)
    worst = np.linalg.norm(smoother @ defects.ravel()) / np.sqrt(3)
    assert worst <= bound.bias <= 2 * worst and bound.estimated == ()


def test_r_above_the_qualification_is_refused(windows):
    for bound, rows in ((theory.flow_bound, DATA), (theory.field_bound, windows)):
        with pytest.raises(ValueError, match="above the qualification of Tikhonov"):
            bound(rows, KERNEL, FILTER, r=1.5, radius=1.0)


def test_no_bound_takes_a_model(windows, unchecked):
    model = eqx.filter_eval_shape(sfl.solve, windows, KERNEL, FILTER)
    for bound in (theory.flow_bound, theory.field_bound, theory.certificate):
        with pytest.raises(TypeError, match=r"does not cover `sfl\.fit`"):
            bound(model, KERNEL, FILTER)


def test_lam_below_rounding_is_refused(windows):
    with pytest.raises(ValueError, match="lost in the rounding"):
        theory.field_bound(windows, KERNEL, sfl.Tikhonov(1e-20), derivative=1.0)


def test_smooth_inputs_need_their_bias_stated():
    data = sfl.Trajectories(DATA.ts, DATA.xs, np.sin(DATA.ts), input_mode="smooth")
    with pytest.raises(ValueError, match="`defect=`"):
        theory.flow_bound(data, KERNEL, FILTER)
    with pytest.raises(ValueError, match="Pass `derivative=`"):
        theory.truncation(sfl.make_windows(data, sfl.AdamsBashforth(1)), lambda x, u: u * x)
    bound = theory.flow_bound(data, KERNEL, FILTER, defect=0.01)
    assert bound.bias == pytest.approx(0.01 * np.sqrt(2 * bound.constants["theta"]), rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 0.25}, "r ≥ 1/2"),
        ({"r": 1.0}, "without its `radius`"),
        ({"radius": -1.0}, "`radius` must be"),
        ({"confidence": 1.0}, "between 0 and 1"),
        ({"derivative": np.nan}, "`derivative` must be"),
    ],
)
def test_bad_constants_are_refused(windows, options, message):
    with pytest.raises(ValueError, match=message):
        theory.field_bound(windows, KERNEL, FILTER, **{"derivative": 1.0} | options)
