"""jit, vmap, grad and jvp through the pure core."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth

TS, XS = truth.runs(noise=0.02)
US = np.random.default_rng(0).normal(size=(*TS.shape, 1))
QUERY = np.array([0.3, -0.2])
FILTERS = {
    "tikhonov": lambda: sfl.Tikhonov(0.02),
    "iterated": lambda: sfl.IteratedTikhonov(0.02, 3),
    "flow": lambda: sfl.GradientFlow(0.02),
    "cutoff": lambda: sfl.SpectralCutoff(0.02),
    "soft cutoff": lambda: sfl.SpectralCutoff(0.02, softness=0.25),
    "landweber": lambda: sfl.Landweber(20.5),
    "nu": lambda: sfl.NuMethod(6, 1.5),
}


def assert_gradient_matches_differences(loss, arguments, rtol=1e-6, step=1e-4):
    """Along a random direction in each leaf."""
    arguments, fixed = eqx.partition(arguments, sfl.trainable(arguments))
    leaves, structure = jax.tree.flatten(jax.device_get(arguments))
    both = jax.jit(
        jax.value_and_grad(lambda ls: loss(*eqx.combine(structure.unflatten(ls), fixed)))
    )
    _, gradient = both(leaves)
    rng = np.random.default_rng(0)
    for k, leaf in enumerate(leaves):
        direction = rng.uniform(-0.2, 0.2, leaf.shape)

        def along(size, k=k, moved=leaf, direction=direction):
            return float(
                both([*leaves[:k], np.asarray(moved + size * direction), *leaves[k + 1 :]])[0]
            )

        expected = truth.central_difference(along, step)
        assert np.vdot(gradient[k], direction) == pytest.approx(expected, rel=rtol, abs=1e-9), k


@pytest.mark.parametrize(
    "name, solver",
    [(name, sfl.Exact()) for name in FILTERS]
    + [(name, sfl.LowRank(12)) for name in ("iterated", "nu")],
)
def test_gradients_of_solve_and_gcv(name, solver):
    def loss(kernel, filter, ts, xs, us):
        windows = sfl.make_windows(
            sfl.Trajectories(ts, xs, us, input_mode="smooth"), sfl.AdamsMoulton(2)
        )
        field = sfl.solve(windows, kernel, filter, solver=solver)
        return field(QUERY, 0.5).sum() + sfl.gcv(windows, kernel, filter, solver=solver)

    kernel = sfl.ControlAffine(sfl.Matern([1.0, 1.5]), sfl.RBF())
    assert_gradient_matches_differences(loss, (kernel, FILTERS[name](), TS, XS, US))


@pytest.mark.parametrize("solver", [sfl.Exact(), sfl.LowRank(12)])
def test_gradients_through_whitening_with_held_inputs(solver):
    def loss(kernel, noise, ts, xs, us):
        windows = sfl.make_windows(
            sfl.Trajectories(ts, xs, us, input_mode="held"), sfl.AdamsMoulton(1)
        )
        field = sfl.solve(windows, kernel, noise=noise, solver=solver)
        return field(QUERY, 0.5).sum() + sfl.neg_log_evidence(windows, kernel, noise, solver=solver)

    arguments = (sfl.RBF(variance=[1.0, 2.0]), sfl.Noise([0.05, 0.1], 0.1, 0.02), TS, XS, US)
    assert_gradient_matches_differences(loss, arguments)


@pytest.mark.parametrize("name", ["flow", "cutoff", "landweber", "nu"])
def test_gradients_with_repeated_eigenvalues(name):
    # Copies of one run, too far apart to interact, repeat every eigenvalue.
    xs = XS[:1, :8] + np.array([0, 50.0])[:, None, None]

    def loss(kernel, filter, shift):
        data = sfl.Trajectories(TS[0, :8], xs + jnp.stack([shift, shift]))
        return sfl.solve(sfl.make_windows(data, sfl.AdamsMoulton(1)), kernel, filter)(QUERY).sum()

    assert_gradient_matches_differences(loss, (sfl.RBF(), FILTERS[name](), np.zeros((8, 2))))


def prediction(lengthscale, xs, filter, solver):
    windows = sfl.make_windows(sfl.Trajectories(TS, xs))
    noise = sfl.Noise([0.1, 0.2], 0.1)
    return sfl.solve(windows, sfl.RBF(lengthscale), filter, noise=noise, solver=solver)(QUERY).sum()


@pytest.mark.parametrize("name, solver", [("tikhonov", sfl.LowRank(12)), ("flow", sfl.Exact())])
def test_forward_mode_and_vmap_agree_with_reverse_mode(name, solver, dtype):
    def fn(lengthscale):
        return prediction(lengthscale, XS.astype(dtype), FILTERS[name](), solver)

    lengthscales = np.array([0.8, 1.0, 1.3], dtype)
    values, reverse = jax.jit(jax.vmap(jax.value_and_grad(fn)))(lengthscales)
    value, forward = jax.jit(lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),)))(lengthscales[2])
    close = {"rtol": truth.tolerance(dtype, 1e-8, 2e-2)}
    np.testing.assert_allclose([value, forward], [values[2], reverse[2]], **close)


def test_second_derivatives_are_right_or_refused():
    slope = jax.grad(lambda x: prediction(x, XS, sfl.Tikhonov(0.02), sfl.Exact()))
    both = jax.jit(jax.value_and_grad(slope))
    expected = truth.central_difference(lambda step: float(both(1.0 + step)[0]))
    assert both(1.0)[1] == pytest.approx(expected, rel=1e-6)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(
            jax.hessian(lambda x: prediction(x, XS, sfl.GradientFlow(0.02), sfl.Exact())), 1.0
        )


def test_batched_gradients_do_not_deadlock(on_cpu):
    # The size at which independent batched LAPACK calls hang JAX 0.10 on two cores.
    ts, xs = truth.runs(samples=64, noise=0.02)
    windows = sfl.make_windows(sfl.Trajectories(ts, xs))

    def loss(lengthscale):
        kernel, noise = sfl.RBF(lengthscale), sfl.Noise(0.02, 0.01)
        return sfl.neg_log_evidence(windows, kernel, noise) + sfl.gcv(windows, kernel, noise=noise)

    batched = jax.jit(jax.vmap(jax.grad(loss))).lower(np.linspace(1, 2, 8))
    shapes = re.findall(r"custom_call @lapack.*?: \(tensor<([\dx]+)f64", batched.as_text())
    assert shapes and all(shape.count("x") == 2 for shape in shapes)
    assert np.isfinite(batched.compile()(np.linspace(1, 2, 8))).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_training_step_lowers_for_accelerators_at_full_precision(platform):
    def loss(lengthscale, xs):
        return prediction(lengthscale, xs, sfl.Tikhonov(0.02), sfl.Exact()) + prediction(
            lengthscale, xs, sfl.GradientFlow(0.02), sfl.LowRank(12)
        )

    with jax.enable_x64(False):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(1.0, XS.astype(np.float32))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 20 and all("HIGHEST" in product for product in products)
    assert "callback" not in text and "f64" not in text


def test_float32_data_stays_float32_with_x64_on():
    fn = lambda xs: prediction(1.0, xs, sfl.NuMethod(5), sfl.LowRank(12))  # noqa: E731
    windows = sfl.make_windows(sfl.Trajectories(TS, XS.astype(np.float32)))
    field = eqx.filter_eval_shape(sfl.solve, windows, sfl.RBF(), noise=sfl.Noise(0.1))
    assert field.expansion.coefficients.dtype == np.float32
    assert jax.eval_shape(jax.grad(fn), XS.astype(np.float32)).dtype == np.float32
