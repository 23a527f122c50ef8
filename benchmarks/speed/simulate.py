"""Rollouts of a fitted Van der Pol model beside PySINDy's `simulate`, at one tolerance.

PySINDy takes one start at a time, so it is timed on one start in fifty and its time multiplied
to match. The error is the largest gap from a tight integration of each one's own model.
"""

import jax
import numpy as np
import pysindy

import sfl_jax as sfl

from .common import header, in_turn, row, verdict

STARTS, EVERY = 1000, 50
TS = np.linspace(0, 8, 101)
TOLERANCE, TIGHT = 1e-8, 1e-10


def run(shrink):
    data = sfl.reference.van_der_pol.sample(jax.random.key(0), samples=200, noise=0.01)
    starts = np.random.default_rng(0).uniform(-2, 2, (STARTS // shrink, 2))
    sindy = pysindy.SINDy(feature_library=pysindy.PolynomialLibrary(3))
    sindy.fit(list(np.asarray(data.xs)), t=list(np.asarray(data.ts)))
    models = {"sparse": sfl.fit(data), "RBF kernel": sfl.fit(data, kernel=sfl.RBF())}

    def ours(model, tolerance=TOLERANCE):
        rollout = model.simulate(starts, TS, rtol=tolerance, atol=tolerance)
        assert rollout.ok.all(), rollout.message
        return np.asarray(rollout.xs)

    def theirs(some, tolerance=TOLERANCE):
        options = {"method": "LSODA", "rtol": tolerance, "atol": tolerance}
        return np.stack([sindy.simulate(x0, TS, integrator_kws=options) for x0 in some])

    calls = [lambda model=model: ours(model) for model in models.values()]
    first, warm = in_turn([*calls, lambda: theirs(starts[::EVERY])], least=1)
    header("Model", "Starts", "First call, s", "Warm, s", "Error", "Warm speed-up")
    for k, (name, model) in enumerate(models.items()):
        error = np.abs(ours(model) - ours(model, TIGHT))[:3].max()
        row(name, len(starts), first[k], warm[k], error, EVERY * warm[-1] / warm[k])
    error = np.abs(theirs(starts[:3]) - theirs(starts[:3], TIGHT)).max()
    row("PySINDy", len(starts), EVERY * first[-1], EVERY * warm[-1], error, "-")
    verdict("20 times for the default model", EVERY * warm[-1] >= 20 * warm[0])
