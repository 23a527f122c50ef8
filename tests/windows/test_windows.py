import jax
import numpy as np
import pytest

import sfl_jax as sfl
from tests import truth


def test_rows_are_exact_for_polynomials_in_time(dtype):
    ts = truth.irregular_times(np.random.default_rng(0), 12, 2.0)
    data = sfl.Trajectories(ts, np.stack([ts, ts**3], axis=1).astype(dtype))
    stencils = {
        sfl.CentredAdams(4): 11,
        sfl.AdamsBashforth(3): 9,
        sfl.BDF(3): 9,
        sfl.SavitzkyGolay(5, 3): 8,
    }
    for stencil, count in stencils.items():
        windows = sfl.make_windows(data, stencil)
        assert windows.count + windows.guarded.sum() - windows.lowered.sum() == count
        residual = sfl.residual(windows, lambda x: [1, 3 * x[0] ** 2])
        assert residual.dtype == dtype
        full = np.asarray(residual)[~np.asarray(windows.lowered)]
        np.testing.assert_allclose(full, 0, atol=truth.tolerance(dtype, 1e-12, 1e-4))


def test_short_runs_are_lowered_and_no_window_crosses_two():
    lengths = [2, 10, 3, 11]
    data = sfl.Trajectories(
        [np.arange(k) for k in lengths], [np.arange(k) + 99 * k for k in lengths]
    )
    windows = sfl.make_windows(data)
    assert (windows.count, windows.lowered.sum()) == (22, 3)
    np.testing.assert_allclose(windows.labels[windows.valid], 1)
    run = np.repeat(np.arange(4), lengths)[np.asarray(windows.index)]
    assert (run == run[:, :1]).all()
    strict = sfl.make_windows(data, fallback=False)
    assert (strict.count, strict.lowered.sum()) == (19, 0)


def test_no_window_crosses_a_missing_sample_or_a_repeated_time():
    ts, xs = np.array([0.0, 1, 2, 3, 4, 5, 5, 6]), np.array([0, 1, np.nan, 13, 14, 15, 25, 26])
    windows = sfl.make_windows(sfl.Trajectories(ts, xs))
    np.testing.assert_array_equal(windows.valid, [1, 0, 0, 1, 1, 0, 1, 0])
    np.testing.assert_allclose(windows.labels[windows.valid], 1)


def test_extreme_step_ratios_are_guarded(dtype):
    ts = np.cumsum([0, 1, 1, 1, 1, 1e-3, 1, 1, 1, 1, 1, 1])
    windows = sfl.make_windows(sfl.Trajectories(ts, np.sin(ts)), sfl.AdamsBashforth(4))
    assert windows.guarded.sum() == windows.lowered.sum() == 3
    assert np.abs(windows.b).sum(axis=1).max() <= 10 * 160 / 24


@pytest.mark.parametrize("hold, order", [(1, 2), (4, 4)])
def test_held_inputs_keep_the_order(hold, order):
    levels = np.random.default_rng(0).uniform(-1, 1, 20)[np.arange(17) // hold]
    sizes = []
    for step in (0.04, 0.02):
        ts = step * np.arange(17)
        data = sfl.Trajectories(
            ts, truth.flow(truth.pendulum, [1, 0.8], ts, levels), levels, input_mode="held"
        )
        windows = sfl.make_windows(data)
        assert windows.lowered.sum() == (16 if hold == 1 else 0)
        sizes.append(np.linalg.norm(sfl.residual(windows, sfl.reference.driven_pendulum)))
    assert np.log2(sizes[0] / sizes[1]) == pytest.approx(order, abs=0.5)


def test_masked_minibatch_under_jit_matches_ragged_lists(dtype):
    ts, xs = truth.runs()
    mask = np.arange(16) < np.array([[16], [9]])

    def loss(data):
        return (sfl.residual(sfl.make_windows(data), lambda x: -x) ** 2).sum()

    padded = jax.jit(jax.value_and_grad(lambda xs, ts, m: loss(sfl.Trajectories(ts, xs, mask=m))))
    value, gradient = padded(np.where(mask[..., None], xs, np.nan), ts * mask, mask)
    ragged = loss(sfl.Trajectories([ts[0], ts[1, :9]], [xs[0], xs[1, :9]]))
    assert float(value) == pytest.approx(float(ragged), rel=truth.tolerance(dtype))
    assert np.all(gradient[~mask] == 0) and np.all(np.isfinite(gradient))


def test_too_few_samples_are_named():
    with pytest.raises(ValueError, match="Too few samples"):
        sfl.make_windows(sfl.Trajectories([0, 1, 2], [1, 2, 3]), sfl.BDF(3), fallback=False)
    with pytest.raises(ValueError, match="Too few samples"):
        sfl.make_windows(sfl.Trajectories([0, 1, 2], [1, np.nan, 3]))
