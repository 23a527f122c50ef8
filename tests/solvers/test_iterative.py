"""The matrix-free solver against dense algebra and finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._solvers.matrix_free import ImplicitGram
from tests import truth
from tests.estimators.test_transforms import assert_gradient_matches_differences
from tests.solvers.test_against_dense import QUERIES, all_filters, windows_of

# So low a rank that the answers come from the iteration, and not from the preconditioner.
SOLVER = sfl.Iterative(rank=4)
NOISE = sfl.Noise([0.1, 0.15], 0.2)


def beside_exact(fn, solver=SOLVER):
    return jax.tree.map(np.asarray, jax.jit(lambda: (fn(solver), fn(sfl.Exact())))())


@pytest.mark.parametrize("index", [0, 1, 2, 4, 5], ids=lambda k: type(all_filters()[k]).__name__)
def test_each_filter_against_an_eigendecomposition(index, dtype):
    windows, filter = windows_of(dtype), all_filters()[index]
    a, b, nodes = truth.dense_operators(windows)
    values, vectors = np.linalg.eigh(b @ truth.rbf(nodes, nodes, 0.7) @ b.T / len(a))
    inverse = vectors * np.asarray(filter(np.maximum(values, 0), values[-1])) @ vectors.T
    expected = truth.rbf(QUERIES, nodes, 0.7) @ b.T @ inverse @ a @ nodes / len(a)
    rates = sfl.solve(windows, sfl.RBF(0.7), filter, solver=SOLVER)(QUERIES)
    assert rates.dtype == dtype
    assert truth.relative_error(rates, expected) < truth.tolerance(dtype, 1e-8, 2e-3)


def divergence(f, x):
    return jnp.trace(jax.jacfwd(f)(x)) + 0.15


@pytest.mark.parametrize(
    "kernel, penalty",
    [
        (sfl.RBF(), None),
        (sfl.Matern(variance=[1, 3]), None),
        (sfl.Projected(sfl.RBF(), [[1, 0], [0.5, 2]]), None),
        (sfl.RBF(), sfl.Penalty(divergence, points=5)),
    ],
    ids=["scalar", "diagonal", "matrix", "penalty"],
)
def test_posterior_and_objectives_agree_with_the_exact_solver(kernel, penalty):
    windows = windows_of()

    def results(solver):
        options = {"noise": NOISE, "penalty": penalty, "solver": solver}
        field = sfl.solve(windows, kernel, **options)
        drawn = field.sample(jax.random.key(0))(QUERIES)
        scores = (
            sfl.neg_log_evidence(windows, kernel, **options),
            sfl.gcv(windows, kernel, **options),
        )
        return jnp.stack([field(QUERIES), field.std(QUERIES), drawn]), *scores

    (fields, evidence, gcv), exact = beside_exact(results, sfl.Iterative(rank=12))
    np.testing.assert_allclose(fields, exact[0], atol=1e-6)
    # Their traces are estimates.
    assert evidence == pytest.approx(exact[1], abs=0.5) and gcv == pytest.approx(exact[2], rel=0.02)


def test_the_estimated_traces_are_unbiased_where_the_preconditioner_misses_most():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(1, 400, 60)) * 0.9 ** np.arange(60)
    values = np.linalg.eigvalsh(root[0].T @ root[0])
    matrix = ImplicitGram(lambda v: root @ (root.mT @ v), jnp.asarray(root[..., :5]), 1e-10, 200)
    # Sixteen probes leave about 3% of each, and the five leading columns alone miss three quarters.
    assert matrix.log_determinant(1.0) == pytest.approx(np.log1p(values).sum(), rel=0.1)
    freedom = matrix.freedom(sfl.Tikhonov(1.0), 400)
    assert freedom == pytest.approx(np.sum(values / (values + 1)), rel=0.1)


@pytest.mark.parametrize("index", [1, 2, 5], ids=["iterated", "flow", "nu"])
def test_gradients_in_the_kernel_filter_noise_and_data(index):
    ts, xs = truth.runs(noise=0.02)

    def loss(kernel, filter, noise, xs):
        windows = sfl.make_windows(sfl.Trajectories(ts, xs))
        value = sfl.solve(windows, kernel, filter, noise=noise, solver=SOLVER)(QUERIES).sum()
        if index == 1:
            value += sfl.neg_log_evidence(windows, kernel, noise, solver=SOLVER)
        return value

    assert_gradient_matches_differences(loss, (sfl.RBF(), all_filters()[index], NOISE, xs), 1e-5)


def test_too_few_steps_give_a_status_and_pass_no_gradient_on():
    windows, solver = windows_of(), sfl.Iterative(rank=2, max_steps=2)

    def solved(lengthscale):
        field = sfl.solve(windows, sfl.RBF(lengthscale), sfl.Tikhonov(1e-6), solver=solver)
        return field.expansion.coefficients.sum(), field

    gradient, field = jax.jit(jax.grad(solved, has_aux=True))(1.0)
    assert not field.ok and "did not converge" in field.message and gradient == 0
    with pytest.raises(RuntimeError, match="did not converge"):
        solved(1.0)


def test_it_stores_no_gram_matrix():
    ts = 0.05 * np.arange(40_000)
    windows = eqx.filter_eval_shape(
        lambda xs: sfl.make_windows(sfl.Trajectories(ts, xs)), np.zeros((len(ts), 2))
    )

    def loss(lengthscale, windows):
        field = sfl.solve(windows, sfl.RBF(lengthscale), sfl.Tikhonov(1e-3), solver=SOLVER)
        return field(QUERIES).sum()

    memory = jax.jit(jax.grad(loss)).lower(1.0, windows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * len(ts) ** 2 / 100


def test_refinement_and_saving(tmp_path):
    data = sfl.Trajectories(*truth.runs(noise=0.02))
    start = sfl.solve(sfl.make_windows(data), sfl.RBF(2.0), noise=sfl.Noise(0.02, 0.01))
    field = sfl.refine(data, start, solver=sfl.Iterative(rank=16), nodes_per_sample=1)
    np.testing.assert_allclose(
        field(QUERIES), sfl.refine(data, start, nodes_per_sample=1)(QUERIES), atol=1e-6
    )
    sfl.save(tmp_path / "model.sfl", field)
    assert eqx.tree_equal(sfl.load(tmp_path / "model.sfl"), field)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda w: sfl.solve(w, sfl.RBF(), sfl.SpectralCutoff(0.1), solver=SOLVER), "has a jump"),
        (lambda w: sfl.solve_path(w, sfl.RBF(), sfl.Tikhonov(0.1), solver=SOLVER), "eigendecomp"),
        (lambda w: sfl.Iterative(rank=0), "`rank` must"),
        (lambda w: sfl.Iterative(tolerance=2.0), "`tolerance` must"),
    ],
)
def test_what_products_cannot_do_is_refused_by_name(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(windows_of())
