"""Source conditions, on Matérn targets."""

import equinox as eqx
import jax
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax import theory

X = np.random.default_rng(0).uniform(0, 6, (512, 1))
KERNEL = sfl.Matern(nu=0.5)
GRAM = np.exp(-np.abs(X - X.T)) / len(X)


def regression_on(labels):
    data = sfl.Trajectories(np.arange(len(X) + 1), np.vstack([X, [0]]))
    windows = sfl.make_windows(data, sfl.AdamsBashforth(1))
    return eqx.tree_at(lambda windows: windows.labels, windows, np.vstack([labels, [0]]))


@pytest.mark.parametrize("r", [0.5, 1.0, 1.5])
def test_target_has_its_radius_and_its_exponent_is_recovered(r):
    target = theory.source_target(KERNEL, X, r=r, radius=2.0, key=jax.random.key(0))
    labels = np.asarray(target(X))
    values, vectors = np.linalg.eigh(GRAM)
    energies = (vectors.T @ labels[:, 0]) ** 2 / len(X)
    assert np.sum(energies / values ** (2 * r)) == pytest.approx(4, rel=1e-4)
    assert np.sum(energies / values) == pytest.approx(float(target.kernel_norm) ** 2)
    assert theory.estimate_source(regression_on(labels), KERNEL) == pytest.approx(r, abs=0.1)


def test_exponent_is_undetermined_in_noise():
    labels = np.asarray(theory.source_target(KERNEL, X, r=1, key=jax.random.key(0))(X))
    shocks = np.random.default_rng(1).standard_normal(X.shape)
    faint, loud = (
        theory.estimate_source(
            regression_on(labels + s * shocks), KERNEL, noise=sfl.Noise(process=s)
        )
        for s in (1e-3, 1.0)
    )
    assert faint == pytest.approx(1, abs=0.15) and loud is None


def test_effective_dimension_is_the_trace_of_the_smoother():
    lams = np.array([1e-3, 1e-1])
    expected = [np.trace(np.linalg.solve(GRAM + lam * np.eye(len(X)), GRAM)) for lam in lams]
    np.testing.assert_allclose(theory.effective_dimension(regression_on(X), KERNEL, lams), expected)


def test_schedule():
    assert theory.schedule(10**5, 2, scale=3) == pytest.approx(0.3)
    assert theory.schedule(1000, 2, filter=sfl.Tikhonov(1.0)) == pytest.approx(0.1)
    assert theory.schedule(1000, 0.5, beta=2) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="at least 1"):
        theory.schedule(0)
