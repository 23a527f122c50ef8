"""Free swings of a single and a double pendulum (Kaheman et al., arXiv:2205.06231)."""

from functools import partial

import numpy as np
import pandas as pd

from ..case import SFL, Case, timed
from ..rollout import rmse, simulate
from ..truth import integrate

PIECE_SAMPLES = {"single": 200, "double": 100}


def fit_single(ts, xs):
    import sfl_jax as sfl

    return sfl.fit(sfl.Trajectories(ts, xs))


def fit_double(ts, xs):
    """Stated: the angles are periodic, and the last two states are roughly their rates."""
    import sfl_jax as sfl

    kernel = sfl.Periodic(coords=[0, 1]) * sfl.Polynomial(2, coords=[2, 3])
    known = lambda x: x @ np.eye(4, k=-2)  # noqa: E731
    return sfl.fit(sfl.Trajectories(ts, xs), kernel=kernel, known=known)


def authors_single_pendulum(x):
    arm, mass, inertia, friction, gravity = 0.14775, 0.14758, 1.091e-4, 2.239e-4, 9.81
    torque = arm * gravity * mass * np.sin(x[0]) - friction * x[1]
    return np.array([x[1], torque / (mass * arm**2 + inertia)])


def load_pieces(folder, kind):
    """Training and test pieces, alternating in time. Columns are time, angles, velocities."""
    table = pd.read_csv(folder / "pendulum" / f"{kind}_100hz.csv")
    rows = table.drop(columns="trajectory").to_numpy()
    length = PIECE_SAMPLES[kind]
    pieces = rows[: len(rows) // length * length].reshape(-1, length, rows.shape[1])
    return pieces[::2], pieces[1::2]


def drop_half(pieces, seed):
    rng = np.random.default_rng(seed)
    length = pieces.shape[1]
    return np.stack([piece[np.sort(rng.permutation(length)[: length // 2])] for piece in pieces])


def angle_error(simulate_from, pieces):
    ts, xs = pieces[..., 0], pieces[..., 1:]
    paths = np.stack([simulate_from(x[0], t) for t, x in zip(ts, xs, strict=True)])
    angles = slice(xs.shape[-1] // 2)
    return {"angle_rmse_rad": rmse(paths[..., angles], xs[..., angles])}


def score_sfl(fit, folder, kind, seed):
    train, test = load_pieces(folder, kind)
    train = drop_half(train, seed)
    model, seconds = timed(fit, train[..., 0], train[..., 1:])
    return angle_error(partial(simulate, model), test) | {"seconds": seconds}


def score_authors_model(folder):
    _, test = load_pieces(folder, "single")
    return angle_error(partial(integrate, authors_single_pendulum), test)


def cases(folder, seed):
    single = {
        SFL: partial(score_sfl, fit_single, folder, "single", seed),
        "physical_model": partial(score_authors_model, folder),
    }
    double = {SFL: partial(score_sfl, fit_double, folder, "double", seed)}
    return [Case("single_pendulum", seed, single), Case("double_pendulum", seed, double)]
