"""Flow-space regression, against the matrix exponential of a driven oscillator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import sfl_jax as sfl

# The last row and column carry a held input.
GENERATOR = np.array([[-0.1, 1.0, 0.0], [-1.0, -0.3, 0.5], [0.0, 0.0, 0.0]])
KERNEL, FILTER = sfl.Polynomial(1), sfl.Tikhonov(1e-12)
RNG = np.random.default_rng(1)
X, U = RNG.uniform(-1, 1, (5, 2)), RNG.uniform(-1, 1, (5, 1))
RATES = np.hstack([X, U]) @ GENERATOR[:2].T


def advance(x, h, u):
    return (expm(np.multiply.outer(h, GENERATOR)) @ np.hstack([x, u])[..., None])[:, :2, 0]


def record(step=0.2, spread=0.6, mode="held"):
    rng = np.random.default_rng(0)
    steps = step * rng.uniform(1 - spread, 1, (4, 11))
    us, xs = rng.uniform(-1, 1, (4, 12, 1)) * (mode is not None), [rng.uniform(-1, 1, (4, 2))]
    for k in range(11):
        xs.append(advance(xs[-1], steps[:, k], us[:, k]))
    ts = np.pad(np.cumsum(steps, axis=1), ((0, 0), (1, 0)))
    return sfl.Trajectories(ts, np.stack(xs, axis=1), us if mode else None, input_mode=mode)


@pytest.fixture(scope="module")
def flow():
    return sfl.solve_flow(record(), KERNEL, FILTER)


def test_flow_matches_the_matrix_exponential(flow):
    h = np.linspace(0.09, 0.19, 5)
    np.testing.assert_allclose(flow(X, h, U), advance(X, h, U), atol=3e-6)
    np.testing.assert_array_equal(flow(X, np.zeros(5), U), X)


@pytest.mark.parametrize(("method", "tolerance"), [("windows", 1e-4), ("limit", 5e-4)])
def test_lifts_are_ordinary_fields(flow, method, tolerance):
    field = flow.lift(method)
    assert isinstance(field, sfl.Field) and isinstance(field.kernel, sfl.Polynomial)
    assert (field.input_mode, field.input_names) == ("held", ("u0",))
    np.testing.assert_allclose(field(X, U), RATES, atol=tolerance)


def test_uniform_grid_lifts_at_fourth_order_and_refuses_the_limit():
    flows = [sfl.solve_flow(record(step, spread=0), KERNEL, FILTER) for step in (0.2, 0.1)]
    coarse, fine = (np.abs(np.asarray(flow.lift()(X, U)) - RATES).max() for flow in flows)
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.3)
    with pytest.raises(ValueError, match="one step size"):
        flows[0].lift("limit")


def test_matches_a_dense_regression_on_state_input_step_and_ratios():
    data, lam = record(mode="smooth"), 1e-3
    flow = sfl.solve_flow(data, sfl.RBF(2.0), sfl.GradientFlow(lam), ratios=2)
    steps = np.diff(data.ts)
    logs = np.pad(np.diff(np.log(steps)), ((0, 0), (2, 0)))
    columns = (
        data.xs[:, :-1],
        (data.us[:, 1:] + data.us[:, :-1]) / 2,
        steps,
        logs[:, :-1],
        logs[:, 1:],
    )
    rows = np.dstack(columns).reshape(44, 6)

    def gram(a):
        gaps = (a[:, None] - rows) ** 2 @ [1 / 4, 1 / 4, 1 / 4, 0, 1, 1]
        timing = np.outer(a[:, 3] - steps.mean(), rows[:, 3] - steps.mean()) / steps.max() ** 2
        return np.exp(-gaps / 2) * (1 + timing) ** 2

    values, vectors = np.linalg.eigh(gram(rows) / 44)
    labels = (np.diff(data.xs, axis=1) / steps[..., None]).reshape(44, 2)
    weights = vectors * (-np.expm1(-values / lam) / values) @ vectors.T @ labels / 44
    queries = np.hstack([X, U, np.tile([0.15, np.log(0.8), np.log(1.3)], (5, 1))])
    expected = X + 0.15 * gram(queries) @ weights
    np.testing.assert_allclose(flow(X, 0.15, U, ratios=[0.8, 1.3]), expected, atol=1e-10)


def test_limit_lift_of_a_low_rank_flow_with_coupled_outputs():
    kernel = sfl.Projected(sfl.RBF(3.0), [[1.0, 0.5], [0.0, 1.0]])
    flow = sfl.solve_flow(record(mode=None), kernel, sfl.Tikhonov(1e-8), solver=sfl.LowRank(24))
    slope = (np.asarray(flow(X, 1e-6)) - X) / 1e-6
    np.testing.assert_allclose(flow.lift("limit")(X), slope, atol=1e-5)
    np.testing.assert_allclose(slope, X @ GENERATOR[:2, :2].T, atol=0.1)


def test_jit_vmap_and_grad_match_finite_differences(dtype):
    data = record(mode=None)
    ts, xs, x = (z.astype(dtype) for z in (data.ts, data.xs, X))
    tilt = np.random.default_rng(2).standard_normal(xs.shape).astype(dtype) / 20

    def loss(shift):
        data = sfl.Trajectories(ts * (1 + shift[0]), xs + shift[1] * tilt)
        flow = sfl.solve_flow(data, sfl.RBF(jnp.exp(shift[2])), sfl.Tikhonov(1e-2 + shift[3] / 50))
        return jnp.sum((flow(x, 0.15) - x) ** 2)

    gap = 1e-5 if dtype == np.float64 else 2e-2
    shifts = gap * np.vstack([np.zeros(4), np.eye(4), -np.eye(4)]).astype(dtype)
    values, gradients = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(loss)))(shifts))
    assert values.dtype == dtype
    differences = (values[1:5] - values[5:]) / (2 * gap)
    np.testing.assert_allclose(gradients[0], differences, rtol=1e-6 if gap < 1e-3 else 2e-2)


def test_bad_data_under_jit_gives_a_status():
    data = record()
    broken = eqx.tree_at(lambda data: data.xs, data, np.full_like(data.xs, np.nan))
    flow = eqx.filter_jit(sfl.solve_flow)(broken, KERNEL, FILTER)
    assert not flow.ok and "Too few samples" in flow.message
    for use in (flow.lift, lambda: flow(X, 0.1, U)):
        with pytest.raises(ValueError, match="Too few samples"):
            use()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda flow: flow(X, 0.1), r"flow\(x, h, u\)"),
        (lambda flow: flow(np.zeros(3), 0.1, U), "2 states"),
        (lambda flow: flow(X, 0.1, U, ratios=[1.0]), "0 step ratios"),
        (lambda flow: flow.lift("euler"), "'windows' or 'limit'"),
        (lambda flow: flow.lift("limit", filter=FILTER), "solves nothing"),
        (lambda _: sfl.solve_flow(sfl.make_windows(record()), KERNEL, FILTER), "Trajectories"),
        (lambda _: sfl.solve_flow(record(), KERNEL), "needs `noise=`"),
        (lambda _: sfl.solve_flow(record(), KERNEL, FILTER, ratio_kernel=KERNEL), "Set `ratios`"),
        (
            lambda _: sfl.solve_flow(record(), KERNEL, FILTER, step_kernel=sfl.RBF(1, [1, 2])),
            "must be scalar",
        ),
    ],
)
def test_misuse_names_its_cause(flow, misuse, message, unchecked):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(flow)
