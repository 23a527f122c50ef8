"""Bias against step size, on noise-free Diffrax flows with irregular steps."""

from typing import NamedTuple

import numpy as np

import sfl_jax as sfl

from .common import CUBIC, SYSTEM, grid, name, rms, short_runs, slope, table, true_rates

STENCILS = (
    *map(sfl.AdamsBashforth, (1, 2, 3, 4)),
    *map(sfl.AdamsMoulton, (1, 2, 3)),
    *map(sfl.BDF, (1, 2, 3, 4)),
)
STEPS = 0.02 / 2 ** np.arange(4)


class Result(NamedTuple):
    stencil: sfl.AbstractStencil
    residuals: np.ndarray
    errors: np.ndarray
    share_of_lemma: float | None

    @property
    def slopes(self):
        return slope(STEPS, self.residuals), slope(STEPS, self.errors)


def measure(stencils=STENCILS, with_lemma=True):
    flows = [short_runs(np.random.default_rng(0), 64, 6, step, spread=0.3) for step in STEPS]
    return [_measure(stencil, flows, with_lemma) for stencil in stencils]


def _measure(stencil, flows, with_lemma):
    residuals, errors, share, queries = [], [], None, grid()
    for data in flows:
        windows = sfl.make_windows(data, stencil, fallback=False)
        valid = np.asarray(windows.valid)
        # The newest `alpha` is 1, so the newest `a` is what rate form multiplied the row by.
        raw = np.asarray(sfl.residual(windows, SYSTEM))[valid] / np.asarray(windows.a)[valid, -1:]
        residuals.append(rms(raw))
        field = sfl.solve(windows, CUBIC, sfl.Tikhonov(1e-14))
        errors.append(rms(np.subtract(field(queries), true_rates(queries))))
        # At shorter steps the fourth-order residuals reach the integrator's own error.
        if with_lemma and share is None:
            lemma = sfl.theory.truncation(windows, SYSTEM)
            share = float(np.max(lemma.residual / lemma.bound))
    return Result(stencil, np.array(residuals), np.array(errors), share)


def report(results):
    header = ["stencil", "p", "raw residual slope", "field error slope", "residual / Lemma 2, max"]
    rows = [
        [
            name(r.stencil),
            r.stencil.order,
            *(f"{s:.2f}" for s in r.slopes),
            f"{r.share_of_lemma:.4f}",
        ]
        for r in results
    ]
    return table(header, rows)


def plot(results, figure):
    left, right = figure.subplots(1, 2)
    styles = {sfl.AdamsBashforth: "o-", sfl.AdamsMoulton: "s--", sfl.BDF: "^:"}
    for stencil, residuals, errors, _ in results:
        style = f"C{stencil.order - 1}{styles[type(stencil)]}"
        left.loglog(STEPS, residuals, style)
        right.loglog(STEPS, errors, style, label=name(stencil))
    left.set(xlabel="mean step", ylabel="raw residual")
    right.set(xlabel="mean step", ylabel="field error")
    for axes in (left, right):
        axes.set_xticks(STEPS, map(str, STEPS))
    figure.legend(loc="outside right center")
