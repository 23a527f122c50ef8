"""The parts of shooting, each against a closed form or a difference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax._fit.polishing import Fit
from sfl_jax._fit.simulated.rehearsal import dissent
from sfl_jax._fit.stated.posing import pose_text
from sfl_jax._judging.assessment import sensor_limits
from sfl_jax._laws import Network
from sfl_jax._numerics.one_step import rosenbrock_step
from sfl_jax._numerics.trees import replace
from sfl_jax._shooting.batches import descend_all
from sfl_jax._shooting.descent import path_slopes, paths
from sfl_jax._shooting.path import Integrator


def test_the_implicit_step_has_order_four_and_damps_stiff_modes():
    def error(h):
        def rate(t, x):
            return jnp.stack([x[0] ** 2 * jnp.cos(t), -1e9 * (x[1] - x[0])])

        end = rosenbrock_step(rate, jnp.asarray(0.3), jnp.array([1.0, 5.0]), jnp.asarray(h))
        return np.abs(end - 1 / (1 + np.sin(0.3) - np.sin(0.3 + h)))

    coarse, fine = error(0.04), error(0.02)
    assert np.log2(coarse[0] / fine[0]) == pytest.approx(5, abs=0.3)
    assert fine[1] < 1e-5


@pytest.mark.parametrize("mode", ["held", "smooth"])
def test_slopes_match_differences_through_nudges_jumps_and_delays(mode):
    ode = sfl.ODE(
        """
        dx/dt = -k*x*z + u(t - delay) + sin(t)
        dz/dt = x - z
        y = scale*z**2
        z(0) = k
        u(0) = before
        x(1.25) += scale
        """,
        k=sfl.Parameter(0.7, low=0, per_run=True),
        delay=sfl.Parameter(0.33),
    )
    rng, ts = np.random.default_rng(0), np.linspace(0, 3, 13)
    ys, us = rng.uniform(0.5, 1, (2, 13, 2)), rng.uniform(0, 1, (2, 13, 1))
    names = {"state_names": ["x", "y"], "input_names": ["u"]}
    task, member, *_ = pose_text(sfl.Trajectories(ts, ys, us, input_mode=mode, **names), ode, None)
    member = member._replace(gain=np.asarray(0.3))
    outputs = jax.jit(lambda member: paths(task, member).outputs)
    shared, own = jax.jit(lambda m: path_slopes(task, m, paths(task, m)))(member)
    for name, slopes in (("shared", shared.outputs), ("own", own.outputs)):
        value = getattr(member, name)
        direction = rng.standard_normal(value.shape[-1])
        ends = [outputs(member._replace(**{name: value + h * direction})) for h in (1e-6, -1e-6)]
        np.testing.assert_allclose(
            np.asarray(slopes) @ direction, (ends[0] - ends[1]) / 2e-6, atol=1e-6
        )


def test_a_fit_that_parts_from_the_others_on_new_inputs_stands_out():
    ts = np.linspace(0, 6, 30)
    us = (0.5 + 0.5 * np.sin(2 * ts))[:, None]
    data = sfl.Trajectories(ts, np.cos(ts), us, input_mode="held", state_names=["x"])
    posed = pose_text(data, sfl.ODE("dx/dt = u0 - x + a*max(u0 - 1, 0)"), None)
    task = replace(posed.task, integrator=Integrator(np.asarray(1), stiff=False))
    members = [posed.first._replace(shared=np.array([a])) for a in (0.0, 1.0, -1.0, 1e7)]
    fits = [Fit(task, end) for end in descend_all(task, members, 0)]
    assert np.ptp([fit.end.at.misfit for fit in fits]) < 1e-6
    usual, above, below, diverged = dissent(fits, np.ones(1))
    assert usual < 1e-9 < above == pytest.approx(below) and np.isinf(diverged)


def test_a_clipped_sensor_is_found_and_its_model_levels_off():
    ts = np.linspace(0, 30, 300)
    ys = np.minimum(3 * np.sin(ts), 2) * (1 + 1e-9 * np.cos(7 * ts))
    np.testing.assert_allclose(sensor_limits(sfl.Trajectories(ts, ys)), [[np.nan], [2]])
    law = Network.zero(*np.array([[1.0], [2], [1]]), units=0, degree=1, affine=True, measured=1)
    law = replace(law, limits=np.array([[-1e6], [0.5]]))
    outputs = jax.vmap(lambda x: law.outputs(x[0], x, x[:0]))(np.array([[-9.0], [1.5], [2.5], [9]]))
    np.testing.assert_allclose(outputs[:, 0], [-9, 1.5, 2, 2], atol=1e-6)
