"""The operators on flows, Lemma 2 and zero-stability, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax import theory


def decay(x, u=0.0):
    return u - x


def decay_flow(x, h, u=0.0):
    return u + (x - u) * jnp.exp(-h)


def test_operators_on_an_irregular_window():
    stencil = sfl.BDF(2)  # On times (0, 1, 3): alpha = (4/5, -9/5, 1) and beta = (0, 0, 3/5).
    operators = (
        theory.lift(decay_flow),
        theory.aggregation(decay_flow, stencil),
        theory.forcing(decay, decay_flow, stencil),
    )
    values = jax.jit(lambda: [operator(2.0, 0.2, [2.0], 0.5) for operator in operators])()
    before, at, after = 0.5 + 1.5 * np.exp([0.1, 0, -0.2])
    expected = after, 0.8 * before - 1.8 * at, 0.2 * 0.6 * (0.5 - after)
    np.testing.assert_allclose(np.ravel(values), expected, rtol=1e-13)
    with pytest.raises(ValueError, match="1 step ratios"):
        operators[1](2.0, 0.2, [2.0, 1.0])


def test_a_diffrax_flow_leaves_the_leading_defect():
    flow, stencil, h = theory.exact_flow(decay), sfl.CentredAdams(4), 0.05

    @jax.jit
    def defect():
        label = theory.lift(decay_flow)(1.0, h) + theory.aggregation(decay_flow, stencil)(1.0, h)
        return label - theory.forcing(decay, flow, stencil)(1.0, h)  # It reads a negative lag.

    assert defect().item() == pytest.approx(-11 / 720 * h**5 * np.exp(-h / 2), rel=2e-3)


def decaying(lengths):
    rng = np.random.default_rng(0)
    ts = [np.cumsum(rng.uniform(0.02, 0.06, length)) for length in lengths]
    return sfl.Trajectories(ts, [np.exp(-t) for t in ts])


def test_lemma_2_is_sharp_on_shifted_and_lowered_windows():
    windows = sfl.make_windows(decaying((12, 3)))
    assert np.sum(np.asarray(windows.lowered)) == 2
    estimated, given = (theory.truncation(windows, decay, d) for d in (None, {5: 1.0, 3: 1.0}))
    assert estimated.estimated and not given.estimated and len(given.bound) == 13
    assert np.all(
        (0.85 * estimated.bound < estimated.residual) & (estimated.residual < estimated.bound)
    )
    assert np.all(estimated.bound < given.bound)  # Every derivative is below 1 in size.
    with pytest.raises(ValueError, match="fallback=False"):
        theory.truncation(windows, decay, 1.0)


def test_lemma_2_holds_between_switches_of_a_held_input():
    steps, us = np.random.default_rng(0).uniform(0.02, 0.06, 12), np.repeat([3.0, -2, 4], [6, 1, 6])
    xs = [1.0]
    for h, u in zip(steps, us[:-1], strict=True):
        xs.append(u + (xs[-1] - u) * np.exp(-h))
    data = sfl.Trajectories(np.append(0, np.cumsum(steps)), xs, us, input_mode="held")
    measured, bound, _ = theory.truncation(sfl.make_windows(data), decay)
    assert len(bound) == 12 and np.all((0.85 * bound < measured) & (measured < bound))


def test_lemma_2_for_savitzky_golay_uses_the_general_constant():
    ts = 0.1 * np.arange(5)
    windows = sfl.make_windows(sfl.Trajectories(ts, np.exp(-ts)), sfl.SavitzkyGolay(5, 2))
    lemma = theory.truncation(windows, decay, 1.0)
    assert lemma.bound_rms == pytest.approx(17 / 30 * 0.1**2)
    assert 0.8 * lemma.bound_rms < lemma.residual_rms < lemma.bound_rms


def test_lift_terms_bound_the_error_of_a_lifted_field():
    ts = 0.1 * np.arange(5)
    windows = sfl.make_windows(sfl.Trajectories(ts, np.exp(-ts)), sfl.SavitzkyGolay(5, 2))
    terms = theory.lift_terms(
        windows, lambda x, h: x * jnp.exp(-1.2 * h), lambda x: -1.3 * x, decay, lambda x: x[None]
    )
    lags, middle = ts - 0.2, np.exp(-0.2)
    learned, true = (middle * np.arange(-2, 3) @ np.exp(-rate * lags) for rate in (1.2, 1))
    expected = np.abs([learned + 1.3 * middle, learned - true, true + middle])
    np.testing.assert_allclose(terms[:3], expected, rtol=1e-10)
    assert terms.value >= 0.3 * np.sqrt(np.trapezoid(np.exp(-2 * ts), ts) / 0.4)


@pytest.mark.parametrize(
    ("stencil", "ratios", "stable", "growth"),
    [
        (sfl.CentredAdams(4), 5.0, True, 0),
        (sfl.BDF(2), 1.0, True, 1 / 3),
        (sfl.BDF(2), 2.41, True, 2.41**2 / 5.82),
        (sfl.BDF(2), 2.42, False, 2.42**2 / 5.84),
        (sfl.BDF(2), [4.0, 0.25], True, np.sqrt(16 / 9 / 24)),
        (sfl.BDF(7), 1.0, False, 1.0222),
        (sfl.SavitzkyGolay(3, 2), 1.0, True, 1),  # Leapfrog: a simple root at -1.
    ],
)
def test_zero_stability(stencil, ratios, stable, growth):
    assert theory.zero_stability(stencil, ratios) == (stable, pytest.approx(growth, abs=1e-4))
