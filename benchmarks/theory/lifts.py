"""The two lifts from a learned flow, beside a direct solve for the field."""

import jax
import numpy as np

import sfl_jax as sfl

from .common import table

METHODS = ("`lift()`", "`lift('limit')`", "`solve`")


def measure():
    """The relative field error on 8 runs of 64 samples, by case."""
    kernel, errors = sfl.RBF(2.5), {}
    for name in ("pendulum", "driven_pendulum"):
        system = sfl.reference.SYSTEMS[name]
        clean = system.sample(jax.random.key(0))
        for noise, lam in ((0.0, 1e-9), (0.01, 1e-5)):
            data, filter = system.sample(jax.random.key(0), noise=noise), sfl.Tikhonov(lam)
            flow = sfl.solve_flow(data, kernel, filter)
            direct = sfl.solve(sfl.make_windows(data), kernel, filter)
            errors[f"{name}, {noise:.0%} noise"] = [
                sfl.reference.field_error(field, system, clean)
                for field in (flow.lift(), flow.lift("limit"), direct)
            ]
    return errors


def report(errors):
    return table(["case", *METHODS], [[case, *row] for case, row in errors.items()])


def plot(errors, figure):
    axes = figure.subplots()
    for method, column in zip(METHODS, np.transpose(list(errors.values())), strict=True):
        axes.semilogx(column, list(errors), "o", label=method.strip("`"))
    axes.set(xlabel="relative field error")
    axes.legend()
