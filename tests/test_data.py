import datetime

import jax
import numpy as np
import pytest

import sfl_jax as sfl

TS, XS = np.array([0.0, 1, 3, 4]), np.array([2.0, 3, 5, 8])


@pytest.mark.parametrize(
    "ts, xs",
    [
        (TS, XS),
        (TS[:, None], XS),
        (TS[:, None], XS[:, None]),
        (TS.astype(int), XS.astype(int)),
        (TS.tolist(), XS.tolist()),
        (TS[:, None].tolist(), XS[:, None].tolist()),
        ([TS], [XS]),
        (TS[None], XS[None]),
        (TS, XS[None, :, None]),
        (TS + 1.7e9, XS),
        (TS.astype(np.int64) + 2**60, XS),
        (np.datetime64("2026-01-01", "ns") + TS.astype("timedelta64[s]"), XS),
        ([datetime.datetime(2026, 1, 1, second=int(t)) for t in TS], XS),
        (TS.astype("timedelta64[s]"), XS),
    ],
)
def test_layouts_give_the_same_data(ts, xs):
    data = sfl.Trajectories(ts, xs)
    np.testing.assert_array_equal(data.elapsed, TS[None])
    np.testing.assert_array_equal(data.xs, XS[None, :, None])


def test_ragged_lists_are_padded():
    data = sfl.Trajectories([TS, TS[:2] + 7], [XS, XS[:2]])
    np.testing.assert_array_equal(data.present, [[1, 1, 1, 1], [1, 1, 0, 0]])
    np.testing.assert_array_equal(data.ts[1, :2], [7, 8])
    assert np.isnan(data.xs[1, 2:]).all()


def test_masked_entries_may_hold_anything():
    data = sfl.Trajectories([0, 1, -5, np.nan], [1, 2, np.inf, 4], mask=[1, 1, 0, 0])
    np.testing.assert_array_equal(data.mask[0, :, 0], [1, 1, 0, 0])
    cells = np.array([[1, 0], [0, 0], [1, 1], [0, 0]], bool)
    data = sfl.Trajectories([0, 1, 2, 0], np.ones((4, 2)), mask=cells)
    np.testing.assert_array_equal(data.mask[0], cells)
    np.testing.assert_array_equal(data.present[0], [1, 1, 1, 0])


def test_steps_keep_their_accuracy_far_from_the_origin(dtype):
    ts = 1.7e9 + np.append(0, 1e4 + 2.0**-12 * np.arange(5))
    windows = sfl.make_windows(sfl.Trajectories(ts, np.ones(6)), sfl.AdamsMoulton(1))
    np.testing.assert_allclose(windows.steps[1:5], 2.0**-12, rtol=1e-5)


@pytest.mark.parametrize(
    "arguments, options, cause",
    [
        ((TS, np.ones((3, 2))), {}, "one row per time"),
        ((TS, np.ones((2, 4))), {}, "transposed"),
        ((np.ones((2, 3, 4)), np.ones((2, 3, 4))), {}, "`ts` must have shape"),
        (([TS, TS], [XS]), {}, "lists 2 trajectories"),
        (([TS, TS], [XS, np.ones((4, 2))]), {}, "same number of columns"),
        ((TS[::-1], XS), {}, "sample 1: `ts` must be increasing"),
        (([0, np.nan, 2, 3], XS), {}, "`ts` holds NaN"),
        ((TS, [1, 2, np.inf, 3]), {}, "sample 2: `xs` holds infinite"),
        ((TS, ["a", "b", "c", "d"]), {}, "must hold numbers"),
        (((TS + 1.7e9).astype(np.float32), XS), {}, "some have merged"),
        ((TS, XS * 1j), {}, "real numbers"),
        (([], []), {}, "Too few samples"),
        ((TS, XS, XS), {}, "set `input_mode`"),
        ((TS, XS), {"input_mode": "held"}, "without `us`"),
        ((TS, XS, [0, np.nan, 0, 0]), {"input_mode": "held"}, "`us` holds NaN"),
        ((TS, XS), {"mask": np.ones((4, 3))}, "`mask` must have the shape"),
        ((TS, XS), {"state_names": ["a", "b"]}, "1 names"),
    ],
)
def test_bad_input_is_named(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        sfl.Trajectories(*arguments, **options)


def test_bad_values_under_jit_fail_the_result(dtype):
    @jax.jit
    def solved(ts, xs):
        windows = sfl.make_windows(sfl.Trajectories(ts, xs), sfl.AdamsMoulton(1))
        return sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(1e-3))

    assert solved(TS, XS).ok
    for ts, xs, cause in [
        (TS[::-1], XS, "increasing"),
        (TS, np.where(TS == 1, np.inf, XS), "infinite"),
    ]:
        field = solved(ts, xs)
        assert not field.ok and cause in field.message
        with pytest.raises(ValueError, match=cause):
            field(1.0)
