import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import eigh

import sfl_jax as sfl

UNIFORM = np.arange(41) * np.pi / 20
MODES = np.arange(21.0)


def on_circle(ts):
    """The trapezoid on dx/dt = 1."""
    return sfl.make_windows(sfl.Trajectories(ts, ts), sfl.AdamsMoulton(1))


def waves(amplitudes, x):
    phases = MODES.astype(x.dtype) * x
    return jnp.hstack([amplitudes * jnp.cos(phases), amplitudes * jnp.sin(phases)])


def fourier(highest):
    """Padded with zero functions, which must be left out, so that all share one shape."""
    return jax.tree_util.Partial(waves, np.where(highest >= MODES, 1.0, 0.0))


def test_fourier_modes_on_the_circle(dtype):
    for highest in (0, 3, 10, 19, 20):
        value = sfl.observability(on_circle(UNIFORM), fourier(highest))
        assert value.dtype == dtype
        assert float(value) == pytest.approx(np.cos(highest * np.pi / 40), abs=2e-5)


def test_varied_steps_reveal_the_mode_that_flips_each_step():
    ts = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 41)) * np.pi / 20
    flipping = jax.tree_util.Partial(waves, np.where(MODES == 20, 1.0, 0.0))
    assert float(sfl.observability(on_circle(UNIFORM), flipping)) < 1e-12
    assert float(sfl.observability(on_circle(ts), flipping)) > 0.2


def test_more_functions_than_equations_gives_zero():
    ts = UNIFORM * 40 / 41  # 41 distinct points and 41 functions, but 40 equations.
    assert float(sfl.observability(on_circle(ts), fourier(20))) < 1e-12


def test_held_inputs_match_a_generalised_eigenvalue_and_its_derivative():
    rng = np.random.default_rng(0)
    steps, xs, us = rng.uniform(0.5, 1.5, 9), rng.normal(size=(10, 2)), rng.normal(size=(10, 1))
    ts = np.append(0, np.cumsum(steps))

    def basis(x, u, xp=jnp):
        return xp.array([[1, 0], [x[1], x[0]], [0, u[0]], [u[0] * x[0], 0], [2, 0]])

    def expected(xs):
        ends = np.array(
            [
                [basis(x, u, np)[:4] for x, u in zip(z, us[:-1], strict=True)]
                for z in (xs[:-1], xs[1:])
            ]
        )
        sizes = np.einsum("ekin,ekjn,k->ij", ends, ends, steps / steps.sum() / 2)
        seen = np.einsum("kin,kjn->ij", ends.mean(0), ends.mean(0)) / 9
        return np.sqrt(eigh(seen, sizes)[0][0])

    def measured(xs):
        data = sfl.Trajectories(ts, xs, us, input_mode="held")
        return sfl.observability(sfl.make_windows(data, sfl.AdamsMoulton(1)), basis)

    value, gradient = jax.jit(jax.value_and_grad(measured))(xs)
    tilt = 1e-6 * rng.normal(size=xs.shape)
    assert float(value) == pytest.approx(expected(xs), rel=1e-10)
    difference = (expected(xs + tilt) - expected(xs - tilt)) / 2
    assert np.vdot(gradient, tilt) == pytest.approx(difference, rel=1e-5)


def test_bad_bases_are_refused():
    with pytest.raises(ValueError, match="one field per row"):
        sfl.observability(on_circle(UNIFORM), lambda x: jnp.ones((3, 2)))
    for amplitude in (0.0, np.nan):
        basis = jax.tree_util.Partial(waves, np.full(21, amplitude))
        with pytest.raises(ValueError, match="must be finite"):
            sfl.observability(on_circle(UNIFORM), basis)
