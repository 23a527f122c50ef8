"""Memory that follows the data alone, and data that stays on the host."""

import equinox as eqx
import jax
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._numerics import streaming
from sfl_jax._solvers import SEGMENT_ROWS
from sfl_jax._windows import make
from tests import truth
from tests.scale.worker import QUERIES, prediction, spiral_field, spirals


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(make, "device_bytes", lambda: 1000)
    monkeypatch.setattr(make, "_PART_SAMPLES", 1000)


def awkward_data():
    """Runs of many lengths, with missing cells, a long stretch of them, and a held input."""
    rng, clean = np.random.default_rng(1), spirals(4, 2500)
    xs = np.where(rng.random(clean.xs.shape) < 0.01, np.nan, clean.xs)
    xs[2, 100:2300] = np.nan
    us = rng.normal(size=(4, 250, 1)).repeat(10, axis=1)
    mask = np.arange(2500) < np.array([2500, 3, 2400, 1999])[:, None]
    return sfl.Trajectories(clean.ts, xs, us, input_mode="held", mask=mask)


def test_windows_on_the_host_give_the_same_field_and_scores(dtype, request):
    data, kernel, noise = awkward_data(), sfl.ControlAffine(sfl.RBF(2.0)), sfl.Noise(0.1, 0.1)

    def results(windows):
        options = {"noise": noise, "known": lambda x, u: -x, "solver": sfl.LowRank(6)}
        rates = sfl.solve(windows, kernel, **options)(QUERIES, 0.5)
        return rates, sfl.neg_log_evidence(windows, kernel, **options)

    whole = sfl.make_windows(data)
    request.getfixturevalue("small_device")
    parts = sfl.make_windows(data)
    assert parts.on_host and not whole.on_host and len(whole.labels) > SEGMENT_ROWS
    for name in ("index", "valid", "lowered", "a", "b", "labels"):
        np.testing.assert_allclose(getattr(parts, name), getattr(whole, name), 1e-4, 1e-4)
    for actual, expected in zip(results(parts), results(whole), strict=True):
        assert actual.dtype == dtype
        assert truth.relative_error(actual, expected) < truth.tolerance(dtype, 1e-9, 1e-3)


def test_streaming_keeps_the_windows_off_the_device_and_has_gradients(
    on_cpu, small_device, monkeypatch
):
    windows, solver, held = sfl.make_windows(spirals(130, 100)), sfl.LowRank(12), []
    monkeypatch.setattr(streaming, "_PIECES_PER_TRANSFER", 1)
    earlier, on_batch = {id(array) for array in jax.live_arrays()}, streaming._on_batch

    def watched(*arguments):
        held.append(sum(x.nbytes for x in jax.live_arrays() if id(x) not in earlier))
        return on_batch(*arguments)

    monkeypatch.setattr(streaming, "_on_batch", watched)
    slope = jax.grad(prediction)(2.0, windows, solver)
    assert len(held) == 8 and max(held) < windows.labels.nbytes
    expected = truth.central_difference(lambda step: float(prediction(2 + step, windows, solver)))
    assert slope == pytest.approx(expected, rel=1e-4)


def test_several_pieces_at_once_as_on_an_accelerator():
    pieces = np.random.default_rng(0).normal(size=(7, 3))

    def summed(weight, at_once):
        total, stack = streaming.fold(lambda w, x: (w * x**2, x + w), weight, pieces, at_once)
        return total.sum() + stack[-1].sum()

    for at_once in (1, 3, 64):
        value, slope = jax.value_and_grad(summed)(2.0, at_once)
        assert value == pytest.approx(2 * np.sum(pieces**2) + pieces[-1].sum() + 6)
        assert slope == pytest.approx(np.sum(pieces**2) + 3)


def test_the_gradient_of_solving_and_refining_stores_no_features(on_cpu):
    rank = 512

    def loss(lengthscale, data):
        options = {"noise": sfl.Noise(0.02, 0.01), "solver": sfl.LowRank(rank)}
        field = sfl.solve(sfl.make_windows(data), sfl.RBF(lengthscale), **options)
        return sfl.refine(data, field, nodes_per_sample=1)(QUERIES).sum()

    samples = 1_000_000
    data = sfl.Trajectories(np.arange(samples), np.zeros((samples, 2)))
    lowered = jax.jit(jax.grad(loss)).lower(1.0, data)
    numbers = lowered.compile().memory_analysis().temp_size_in_bytes / 8 / samples
    assert numbers < rank / 2


def test_an_accelerators_batches_fit_in_its_memory(on_cpu, monkeypatch):
    """Each of many states has its own noise, and so its own normal matrix."""
    memory, states = 2**35, 100
    monkeypatch.setattr(streaming, "platform", lambda: "gpu")
    monkeypatch.setattr(streaming, "device_bytes", lambda: memory)

    def weights(xs):
        windows = sfl.make_windows(sfl.Trajectories(np.arange(len(xs)), xs))
        options = {"noise": sfl.Noise(np.ones(states)), "solver": sfl.LowRank(512)}
        return sfl.solve(windows, sfl.RBF(), **options).expansion.coefficients

    lowered = jax.jit(weights).lower(jax.ShapeDtypeStruct((2**18, states), np.float32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < memory / 8


def test_fit_refuses_the_exact_solver_before_it_tunes(monkeypatch):
    monkeypatch.setattr("sfl_jax._fit.candidate.scored", None)
    with pytest.raises(MemoryError, match="LowRank"):
        sfl.fit(spirals(1000, 100), solver=sfl.Exact())


def test_refinement_and_smoothing_over_several_segments():
    data = spirals(45, 100)
    start = sfl.solve(sfl.make_windows(data), sfl.Polynomial(1), noise=sfl.Noise(0.01, 1e-3))
    field = sfl.refine(data, start, nodes_per_sample=1)
    assert truth.relative_error(field(QUERIES), spiral_field(QUERIES)) < 1e-3
    misses = sfl.smooth(field, data, nodes_per_sample=1).xs - data.xs
    np.testing.assert_allclose(misses.std(axis=(1, 2)), 0.01, rtol=0.25)


def test_fit_uses_all_of_a_large_data_set():
    data = spirals(150, 100)
    xs = np.array(data.xs)
    xs[::5, 50, 0] += 1
    model = sfl.fit(eqx.tree_at(lambda d: d.xs, data, xs), kernel=sfl.Polynomial(1))
    assert model.report.nodes > 15_000 and model.report.outliers == pytest.approx(30, abs=2)
    misses = model(QUERIES) - spiral_field(QUERIES)
    assert np.abs(misses).max() < 1e-3 and np.all(np.abs(misses) < 4 * model.std(QUERIES))
