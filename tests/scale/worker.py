"""The same calculations on one device and on a mesh. The tests run this in fresh processes.

Arguments: the file for the results, the CPU devices per process, and for several processes the
port, their number and this one's index.
"""

import sys

import jax
import numpy as np

import sfl_jax as sfl
from tests import truth

QUERIES = np.random.default_rng(0).uniform(-1, 1, (5, 2))


def spirals(runs, samples):
    """Of `x' = v`, `v' = -1.01 x - 0.2 v`."""
    rng = np.random.default_rng(0)
    ts = np.cumsum(rng.gamma(4, 0.025, (runs, samples)), axis=1)
    z = (rng.normal(size=(runs, 1)) + 1j * rng.normal(size=(runs, 1))) * np.exp((1j - 0.1) * ts)
    xs = np.stack([z.real, ((1j - 0.1) * z).real], axis=-1)
    return sfl.Trajectories(ts, xs + 0.01 * rng.standard_normal(xs.shape))


def spiral_field(xs):
    return xs @ np.array([[0, -1.01], [1, -0.2]])


def prediction(lengthscale, windows, solver):
    field = sfl.solve(windows, sfl.RBF(lengthscale), noise=sfl.Noise(0.01, 0.01), solver=solver)
    return field(QUERIES).sum()


def calculations(data, place=lambda xs: xs):
    windows, low_rank = sfl.make_windows(data), sfl.LowRank(12)

    def from_states(scale, ts, xs):
        return prediction(2.0, sfl.make_windows(sfl.Trajectories(ts, scale * xs)), low_rank)

    both = jax.value_and_grad(prediction)
    few = sfl.make_windows(sfl.Trajectories(*truth.runs(count=6, samples=200, noise=0.01)))
    return {
        "solve": jax.jit(jax.value_and_grad(from_states))(1.0, *place((data.ts, data.xs))),
        "streamed": both(2.0, jax.device_get(windows), low_rank),
        "iterative": jax.jit(both)(2.0, few, sfl.Iterative(rank=32)),
        "fit": sfl.fit(data, kernel=sfl.Polynomial(1))(QUERIES),
    }


def main(file, devices, port=None, processes=None, index=None):
    jax.config.update("jax_platforms", "cpu")  # Only a CPU can be split into devices at will.
    jax.config.update("jax_num_cpu_devices", int(devices))
    if port is not None:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            int(processes),
            int(index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    data, mesh = spirals(152, 100), jax.make_mesh((jax.device_count(),), ("data",))
    with jax.set_mesh(mesh):
        results = calculations(data, lambda runs: jax.device_put(runs, jax.P("data")))
        text = jax.jit(prediction).lower(2.0, sfl.make_windows(data), sfl.LowRank(12)).as_text()
    np.savez(file, **jax.device_get(results), sums=text.count("all_reduce"), devices=mesh.size)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  The tests' precision and compiler settings.

    main(*sys.argv[1:])
