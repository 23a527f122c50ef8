"""Quick versions of `python -m benchmarks.theory`."""

import jax
import numpy as np
import pytest

import sfl_jax as sfl
from benchmarks.theory import coverage, floor, order, planning, rates


def test_bias_falls_at_the_order_of_the_stencil():
    stencils = sfl.AdamsBashforth(2), sfl.AdamsMoulton(3), sfl.BDF(3)
    for result in order.measure(stencils, with_lemma=False):
        p = result.stencil.order
        assert result.slopes == pytest.approx((p + 1, p), abs=0.3)


def test_rates_are_met_and_tikhonov_saturates():
    results = rates.measure((256, 1024, 4096), filters=("Tikhonov", "gradient flow"), padded=True)
    assert all(result.rates[0] >= result.stated for result in results)
    best = {(result.filter, result.r): result.best[-1] for result in results}
    assert best["gradient flow", 2] < 0.7 * best["Tikhonov", 2]


def test_error_falls_to_a_floor_that_the_step_sets():
    _, errors, floors = floor.measure((16, 128, 2048), draws=4)
    assert errors[0, 0] > 2 * errors[0, 1] > 4 * errors[0, 2]
    np.testing.assert_allclose(errors[1:, -1], floors[1:], rtol=0.2)
    np.testing.assert_allclose(np.diff(np.log2(floors)), 2, atol=0.3)


def test_planned_step_is_near_the_best_of_a_sweep():
    case = planning.Case("van_der_pol", 0.001, {"samples": 256})
    (result,) = planning.measure([case], [sfl.CentredAdams(4)], draws=2)
    plan = result.plan
    assert result.regret < 1.5 < np.median(result.swept) / result.swept.min()
    assert not plan.at_edge
    assert plan.bias[0, 0] < plan.statistical[0, 0] and plan.bias[0, -1] > plan.statistical[0, -1]


def test_planner_shares_out_a_time_budget_under_an_input():
    ts = np.linspace(0, 4, 9)
    data = sfl.Trajectories(ts, np.cos(ts), np.sin(2 * ts), input_mode="smooth")
    options = {"steps": [0.1, 0.2, 5.0], "stencils": [sfl.AdamsMoulton(1)], "draws": 1}
    plan = sfl.theory.plan(
        lambda x, u: u - x,
        data,
        sfl.Polynomial(1),
        sfl.Noise(1e-5),
        key=jax.random.key(0),
        duration=4,
        us=lambda t, x: jax.numpy.sin(2 * t),
        **options,
    )
    assert list(plan.counts) == [41, 21, 1] and plan.errors[0, 2] == np.inf
    assert plan.bias[0, 1] / plan.bias[0, 0] == pytest.approx(4, rel=0.1)
    assert plan.step == 0.1 and plan.at_edge


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one budget"),
        ({"samples": 10, "duration": 1.0}, "one budget"),
        ({"samples": 1}, "at least 2"),
        ({"duration": 0.01}, "`duration`"),
        ({"samples": 10, "steps": [-1.0]}, "`steps`"),
        ({"samples": 10, "us": np.sin}, "only if the data has inputs"),
        ({"samples": 10, "noise": sfl.Noise(process=0.1)}, "measurement noise only"),
    ],
)
def test_planner_refuses_bad_requests(options, message):
    defaults = {"noise": sfl.Noise(0.1), "steps": [0.1], "key": jax.random.key(0)}
    with pytest.raises(ValueError, match=message):
        sfl.theory.plan(np.sin, sfl.Trajectories([0, 1], [0, 1]), sfl.RBF(), **defaults | options)


@pytest.mark.parametrize("experiment", [coverage.flow, coverage.field])
def test_theorems_hold_as_often_as_they_claim(experiment):
    assert experiment(200, count=16).held >= coverage.CONFIDENCE


def test_certificate_holds_and_is_tight():
    result = coverage.certificate(200)
    assert result.held >= coverage.CONFIDENCE and result.looseness < 3
