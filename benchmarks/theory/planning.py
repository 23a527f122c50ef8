"""The planner's choice against a sweep.

The planner sees only a field fitted to a small noisy recording. The sweep records the true system
with other noise, on a grid of steps twice as fine, and scores against the true field.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

import sfl_jax as sfl

from .common import name, table

RUNS = 4
STENCILS = (sfl.AdamsMoulton(1), sfl.CentredAdams(4))
STEPS = 0.02 * 2 ** (np.arange(21) / 4)
SOLVER = sfl.LowRank(48)


class Case(NamedTuple):
    system: str
    noise: float
    budget: dict

    def __str__(self):
        ((kind, size),) = self.budget.items()
        return f"{self.system}, noise {self.noise:g}, {kind} {size:g}"


CASES = (
    *(
        Case(system, noise, {"samples": 256})
        for system in ("van_der_pol", "pendulum")
        for noise in (0.001, 0.01, 0.05)
    ),
    *(Case("van_der_pol", noise, {"duration": 32}) for noise in (0.001, 0.05)),
)


class Result(NamedTuple):
    case: Case
    plan: sfl.theory.Plan
    swept: np.ndarray

    @property
    def achieved(self):
        row, column = self.plan.best
        return float(self.swept[row, 2 * column])

    @property
    def regret(self):
        return self.achieved / float(self.swept.min())


def measure(cases=CASES, stencils=STENCILS, draws=8):
    return [_measure(case, stencils, draws) for case in cases]


def _measure(case, stencils, draws):
    system, rng = sfl.reference.SYSTEMS[case.system], np.random.default_rng(0)
    kernel, noise = sfl.RBF(2.5, 25.0), sfl.Noise(case.noise, stiffness=2.0)
    starts = rng.uniform(system.low, system.high, (RUNS, 2))

    def record(step, count, length):
        clean = sfl.reference.sample(system, starts, step * np.arange(length))
        xs = np.where(np.arange(length)[:, None] < count, clean.xs, np.nan)
        noisy = xs + case.noise * rng.standard_normal((draws, *xs.shape))
        return clean, [sfl.Trajectories(clean.ts, draw) for draw in noisy]

    clean, (first, *_) = record(system.duration / 64, 64, 64)
    pilot = _fit(first, stencils[-1], kernel, noise)
    options = {"stencils": stencils, "steps": STEPS[::2], "solver": SOLVER, "draws": draws}
    key = jax.random.key(1)
    plan = sfl.theory.plan(pilot, first, kernel, noise, key=key, **options, **case.budget)

    counts = np.full(len(STEPS), case.budget.get("samples", 0) // RUNS)
    if "duration" in case.budget:
        counts = (case.budget["duration"] / RUNS / STEPS + 1e-9).astype(int) + 1
    law, swept = sfl.theory.design_law(clean), np.zeros((len(stencils), len(STEPS)))
    for column, (step, count) in enumerate(zip(STEPS, counts, strict=True)):
        for data in record(step, count, counts.max())[1]:
            for row, stencil in enumerate(stencils):
                swept[row, column] += law.distance(_fit(data, stencil, kernel, noise), system) ** 2
    return Result(case, plan, np.sqrt(swept / draws))


@eqx.filter_jit
def _fit(data, stencil, kernel, noise):
    return sfl.solve(sfl.make_windows(data, stencil), kernel, noise=noise, solver=SOLVER)


def report(results):
    header = ["case", "planned", "best in the sweep", "predicted error", "actual", "over the best"]
    header.append("median candidate over the best")
    rows = []
    for result in results:
        plan, (row, column) = result.plan, divmod(result.swept.argmin(), len(STEPS))
        planned = f"{name(plan.stencil)}, {plan.step:.3f}"
        best = f"{name(plan.stencils[row])}, {STEPS[column]:.3f}"
        ratios = result.regret, np.median(result.swept) / result.swept.min()
        errors = plan.error, result.achieved
        rows.append([result.case, planned, best, *errors, *(f"{ratio:.2f}" for ratio in ratios)])
    return table(header, rows)


def plot(results, figure):
    shown = results[1], results[-2]
    for axes, (case, plan, swept) in zip(figure.subplots(1, 2), shown, strict=True):
        for k, stencil in enumerate(plan.stencils):
            axes.loglog(STEPS, swept[k], f"C{k}o", label=f"{name(stencil)}, swept", markersize=4)
            axes.loglog(plan.steps, plan.errors[k], f"C{k}-", label="predicted")
            axes.loglog(plan.steps, plan.bias[k], f"C{k}:", label="its bias term")
        axes.axvline(plan.step, color="k", linewidth=0.8)
        axes.set(title=str(case), xlabel="step", ylabel="field error", ylim=swept.min() / 4)
        axes.set_xticks(STEPS[::4], map(str, STEPS[::4]))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
