"""Measured data. Each module loads its data, states its structure and scores its rollouts."""

from functools import partial
from unittest import mock

import equinox as eqx
import numpy as np

import sfl_jax as sfl

from ..case import SFL
from . import input_output, lab, mocap, pendulum, small_series

# The same fit after each measurement has been changed by about one part in a billion.
PERTURBED = "perturbed"


def score_perturbed(score, fit=sfl.fit):
    def perturbed_fit(data, *arguments, **options):
        xs = data.xs * (1 + 1e-9 * np.random.default_rng(0).standard_normal(data.xs.shape))
        return fit(eqx.tree_at(lambda data: data.xs, data, xs), *arguments, **options)

    with mock.patch.object(sfl, "fit", perturbed_fit):
        return score()


def cases(folder, seed):
    modules = (pendulum, input_output, mocap, small_series, lab)
    found = [case for module in modules for case in module.cases(folder, seed)]
    for case in found:
        case.methods[PERTURBED] = partial(score_perturbed, case.methods[SFL])
    return found
