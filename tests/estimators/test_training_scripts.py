"""Situations in which a training script would go wrong without a word."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sfl_jax as sfl
from tests import truth

TS, XS = truth.runs(noise=0.01)
X = np.array([0.5, 0.3])


def windows_of(xs, ts=TS):
    return sfl.make_windows(sfl.Trajectories(ts, xs))


def test_a_failed_member_leaves_the_shared_gradient_alone():
    def loss(shared, xs):
        lengthscale, scale, pull, x = shared
        windows, kernel = windows_of(scale * jnp.nan_to_num(xs) + 0 * xs), sfl.RBF(lengthscale)
        options = {"noise": sfl.Noise(0.02, 0.01), "known": lambda x: -pull * jnp.sqrt(9 + x)}
        field = sfl.solve(windows, kernel, **options)
        total = field(x).sum() + sfl.neg_log_evidence(windows, kernel, **options)
        return jnp.where(field.ok, total + jnp.sum(sfl.residual(windows, field) ** 2), 0)

    gradient = jax.jit(jax.grad(lambda *a: jax.vmap(loss, (None, 0))(*a).sum()))
    shared = 1.5, 1.0, 0.1, X
    twice = gradient(shared, np.stack([XS, XS]))
    # Without any sample, and with samples at which `known` is NaN.
    for broken in (XS * np.nan, XS - 100):
        for got, both in zip(gradient(shared, np.stack([XS, broken])), twice, strict=True):
            np.testing.assert_allclose(got, both / 2, rtol=1e-9)
            assert np.all(got != 0)


def test_grad_without_jit_reaches_what_known_closes_over():
    windows = windows_of(XS)

    def rate(pull):
        return sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(0.1), known=lambda x: -pull * x)(X).sum()

    # The rate is affine in `pull`.
    np.testing.assert_allclose(jax.grad(rate)(0.5), rate(1.0) - rate(0.0), rtol=1e-9)


@pytest.mark.parametrize("solver", [sfl.Exact(), sfl.LowRank(12)], ids=["exact", "low rank"])
def test_samples_follow_weights_that_were_trained_further(solver):
    field = sfl.solve(windows_of(XS), sfl.RBF(1.5), noise=sfl.Noise(0.02, 0.01), solver=solver)
    trained = eqx.tree_at(lambda f: f.expansion.coefficients, field, replace_fn=lambda c: 2 * c)
    x, keys = XS[0, 5], jax.random.split(jax.random.key(0), 200)
    draws = np.asarray(jax.jit(jax.vmap(lambda key: trained.sample(key)(x)))(keys))
    spread = np.asarray(trained.std(x))
    assert np.all(np.abs(trained(x) - field(x)) > 3 * spread)
    assert np.all(np.abs(draws.mean(axis=0) - trained(x)) < spread / 4)
    np.testing.assert_allclose(draws.std(axis=0), spread, rtol=0.2)


def test_every_product_asks_for_full_precision():
    field = sfl.solve(windows_of(XS), sfl.RBF() + sfl.Polynomial(2), sfl.Tikhonov(1e-3)).narrowed()

    def everything(x):
        points = sfl.Points(jnp.stack([x, -x]), jnp.ones((2, 1), x.dtype))
        kernels = sfl.Polynomial(2), sfl.Projected(sfl.ControlAffine(sfl.Terms(1)), np.eye(2))
        grams = jax.grad(lambda p: sum(k.gram(p, p).sum() for k in kernels))(points)
        rollout = jax.grad(lambda x: field.simulate(x, TS[0], dt=0.5).xs.sum())(x)
        return jax.jacfwd(field)(x), jax.hessian(field)(x), grams, rollout

    with jax.enable_x64(False):
        traced = jax.jit(everything).trace(X.astype(np.float32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 10 and all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("exchange", [[[0, 1], [-1, 0]], lambda x: jnp.array([[0, 1.0], [-1, 0]])])
def test_solve_invents_no_damping_but_descent_finds_it(exchange):
    ts = np.linspace(0, 6, 32)
    xs = truth.flow(truth.pendulum, [2.0, 0], ts)
    windows, noise = windows_of(xs, ts), sfl.Noise(0.01, 0.01)
    kernel = sfl.PortHamiltonian(exchange)
    field = sfl.solve(windows, kernel, noise=noise)
    slope = jax.jit(jax.grad(field.energy))(xs[5])
    assert np.dot(slope, field(xs[5])) == pytest.approx(0, abs=1e-9)
    gradient = eqx.filter_grad(lambda k: sfl.neg_log_evidence(windows, k, noise))(kernel)
    assert np.ravel(gradient.drift.coupling.R.log_diagonal)[-1] < -0.1


def test_the_best_of_a_path_is_near_the_best_without_a_noise_level():
    ts, lams = np.linspace(0, 8, 400), np.geomspace(1e-9, 1e-1, 17)
    clean = np.stack([truth.flow(truth.pendulum, start, ts) for start in ([2.0, 0], [0, 1.0])])
    xs = clean + 0.02 * np.random.default_rng(0).standard_normal(clean.shape)
    options = {"solver": sfl.LowRank(40)}
    path = sfl.solve_path(windows_of(xs, ts), sfl.RBF(2.0), sfl.Tikhonov(lams), **options)
    errors = [truth.relative_error(field(clean), truth.pendulum(clean)) for field in path]
    assert truth.relative_error(path.best()(clean), truth.pendulum(clean)) < 1.3 * min(errors)
    assert errors[np.argmin(path.gcv)] > 2 * min(errors)


def test_the_limit_lift_fails_on_one_step_size_under_jit():
    ts = np.linspace(0, 3, 16)
    data = sfl.Trajectories(ts, truth.flow(truth.pendulum, [1.0, 0], ts))
    field = jax.jit(lambda d: sfl.solve_flow(d, sfl.RBF(), sfl.Tikhonov(1e-6)).lift("limit"))(data)
    assert not field.ok and "one step size" in field.message


def test_every_filter_is_tuned_by_gradient_about_as_well_as_tikhonov():
    noisy, other = (truth.runs(count=4, samples=24, noise=0.03, seed=k) for k in (0, 1))
    windows, validation = (windows_of(xs, ts) for ts, xs in (noisy, other))
    clean, optimiser = truth.runs(count=4, samples=24)[1], optax.adam(0.2)

    def solved(filter):
        return sfl.solve(windows, sfl.RBF(2.0), filter, solver=sfl.LowRank(32))

    def step(state, _):
        loss = lambda filter: jnp.mean(sfl.residual(validation, solved(filter)) ** 2)  # noqa: E731
        gradient = jax.grad(loss)(state[0])
        with jax.numpy_dtype_promotion("standard"):  # Optax raises floats to integer powers.
            update, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], update), moments), None

    @jax.jit
    def tuned(filter):
        return solved(jax.lax.scan(step, (filter, optimiser.init(filter)), length=150)[0][0])(clean)

    starts = sfl.Tikhonov(0.1), sfl.Landweber(5), sfl.SpectralCutoff(0.1, softness=0.25)
    ridge, *others = (truth.relative_error(tuned(f), truth.pendulum(clean)) for f in starts)
    assert ridge < 0.1 and max(others) < 1.5 * ridge
