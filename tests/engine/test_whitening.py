"""The form that accelerators use and the one that CPUs use, each against dense algebra."""

import jax
import numpy as np
import pytest

from sfl_jax._numerics.band import Band
from sfl_jax._numerics.tridiagonal import Cyclic, Sequential
from sfl_jax._solvers.covariance import Covariance
from sfl_jax._solvers.whitener import Whitener


@pytest.mark.parametrize("kind", [Sequential, Cyclic])
@pytest.mark.parametrize(("groups", "coupled", "rows"), [(2, 1, 32), (1, 3, 48)])
def test_whitening_matches_dense_algebra(kind, groups, coupled, rows):
    rng, width, reach = np.random.default_rng(0), 6, 9
    offsets = rng.integers(reach + 2 - width, size=(rows, 1)) + np.arange(width)
    values = rng.normal(size=(rows, width, groups, coupled, 2))
    variance = rng.uniform(0.1, 1, (rows, groups, coupled))
    columns = rng.normal(size=(1, rows * coupled, 2))

    @jax.jit
    def results(values, variance, columns):
        def squares(variance):
            blocks = Covariance(Band(values, offsets, 1, reach), variance).blocks()
            whiten = Whitener(*blocks, kind.of(*blocks))
            return whiten.products(columns).sum() + whiten.log_determinant(groups), whiten

        (value, whiten), slope = jax.value_and_grad(squares, has_aux=True)(variance)
        on, left = whiten.inverse_blocks()
        return value, slope, whiten.solve(columns), on[1], left[1], left[-1].sum(axis=(1, 2))

    root = np.zeros((rows, rows + reach, groups, coupled, 2))
    root[np.arange(rows)[:, None], np.arange(rows)[:, None] + offsets] = values
    root = root.transpose(2, 0, 3, 1, 4).reshape(groups, rows * coupled, -1)
    matrix = root @ root.mT + variance.swapaxes(0, 1).reshape(groups, -1, 1) * np.eye(len(root[0]))
    inverse = np.linalg.inv(matrix)
    solved, found = inverse @ columns, results(values, variance, columns)
    slope = np.diagonal(inverse, axis1=1, axis2=2) - solved.sum(axis=2) ** 2
    size = found[3].shape[-1]
    last = (len(root[0]) - 1) // size * size
    expected = (
        np.sum(columns.mT @ solved) + np.linalg.slogdet(matrix)[1].sum(),
        slope.reshape(groups, rows, coupled).swapaxes(0, 1),
        solved,
        inverse[:, size : 2 * size, size : 2 * size],
        inverse[:, size : 2 * size, :size],
        inverse[:, last:, last - size : last].sum(axis=(1, 2)),
    )
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-9)
