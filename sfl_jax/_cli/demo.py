import time

import numpy as np
import typer
from scipy.integrate import solve_ivp

from .. import _fit
from .._data import Trajectories
from ..reference import field_error, van_der_pol

_RUNS, _SAMPLES, _NOISE = 8, 64, 0.02


def run_demo() -> None:
    began, rng = time.perf_counter(), np.random.default_rng(0)
    typer.echo(
        f"Truth:\ndx/dt = v\ndv/dt = -x + 1.5*v - 1.5*x**2*v\n\n"
        f"Fitting {_RUNS} runs of {_SAMPLES} irregular samples with {_NOISE:.0%} noise. "
        "Most of the time goes into compiling.\n"
    )
    model = _fit.fit(measurements(rng))
    grid = np.linspace(0, van_der_pol.duration, _SAMPLES)
    fresh = np.stack([_true_path(rng, grid) for _ in range(_RUNS)])
    # Fixed steps compile sooner than adaptive ones.
    gaps = np.asarray(model.simulate(fresh[:, 0], grid, dt=0.02).xs) - fresh
    rollout_error = np.sqrt(np.mean((gaps / fresh.std(axis=(0, 1))) ** 2))
    error = field_error(model, van_der_pol, Trajectories(grid, fresh))
    typer.echo(
        f"Learned:\n{model.equations()}\n\n"
        f"On {_RUNS} new runs without noise:\n"
        f"Field error: {error:.2%} of the field's size\n"
        f"Rollout error: {rollout_error:.2%} of each state's spread\n\n"
        f"That took {time.perf_counter() - began:.0f} s. For your own data: sfl fit TABLE"
    )


def measurements(rng: np.random.Generator) -> Trajectories:
    ts = np.sort(rng.uniform(0, van_der_pol.duration, (_RUNS, _SAMPLES)), axis=1)
    xs = np.stack([_true_path(rng, times) for times in ts])
    xs += _NOISE * xs.std(axis=(0, 1)) * rng.standard_normal(xs.shape)
    return Trajectories(ts, xs, state_names=("x", "v"))


def _true_path(rng: np.random.Generator, ts: np.ndarray) -> np.ndarray:
    """From a random start. SciPy has nothing to compile."""
    start = rng.uniform(van_der_pol.low, van_der_pol.high)
    span, options = (ts[0], ts[-1]), {"method": "DOP853", "rtol": 1e-9, "atol": 1e-9}
    return solve_ivp(lambda _, x: van_der_pol.rates(*x), span, start, t_eval=ts, **options).y.T
