"""Systems with one input and one measured output, from nonlinearbenchmark.org."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..case import SFL, Case, timed
from ..rollout import covered, rmse, trust

# The arrow's amplitude leaves the training range after this many samples.
ARROW_WITHIN_RANGE = 32_000
# Of each run of the coupled drives, this many samples train and the rest test.
DRIVES_TRAINING = 400


def fit_silverbox(data):
    import sfl_jax as sfl

    return sfl.fit(data, order=2)


def fit_cascaded_tanks(data):
    import sfl_jax as sfl

    return sfl.fit(data, hidden=1)


def fit_emps(data):
    """Stated: a force linear in the input, and friction that is smooth but for a jump at rest."""
    import jax.numpy as jnp

    import sfl_jax as sfl

    friction = {"sign(v)": lambda x: jnp.tanh(x[1] / 1e-4)}
    kernel = sfl.Terms(1, custom=friction, coords=[1, 2]) + sfl.RBF(coords=1)
    return sfl.fit(data, order=2, kernel=kernel)


def fit_stated_emps(data):
    """Stated: a force linear in the input, with viscous and Coulomb friction."""
    import sfl_jax as sfl

    text = "dx0/dt = v\ndv/dt = gain*u0 - viscous*v - coulomb*tanh(v/0.002) - offset"
    return sfl.fit(data, sfl.ODE(text))


def fit_coupled_drives(data):
    import sfl_jax as sfl

    return sfl.fit(data, hidden=2)


def fit_bouc_wen(data):
    import sfl_jax as sfl

    return sfl.fit(data, order=2, hidden=1)


class Record(NamedTuple):
    ts: np.ndarray
    ys: np.ndarray
    us: np.ndarray
    input_mode: str

    def trajectories(self, samples=None):
        import sfl_jax as sfl

        head = slice(samples)
        return sfl.Trajectories(
            self.ts[head], self.ys[head], self.us[head], input_mode=self.input_mode
        )


def load_records(path, input_mode):
    return {
        name: Record(
            rows["t"].to_numpy(float), rows[["y"]].to_numpy(), rows[["u"]].to_numpy(), input_mode
        )
        for name, rows in pd.read_csv(path).groupby("trajectory")
    }


def free_run_errors(model, record, given):
    """Output errors of a simulation that has seen only the first `given` outputs."""
    predicted = model.score(record.trajectories(), lead=given).predicted
    return predicted[0, given : len(record.ts), 0] - record.ys[given:, 0]


def in_band(model, record, given):
    return covered(model, record.trajectories(given), *(part[given:] for part in record[:3]))


def score_silverbox(folder, given=50):
    records = load_records(folder / "silverbox.csv", "smooth")
    model, seconds = timed(fit_silverbox, records["train"].trajectories())
    multisine = free_run_errors(model, records["test_multisine"], given)
    arrow = free_run_errors(model, records["test_arrow"], given)
    return {
        "multisine_rmse_mV": 1e3 * rmse(multisine, 0),
        "arrow_rmse_mV": 1e3 * rmse(arrow, 0),
        "early_arrow_rmse_mV": 1e3 * rmse(arrow[: ARROW_WITHIN_RANGE - given], 0),
        "seconds": seconds,
    } | trust(model, in_band(model, records["test_multisine"], given))


def score_cascaded_tanks(folder, given=50):
    records = load_records(folder / "cascaded_tanks.csv", "held")
    model, seconds = timed(fit_cascaded_tanks, records["train"].trajectories())
    scores = {"rmse_V": rmse(free_run_errors(model, records["test"], given), 0), "seconds": seconds}
    return scores | trust(model, in_band(model, records["test"], given))


def score_emps(fit, folder, given=20):
    records = load_records(folder / "emps.csv", "held")
    model, seconds = timed(fit, records["train"].trajectories())
    errors = free_run_errors(model, records["test"], given)
    scores = {"rmse_mm": 1e3 * rmse(errors, 0), "seconds": seconds}
    return scores | trust(model, in_band(model, records["test"], given))


def score_coupled_drives(folder, given=10):
    import sfl_jax as sfl

    records = load_records(folder / "ced.csv", "held")
    ts, ys, us = ([record[k][:DRIVES_TRAINING] for record in records.values()] for k in range(3))
    model, seconds = timed(fit_coupled_drives, sfl.Trajectories(ts, ys, us, input_mode="held"))
    scores, hits = {}, []
    for name, record in records.items():
        test = Record(*(values[DRIVES_TRAINING:] for values in record[:3]), "held")
        scores[f"{name}_rmse"] = rmse(free_run_errors(model, test, given), 0)
        hits.append(in_band(model, test, given))
    return scores | {"seconds": seconds} | trust(model, *hits)


def score_bouc_wen(folder, given=300):
    records = load_records(folder / "bouc_wen.csv", "smooth")
    model, seconds = timed(fit_bouc_wen, records["train"].trajectories())
    scores = {"rmse_m": rmse(free_run_errors(model, records["test"], given), 0), "seconds": seconds}
    return scores | trust(model, in_band(model, records["test"], given))


def cases(folder, seed):
    return [
        Case("silverbox", seed, {SFL: partial(score_silverbox, folder)}),
        Case("cascaded_tanks", seed, {SFL: partial(score_cascaded_tanks, folder)}),
        Case("emps", seed, {SFL: partial(score_emps, fit_emps, folder)}),
        Case("emps_stated", seed, {SFL: partial(score_emps, fit_stated_emps, folder)}),
        Case("coupled_drives", seed, {SFL: partial(score_coupled_drives, folder)}),
        Case("bouc_wen", seed, {SFL: partial(score_bouc_wen, folder)}),
    ]
