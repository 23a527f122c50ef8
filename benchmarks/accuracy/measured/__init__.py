"""Measured data. Each module loads its data, states its structure and scores its rollouts."""

from . import input_output, lab, mocap, pendulum, small_series


def cases(folder, seed):
    modules = (pendulum, input_output, mocap, small_series, lab)
    return [case for module in modules for case in module.cases(folder, seed)]
