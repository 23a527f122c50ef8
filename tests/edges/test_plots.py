import io
import re
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax import load, plot
from sfl_jax._numerics.trees import replace
from tests.edges.samples import FOLDER, spirals


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def saved(name):
    return load(FOLDER / "v1" / f"{name}.sfl")


def test_rollouts_from_positions_alone_follow_the_data_inside_a_band():
    data, truth = spirals(1, samples=32), spirals(2, samples=32)
    with_velocity = plot.rollouts(saved("fitted"), data, runs=[1, 0]).axes[::2]
    assert [axes.get_ylabel() for axes in with_velocity] == ["q", "q_dot"]
    for state, axes in enumerate(with_velocity):
        ts, curve = axes.lines[1].get_data()
        assert np.abs(np.interp(truth.ts[1], ts, curve) - truth.xs[1, :, state]).max() < 0.06
        (band,) = axes.collections
        assert band.get_paths()[0].contains_point((ts[-9], curve[-9]))


def test_rollouts_show_inputs_and_runs_of_any_length():
    data = spirals(inputs=True)
    ragged = ([z[0], z[1, :9]] for z in (data.ts + 1.7e9, data.xs, data.us))
    figure = plot.rollouts(saved("driven"), sfl.Trajectories(*ragged, input_mode="held"), draws=0)
    assert len(figure.axes) == 6 and not figure.axes[0].collections
    np.testing.assert_array_equal(figure.axes[-1].lines[0].get_ydata(), data.us[1, :9, 0])
    assert figure.axes[-1].get_xlabel() == "time since the start"


def test_the_title_tells_of_divergence():
    model = saved("fitted")
    unstable = replace(model.baseline, matrix=model.baseline.matrix + 1e3 * np.eye(2))
    with patch("sfl_jax._engine.replay.best_path", return_value=spirals()):
        axes = plot.rollouts(replace(model, baseline=unstable), spirals(1, samples=32)).axes[0]
    assert re.fullmatch(r"run 0, stopped at [\d.]+, draws diverge at [\d.]+", axes.get_title())
    assert 0 < axes.get_ylim()[0] < axes.get_ylim()[1] < 5


def test_a_phase_portrait_shows_names_as_they_are(dtype):
    model = replace(saved("driven"), state_names=(r"$\oops$", "_v"), input_names=("$^$",))
    figure = plot.phase_portrait(model, spirals(inputs=True), states=["_v", 0], u=0.25)
    figure.savefig(io.BytesIO())  # Mathematics would fail to parse.
    (axes,) = figure.axes
    np.testing.assert_allclose(axes.lines[0].get_xdata(), spirals().xs[..., 1].ravel())
    assert axes.get_title().endswith("= 0.25")


def test_the_portrait_of_one_state_is_its_rate():
    ts = np.linspace(0, 2, 20)
    data = sfl.Trajectories(ts, np.exp(-ts))
    model = sfl.solve(sfl.make_windows(data), sfl.Polynomial(1), sfl.Tikhonov(1e-9))
    xs, rates = plot.phase_portrait(model, data).axes[0].lines[1].get_data()
    np.testing.assert_allclose(rates, -xs, atol=1e-3)


def test_residuals_are_the_noise():
    axes = plot.residuals(saved("fitted"), spirals(1, samples=32)).axes
    gaps = axes[0].lines[1].get_ydata()
    assert len(axes) == 3 and len(gaps) == 64 and 0.007 < gaps.std() < 0.013


def test_the_spectrum_and_its_filter():
    left, right = plot.spectrum(saved("exact"), spirals()).axes
    assert np.all(np.diff(left.lines[0].get_ydata()) <= 0)
    kept, values = right.lines[0].get_data()
    np.testing.assert_allclose(kept, values / (values + 1 / 30))  # 30 windows.


def test_misuse_is_named(unchecked):
    model, data = saved("exact"), spirals()
    with pytest.raises(TypeError, match="`model` must be"):
        plot.residuals(data, model)
    with pytest.raises(ValueError, match="from 0 to 1"):
        plot.rollouts(model, data, runs=[2])
    with pytest.raises(ValueError, match="must pick two"):
        plot.phase_portrait(model, data, states=["q", "w"])
