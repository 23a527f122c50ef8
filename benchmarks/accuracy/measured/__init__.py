"""Measured data. Each module starts with its `fit_*` functions, which state the structure."""

from . import input_output, mocap, pendulum, small_series


def cases(folder, seed):
    modules = (pendulum, input_output, mocap, small_series)
    return [case for module in modules for case in module.cases(folder, seed)]
