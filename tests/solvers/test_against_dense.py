"""Both solvers against dense NumPy algebra."""

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.stats import multivariate_normal

import sfl_jax as sfl
from sfl_jax._numerics.linalg import PositiveDefinite
from sfl_jax._solvers import SEGMENT_ROWS
from tests import truth

QUERIES = np.random.default_rng(0).uniform(-1, 1, (7, 2))
SOLVERS = pytest.mark.parametrize(
    "solver", [sfl.Exact(), sfl.LowRank(48)], ids=["exact", "low_rank"]
)


def windows_of(dtype=float, **options):
    ts, xs = truth.runs(noise=0.02, **options)
    return sfl.make_windows(sfl.Trajectories(ts, xs.astype(dtype)))


def all_filters(lam=0.02):
    return [
        sfl.Tikhonov(lam),
        sfl.IteratedTikhonov(lam, 3),
        sfl.GradientFlow(lam),
        sfl.SpectralCutoff(lam),
        sfl.Landweber(20),
        sfl.NuMethod(6, 1.5),
    ]


@SOLVERS
def test_every_filter_and_its_gcv(solver, dtype):
    windows, kernel, noise = windows_of(dtype), sfl.RBF(1.2), sfl.Noise(0.1, 0.2)
    a, b, nodes = truth.dense_operators(windows)
    steps, count = np.asarray(windows.steps)[np.asarray(windows.valid)], len(a)
    whiten = np.linalg.inv(np.linalg.cholesky(0.01 * a @ a.T + np.diag(0.04 / steps)))
    design, labels = whiten @ b, whiten @ a @ nodes
    values, vectors = np.linalg.eigh(design @ truth.rbf(nodes, nodes, 1.2) @ design.T / count)
    values, filters = np.maximum(values, 0), all_filters()

    @jax.jit
    def computed(windows):
        options = {"noise": noise, "solver": solver}
        path = sfl.solve_path(windows, kernel, filters, **options)
        rational = [
            (
                sfl.solve(windows, kernel, f, **options)(QUERIES),
                sfl.gcv(windows, kernel, f, **options),
            )
            for f in filters[:2]
        ]
        along = jax.vmap(lambda k: path[k](QUERIES))(np.arange(6))
        return [*zip(along, path.gcv, strict=True), *rational], [
            f(values, values[-1]) for f in filters
        ]

    results, gains = computed(windows)
    for (rates, score), gain in zip(results, gains + gains[:2], strict=True):
        inverse = vectors * np.asarray(gain) @ vectors.T
        expected = truth.rbf(QUERIES, nodes, 1.2) @ design.T @ inverse @ labels / count
        assert rates.dtype == dtype
        assert truth.relative_error(rates, expected) < truth.tolerance(dtype, 1e-8, 2e-3)
        hat = vectors * (values * np.asarray(gain)) @ vectors.T
        expected = np.mean((labels - hat @ labels) ** 2) / (1 - np.trace(hat) / count) ** 2
        assert score == pytest.approx(expected, rel=truth.tolerance(dtype, 1e-7, 1e-2))


@SOLVERS
@pytest.mark.parametrize("kind", ["scalar", "diagonal", "matrix"])
def test_posterior_mean_and_evidence(solver, kind, dtype):
    windows = windows_of(dtype)
    kernel, outputs = {
        "scalar": (sfl.RBF(), np.eye(2)),
        "diagonal": (sfl.RBF(variance=[1, 3]), np.diag([1, 3])),
        "matrix": (sfl.Projected(sfl.RBF(), [[1, 0], [0.5, 2]]), np.array([[1, 0.5], [0.5, 4.25]])),
    }[kind]
    levels = np.array([0.05, 0.08])
    noise = sfl.Noise(levels, 0.1, stiffness=2.0)
    a, b, nodes = truth.dense_operators(windows)
    steps = np.asarray(windows.steps)[np.asarray(windows.valid)]
    covariance = np.kron(b @ truth.rbf(nodes, nodes) @ b.T, outputs)
    covariance += np.kron(a @ a.T + 4 * b @ b.T, np.diag(levels**2)) + np.diag(
        0.01 / steps.repeat(2)
    )
    labels = (a @ nodes + b @ nodes).ravel()
    mean = np.kron(truth.rbf(QUERIES, nodes) @ b.T, outputs) @ np.linalg.solve(covariance, labels)

    options = {"known": lambda x, u: -x, "noise": noise, "solver": solver}
    rates, score = jax.jit(
        lambda w: (
            sfl.solve(w, kernel, **options)(QUERIES),
            sfl.neg_log_evidence(w, kernel, **options),
        )
    )(windows)
    expected = mean.reshape(-1, 2) - QUERIES
    assert truth.relative_error(rates, expected) < truth.tolerance(dtype, 1e-8, 2e-3)
    expected = -multivariate_normal(cov=covariance).logpdf(labels)
    assert score == pytest.approx(expected, abs=truth.tolerance(dtype, 1e-7, 0.05))


def test_exact_gram_in_several_tiles():
    windows = windows_of(count=3, samples=100, duration=10.0)
    a, b, nodes = truth.dense_operators(windows)
    gram, valid = b @ truth.rbf(nodes, nodes) @ b.T, np.asarray(windows.valid)
    np.testing.assert_allclose(
        np.asarray(sfl.gram(windows, sfl.RBF()))[valid][:, valid], gram, atol=1e-13
    )
    covariance = gram + 0.02**2 * a @ a.T
    expected = -multivariate_normal(cov=covariance).logpdf((a @ nodes).T).sum()
    assert sfl.neg_log_evidence(windows, sfl.RBF(), sfl.Noise(0.02)) == pytest.approx(expected)


def test_large_factorisations_match_numpy(dtype):
    z = np.random.default_rng(0).normal(size=(600, 2))
    matrix = truth.rbf(z, z) + np.eye(600)

    @jax.jit
    def computed(matrix):
        system = PositiveDefinite.factorise(matrix[None])
        return system.factor[0], system.inverse()[0]

    expected = np.linalg.cholesky(matrix), np.linalg.inv(matrix)
    for actual, true in zip(computed(matrix.astype(dtype)), expected, strict=True):
        assert truth.relative_error(actual, true) < truth.tolerance(dtype, 1e-12, 1e-4)


def test_streaming_is_exact_when_segments_end_with_their_runs(dtype):
    windows = windows_of(dtype, count=3, samples=SEGMENT_ROWS // 2, duration=100.0)
    a, b, nodes = truth.dense_operators(windows)
    a, b = sparse.csr_array(a), sparse.csr_array(b)
    steps = np.asarray(windows.steps)[np.asarray(windows.valid)]
    noise = splu((0.02**2 * a @ a.T + sparse.diags_array(0.01**2 / steps)).tocsc())
    design, labels = b @ np.column_stack([np.ones(len(nodes)), nodes]), a @ nodes
    precision = design.T @ noise.solve(design) + np.eye(3)
    weights = np.linalg.solve(precision, design.T @ noise.solve(labels))
    squares = np.sum(labels * noise.solve(labels - design @ weights))
    logdet = np.log(np.abs(noise.U.diagonal())).sum() + np.linalg.slogdet(precision)[1]
    evidence = squares / 2 + logdet + len(labels) * np.log(2 * np.pi)

    kernel, levels = sfl.Polynomial(1), sfl.Noise(0.02, 0.01)
    field = sfl.solve(windows, kernel, noise=levels)
    expected = weights[0] + QUERIES @ weights[1:]
    assert truth.relative_error(field(QUERIES), expected) < truth.tolerance(dtype, 1e-8, 1e-3)
    score = sfl.neg_log_evidence(windows, kernel, levels)
    assert score == pytest.approx(evidence, rel=truth.tolerance(dtype, 1e-9, 5e-3))


def test_cutting_the_noise_between_segments_costs_little():
    ts = 0.05 * np.arange(3 * SEGMENT_ROWS)
    errors = []
    for seed in range(4):
        xs = np.stack([np.sin(ts), np.cos(ts)], axis=1)
        xs += 0.02 * np.random.default_rng(seed).standard_normal(xs.shape)
        windows = sfl.make_windows(sfl.Trajectories(ts, xs))
        field = sfl.solve(windows, sfl.Polynomial(1), noise=sfl.Noise(0.02, stiffness=1.0))
        errors.append(truth.relative_error(field(QUERIES), QUERIES[:, ::-1] * [1, -1]))
    # Regressing on noisy states biases the rate by the noise's share of their variance.
    assert np.mean(errors) < 2 * 0.02**2 / 0.5


def test_control_affine_separates_drift_and_gain(dtype):
    system = sfl.reference.harvested_lotka_volterra
    data = system.sample(jax.random.key(0), runs=6, samples=48)
    field = sfl.solve(
        sfl.make_windows(data), sfl.ControlAffine(sfl.Polynomial(2)), sfl.Tikhonov(1e-6)
    )
    x = np.asarray(data.xs)[:, 7]
    assert truth.relative_error(field.drift(x), system(x, 0.0)) < 0.02
    assert truth.relative_error(field.input_matrix(x)[..., 0], x * [0, -1]) < 0.02


def test_a_failed_factorisation_is_never_a_result(dtype):
    windows = windows_of(dtype)

    def solved(variance):
        kernel = sfl.RBF(variance=variance)
        return sfl.solve(windows, kernel, noise=sfl.Noise(0.1)), sfl.neg_log_evidence(
            windows, kernel, sfl.Noise(0.1)
        )

    field, score = jax.jit(solved)(np.nan)
    assert not field.ok and score == np.inf
    with pytest.raises(RuntimeError, match="factorisation failed"):
        field(QUERIES)
    with pytest.raises(RuntimeError, match="factorisation failed"):
        sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(1e-3), known=lambda x: x / 0)


@pytest.mark.parametrize(
    "solver, remedy", [(sfl.Exact(), r"LowRank\(512"), (sfl.LowRank(10**6), "lower rank")]
)
def test_a_problem_that_cannot_fit_is_refused_before_allocating(solver, remedy):
    def solved(ts):
        windows = sfl.make_windows(sfl.Trajectories(ts, ts))
        return sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(1e-6), solver=solver)

    with pytest.raises(MemoryError, match=remedy):
        jax.eval_shape(solved, jax.ShapeDtypeStruct((10**6,), float))


def test_a_ridge_below_rounding_still_gives_a_field(dtype):
    ts, xs = truth.runs(count=3, samples=100, duration=10.0)
    windows = sfl.make_windows(sfl.Trajectories(ts, xs.astype(dtype)))
    field = sfl.solve(windows, sfl.RBF(2.0), sfl.Tikhonov(1e-30))
    assert truth.relative_error(field(xs), truth.pendulum(xs)) < 0.01


@pytest.mark.parametrize(
    "call, error, cause",
    [
        (lambda w: sfl.solve(w, sfl.RBF()), ValueError, "needs `noise=`"),
        (lambda w: sfl.solve(w, sfl.RBF(), 1e-6), TypeError, "`filter` must be"),
        (lambda w: sfl.solve(w, sfl.RBF(), sfl.Tikhonov([1, 2])), ValueError, "solve_path"),
        (
            lambda w: sfl.solve(w, sfl.RBF(variance=[1, 2, 3]), sfl.Tikhonov(1)),
            ValueError,
            "3 outputs",
        ),
        (lambda w: sfl.solve(w, sfl.RBF(), noise=sfl.Noise([1, 2, 3])), ValueError, "3 levels"),
        (
            lambda w: sfl.solve(w, sfl.RBF(), sfl.Tikhonov(1), known=lambda x: x[0]),
            ValueError,
            "one rate per state",
        ),
        (lambda w: sfl.solve(w.labels, sfl.RBF(), sfl.Tikhonov(1)), TypeError, "make_windows"),
        (lambda w: sfl.Noise(0.0), ValueError, "must be positive"),
    ],
)
def test_bad_arguments_are_named(call, error, cause, unchecked):
    with pytest.raises(error, match=cause):
        call(windows_of())
