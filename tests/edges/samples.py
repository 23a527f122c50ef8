"""Small model files that every later release must open, and the classes that they may hold.

`python -m tests.edges.samples` writes those of the current format version. Once a version is
released, its folder never changes again.
"""

import json
import typing
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl
from sfl_jax import Flow, Penalty, PortHamiltonian, save, solve_flow
from sfl_jax._io.storage import schema
from sfl_jax._solvers import AbstractPosterior
from sfl_jax._solvers.penalty import PenaltyExpansion

FOLDER = Path(__file__).parent / "saved"
POINTS = np.array([[2.5, -0.25], [1.25, 0.5], [2.0, 0.125]])


class Spring(eqx.Module):
    stiffness: jax.Array

    def __call__(self, x):
        return jnp.array([0, -self.stiffness * x[0]])


class Cauchy(sfl.AbstractKernel):
    width: jax.Array

    def gram(self, a, b):
        return 1 / (1 + jnp.sum((a.x[:, None] - b.x[None]) ** 2, axis=-1) / self.width**2)


def gravity(x):
    return jnp.array([x[1], -jnp.sin(x[0])])


def friction(x):
    return jnp.tanh(x[1])


def exchange(x):
    return jnp.array([[0.0, 1.0], [-1.0, 0.0]]) * (1 + x[0] ** 2 / 10)


def divergence(f, x):
    return jnp.trace(jax.jacfwd(f)(x))


def users_parts(name):
    """The modules hold other values than they were saved with."""
    return {
        "known": {"known": gravity},
        "modules": {
            "known": Spring(jnp.zeros(())),
            "kernel": Cauchy(jnp.ones(())),
            "custom": {"tanh(v)": friction},
        },
        "physics": {"J": exchange, "operator": divergence},
    }.get(name, {})


def spirals(columns=2, inputs=False, samples=16):
    """Two runs of a damped spring that rests at 2."""
    rng = np.random.default_rng(0)
    ts = np.cumsum(rng.uniform(0.2, 0.4, (2, samples)), axis=1)
    z = np.array([[1.0], [0.7j]]) * np.exp((1j - 0.1) * ts)
    xs = np.stack([2 + z.real, ((1j - 0.1) * z).real], -1) + rng.normal(0, 0.01, (*ts.shape, 2))
    driven = {"us": np.sin(ts), "input_mode": "held"} if inputs else {}
    return sfl.Trajectories(ts, xs[..., :columns], state_names=["q", "v"][:columns], **driven)


def predict(model):
    if isinstance(model, Flow):
        return model(POINTS, 0.3)
    return model(POINTS, np.array([0.5]) if model.input_names else None)


def models():
    windows, noise, few = sfl.make_windows(spirals()), sfl.Noise(0.01), sfl.LowRank(8)
    exact = sfl.solve(windows, sfl.RBF(2.0) + sfl.Polynomial(1), noise=noise)
    own_kernel = Cauchy(jnp.array(3.0)) + sfl.Terms(1, custom={"tanh(v)": friction})
    driven = sfl.make_windows(spirals(inputs=True), sfl.AdamsMoulton(1))
    return {
        "exact": exact,
        "sample": exact.sample(jax.random.key(0)),
        # Its weights cancel, so plain float32 loses its accuracy.
        "cancelling": sfl.solve(windows, sfl.RBF(4.0), sfl.Tikhonov(1e-11)),
        "driven": sfl.solve(driven, sfl.ControlAffine(sfl.Matern(3.0)), noise=noise, solver=few),
        "known": sfl.solve(windows, sfl.Periodic(), sfl.NuMethod(20), known=gravity),
        "modules": sfl.solve(windows, own_kernel, noise=noise, known=Spring(jnp.array(0.75))),
        "physics": sfl.solve(
            windows, PortHamiltonian(exchange), noise=noise, penalty=Penalty(divergence, points=4)
        ),
        "flow": solve_flow(spirals(), sfl.RBF(2.0), sfl.Tikhonov(1e-6)),
        "fitted": sfl.fit(spirals(1, samples=32), order=2, positive=True, solver=few),
    }


def stored_classes():
    """What a model can hold: the kernels' parts, and all that its fields' types lead to."""
    library = set(schema.library_classes().values())
    waiting = [sfl.Field, Flow, AbstractPosterior, PenaltyExpansion]
    waiting += [cls for cls in library if "._kernels" in cls.__module__]
    found = set()
    while waiting:
        kind = waiting.pop()
        waiting += typing.get_args(kind) if not isinstance(kind, list) else []
        if isinstance(kind, type) and kind in library - found:
            found.add(kind)
            waiting += [
                *kind.__subclasses__(),
                *(f.type for f in kind.__dataclass_fields__.values()),
            ]
    return {cls for cls in found if "Abstract" not in cls.__name__}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    folder = FOLDER / f"v{schema.current_version()}"
    folder.mkdir(parents=True, exist_ok=True)
    expected = {}
    for name, model in models().items():
        save(folder / f"{name}.sfl", model)
        expected[name] = predict(model).tolist()
    (folder / "predictions.json").write_text(json.dumps(expected) + "\n")
    rows = sorted([name, *sorted(kind.fields)] for name, kind in schema.KINDS.items())
    (folder / "kinds.txt").write_text("".join(" ".join(row) + "\n" for row in rows))
