import numpy as np
import pytest

import sfl_jax as sfl

# Steps of 1, 2, 4 and, in a second run, 3. The gap across the missing sample is no step.
DATA = sfl.Trajectories([[0, 1, 3, 7], [0, 3, 4, 9]], [[1, 2, 3, 4], [5, 6, np.nan, 8]])
WEIGHTS = np.array([1, 3, 6, 4, 3, 3, 0, 0]) / 20


def test_design_law_weights_by_time():
    law = sfl.theory.design_law(DATA)
    np.testing.assert_allclose(law.weights, WEIGHTS)
    states = np.arange(1, 9)
    assert float(law.norm(lambda x: x)) == pytest.approx(np.sqrt(WEIGHTS @ states**2))
    distance = law.distance(lambda x: x**2, lambda x: x)
    assert float(distance) == pytest.approx(np.sqrt(WEIGHTS @ (states**2 - states) ** 2))


def test_windows_give_the_law_of_the_intervals_they_span():
    law = sfl.theory.design_law(sfl.make_windows(DATA, sfl.BDF(2), fallback=False))
    np.testing.assert_allclose(law.weights, np.array([1, 3, 6, 4, 0, 0, 0, 0]) / 14)


def test_step_law_has_equal_mass_on_each_step():
    law = sfl.theory.step_law(DATA)
    assert float(law.moment(1)) == pytest.approx(2.5)
    assert float(law.moment(3)) == pytest.approx((1 + 8 + 64 + 27) / 4)
    assert tuple(map(float, law.ratio_bounds)) == (2, 2)  # No ratio joins two runs.


def test_support_is_the_cycle_and_not_its_inside():
    def circle(ts):
        return np.stack([np.cos(ts), 1000 * np.sin(ts)], axis=-1)

    ts = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.08, 200))
    data = sfl.Trajectories(ts, circle(ts), np.full(200, 0.1), input_mode="held")
    law, fresh = sfl.theory.design_law(data), circle(np.linspace(0, 7, 50))
    assert law.contains(fresh, 0.1).all()
    assert not law.contains([0.5 * fresh, 1.5 * fresh], 0.1).any()
    assert not law.contains(fresh, 0.101).any()  # The input never varied.
    with pytest.raises(ValueError, match="1 inputs"):
        law.contains(fresh)
    with pytest.raises(ValueError, match="must be finite"):
        law.contains([np.nan, 0], 0.1)
