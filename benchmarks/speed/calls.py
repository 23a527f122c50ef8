"""The other public calls, without an outer `jit`: first call and warm, in seconds."""

import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd

import sfl_jax as sfl

from .common import NOISE, header, in_turn, row, swings

SIZES = (500, 20_000)


def calls(size, model, folder):
    data = swings(size)
    windows, kernel, noise = sfl.make_windows(data), sfl.RBF(2.0), sfl.Noise(NOISE, 0.01)
    options = {"noise": noise, "solver": sfl.LowRank(64)}
    field, points = sfl.solve(windows, kernel, **options), np.reshape(data.xs, (-1, 2))
    ts, table = np.linspace(0, size / 20, size), folder / "table.csv"
    columns = {"t": np.ravel(data.ts), "a": points[:, 0], "w": points[:, 1]}
    runs = np.arange(len(points)) // data.ts.shape[1]
    pd.DataFrame({"run": runs, **columns}).to_csv(table, index=False)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda k, w: sfl.neg_log_evidence(w, k, **options)))
    filters = sfl.Tikhonov(np.geomspace(1e-6, 1, 20))
    return {
        "Trajectories": lambda: sfl.Trajectories(data.ts, data.xs),
        "read_table": lambda: sfl.read_table(table, time="t", trajectory="run"),
        "make_windows": lambda: sfl.make_windows(data, sfl.CentredAdams(6)),
        "residual": lambda: sfl.residual(windows, field),
        "solve, LowRank(128)": lambda: sfl.solve(
            windows, kernel, noise=noise, solver=sfl.LowRank(128)
        ),
        "solve, Iterative()": lambda: sfl.solve(
            windows, kernel, noise=noise, solver=sfl.Iterative()
        ),
        "solve_path, 20 filters": lambda: sfl.solve_path(windows, kernel, filters, **options),
        "gcv": lambda: sfl.gcv(windows, kernel, **options),
        "evidence's gradient": lambda: gradient(kernel, windows),
        "refine": lambda: sfl.refine(data, field),
        "smooth": lambda: sfl.smooth(model, data),
        "solve_flow": lambda: sfl.solve_flow(data, kernel, sfl.Tikhonov(1e-6)),
        "project": lambda: sfl.project(field, sfl.DivergenceFree(), points=points),
        "model(x)": lambda: model(points),
        "model.std(x)": lambda: model.std(points),
        "model.simulate": lambda: model.simulate(points[0], ts),
        "model.sample": lambda: model.sample(jax.random.key(0)),
        "model.equations": model.equations,
        "save and load": lambda: (sfl.save(folder / "m.sfl", model), sfl.load(folder / "m.sfl")),
    }


def run(shrink):
    model = sfl.fit(swings(SIZES[0]))
    header("Call", *(f"{kind}, {size:,}" for size in SIZES for kind in ("First", "Warm")))
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        both = [
            calls(size // shrink, model, Path(folder))
            for size, folder in zip(SIZES, (small, large), strict=True)
        ]
        for name in both[0]:
            times = (in_turn([each[name]], budget=0.2, least=1) for each in both)
            row(name, *(value for first, warm in times for value in (first[0], warm[0])))
