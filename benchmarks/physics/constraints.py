"""How far each law is broken at fresh points, relative to the size of its terms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl

from .draws import states_of, training_and_fresh

COLUMNS = ("Law", "Imposed by", "Exact", "LowRank(64)", "Field error")
J, R = np.array([[0.0, 1.0], [-1.0, 0.0]]), np.diag([0.0, 0.15])
NOISE = 0.03
undamped = sfl.reference.System(lambda a, w: (w, -jnp.sin(a)), (-2, -0.8), (2, 0.8), 12)
two_wells = sfl.reference.System(lambda x, y: (x - x**3 + y / 2, x / 2 - y), (-2, -2), (2, 2), 3)
epidemic = sfl.reference.System(
    lambda s, i, r: (-2 * s * i, 2 * s * i - i / 2, i / 2), (0.6, 0.05, 0), (0.9, 0.2, 0.2), 8
)


# Each law gives terms that should sum to zero.
def energy_balance(model, x):
    slope, u = jax.grad(model.energy)(x), jnp.sin(3 * x[:1])
    return jnp.stack([slope @ model(x, u), slope @ R @ slope, -slope @ model.input_matrix(x) @ u])


def divergence(model, x):
    return jnp.diagonal(jax.jacfwd(model)(x))


def curl(model, x):
    slopes = jax.jacfwd(model)(x)
    return jnp.stack([slopes[0, 1], -slopes[1, 0]])


def symmetry(model, x):
    return jnp.stack([model(x), model(-x)])


def invariant(model, x):
    return model(x)


@eqx.filter_jit
def violation(law, model, xs):
    """The largest miss, over the RMS size of the field or of its Jacobian, as the law has it."""
    terms = jax.vmap(lambda x: law(model, x))(xs)
    sizes = jax.vmap(jax.jacfwd(model))(xs) if law in (divergence, curl) else terms
    return jnp.abs(terms.sum(axis=1)).max() / jnp.sqrt(jnp.mean(sizes**2))


def rows(seeds):
    base = sfl.RBF(1.5, 4.0)
    penalty = sfl.Penalty(lambda f, x: divergence(f, x).sum(), weight=1e4)
    conserving = sfl.Projected(base, [[1, 0], [0, 1], [-1, -1]])
    cases = [
        (energy_balance, sfl.reference.driven_pendulum, sfl.PortHamiltonian(J, R, base), None),
        (curl, two_wells, sfl.CurlFree(base), None),
        (symmetry, sfl.reference.duffing, sfl.Equivariant([np.eye(2), -np.eye(2)], base), None),
        (invariant, epidemic, conserving, None),
        (divergence, undamped, sfl.DivergenceFree(base), None),
        (divergence, undamped, base, "project"),
        (divergence, undamped, base, "penalty"),
        (divergence, undamped, base, "nothing"),
    ]
    for law, system, kernel, means in cases:
        worst, errors = np.zeros(2), []
        for seed in seeds:
            data, fresh = training_and_fresh(law.__name__, system, seed, runs=4, noise=NOISE)
            windows, noise = sfl.make_windows(data), sfl.Noise(NOISE * states_of(data).std(axis=0))
            for k, solver in enumerate((sfl.Exact(), sfl.LowRank(64))):
                soft = penalty if means == "penalty" else None
                model = sfl.solve(windows, kernel, noise=noise, penalty=soft, solver=solver)
                if means == "project":
                    model = sfl.project(model, sfl.DivergenceFree())
                worst[k] = np.maximum(worst[k], violation(law, model, states_of(fresh)))
                errors.append(sfl.reference.field_error(model, system, fresh))
        name = law.__name__.replace("_", " ")
        figures = *(f"{value:.0e}" for value in worst), f"{np.exp(np.mean(np.log(errors))):.3f}"
        yield name, means or type(kernel).__name__, *figures
