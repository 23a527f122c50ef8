"""The estimation problems of `mechanistic.json`, as equations and tables."""

import collections
import itertools
import json
import re

import numpy as np
import sympy
from scipy.integrate import solve_ivp

import sfl_jax as sfl

# A problem without finite bounds starts within this many decades of one.
OPEN_DECADES = 2


def bounded(rates, most=20_000):
    """LSODA has no limit of its own, and a poor start can hold it for minutes."""
    count = itertools.count()

    def counted(*arguments):
        if next(count) > most:
            raise RuntimeError("The integration takes too many steps.")
        return rates(*arguments)

    return counted


class Problem:
    def __init__(self, entry):
        self.entry, self.name = entry, entry["name"].split("_")[entry["name"][:4] == "COPS"]
        self.rows = entry["measurements"]
        self.sigmas = {row[4] for row in self.rows if isinstance(row[4], str)}
        self.free = {k: v for k, v in entry["estimated"].items() if k not in self.sigmas}
        self.outputs = list(entry["observables"])

    def random_start(self, rng):
        def draw(bounds):
            if bounds["scale"] == "log10":
                return 10 ** rng.uniform(*np.log10([bounds["lower"], bounds["upper"]]))
            return 10 ** rng.uniform(-OPEN_DECADES, OPEN_DECADES)

        return {name: draw(bounds) for name, bounds in self.free.items()}

    def formula(self, output):
        observable = self.entry["observables"][output]
        formula = observable["formula"]
        return f"log10({formula})" if observable["transform"] == "log10" else formula

    def measured(self, row):
        is_log = self.entry["observables"][row[2]]["transform"] == "log10"
        return np.log10(row[3]) if is_log else row[3]

    def as_ode(self, start):
        """Conditions are runs, and the input `in_k` is one in run k alone."""
        entry, conditions = self.entry, list(self.entry["conditions"].values())

        def by_run(values):
            if len(set(values)) == 1:
                return str(values[0])
            return " + ".join(f"in_{k}*({value})" for k, value in enumerate(values) if value)

        lines = [f"d{x}/dt = {rate}" for x, rate in zip(entry["states"], entry["rhs"], strict=True)]
        for k, state in enumerate(entry["states"]):
            lines.append(f"{state}(0) = {by_run([c['x0'][k] for c in conditions])}")
        lines += [
            f"{k} = {by_run([c['set'][k] for c in conditions])}" for k in conditions[0]["set"]
        ]
        for k, output in enumerate(self.outputs):
            lines += [f"out_{k} = {self.formula(output)}"] + [f"std(out_{k}) = sd_{k}"] * (
                not self.sigmas
            )
        text = "\n".join(lines)
        given = {k: x for k, x in entry["fixed"].items() if re.search(rf"\b{k}\b", text)}
        for name, bounds in self.free.items():
            given[name] = sfl.Parameter(start[name], bounds["lower"], bounds["upper"])
        return sfl.ODE(text, **given)

    def as_data(self):
        """Each output has a column, and an input for its noise. Replicates get further rows."""
        conditions, width, runs = list(self.entry["conditions"]), len(self.outputs), []
        for k, condition in enumerate(conditions):
            table, repeats = {}, collections.Counter()
            for row in (row for row in self.rows if row[0] == condition):
                repeats[row[1], row[2]] += 1
                blank = np.repeat([[np.nan], [1.0]], width, axis=1)
                cells = table.setdefault((row[1], repeats[row[1], row[2]]), blank)
                deviation = 1.0 if self.sigmas else row[4]
                cells[:, self.outputs.index(row[2])] = self.measured(row), deviation
            ys, sds = np.stack([table[key] for key in sorted(table)], axis=1)
            marks = np.tile(np.eye(len(conditions))[k], (len(ys), 1))
            runs.append(([t for t, _ in sorted(table)], ys, np.hstack([sds, marks])))
        ts, ys, us = map(list, zip(*runs, strict=True))
        return sfl.Trajectories(
            [np.array(t, float) for t in ts],
            ys,
            us,
            input_mode="held",
            state_names=[f"out_{k}" for k in range(len(self.outputs))],
            input_names=[
                *(f"sd_{k}" for k in range(width)),
                *(f"in_{k}" for k in range(len(conditions))),
            ],
        )

    def symbolic(self):
        """For each condition: rates, start and outputs in SymPy, and its rows."""
        entry = self.entry
        names = [*entry["states"], *self.free, *entry["fixed"], "t"]
        for condition, setting in entry["conditions"].items():
            known = {name: sympy.Symbol(name) for name in names} | entry["fixed"]
            known["log10"] = lambda x: sympy.log(x, 10)
            known |= {k: sympy.sympify(v, known) for k, v in setting["set"].items()}
            parts = entry["rhs"], setting["x0"], map(self.formula, self.outputs)
            rows = [row for row in self.rows if row[0] == condition]
            yield *([sympy.sympify(text, known) for text in part] for part in parts), rows

    def scipy_misses(self, rtol=1e-8):
        """A function from the free parameters to measured minus predicted, in the rows' order."""
        x, p = (sympy.symbols(list(names)) for names in (self.entry["states"], self.free))
        t, runs = sympy.Symbol("t"), []
        for rates, start, outputs, rows in self.symbolic():
            slopes = sympy.Matrix(rates).jacobian(x).tolist()
            functions = [sympy.lambdify((t, x, p), e) for e in (rates, slopes, start, outputs)]
            runs.append((*functions, rows))

        def misses(values):
            found = {}
            for rates, slopes, start, outputs, rows in runs:
                ts = np.unique([0, *(row[1] for row in rows)])
                x0 = np.array(start(0, [0] * len(x), values), float)
                options = {"jac": slopes, "rtol": rtol, "atol": rtol * 1e-4, "args": (values,)}
                try:
                    path = solve_ivp(bounded(rates), (0, ts[-1]), x0, "LSODA", ts, **options)
                except RuntimeError:
                    path = None
                if path is None or not path.success:
                    return np.full(len(self.rows), np.nan)
                at = {t: outputs(t, x, values) for t, x in zip(ts, path.y.T, strict=True)}
                for row in rows:
                    found[id(row)] = self.measured(row) - at[row[1]][self.outputs.index(row[2])]
            return np.array([found[id(row)] for row in self.rows], float)

        return misses

    def deviations(self, misses):
        """As stated, or else the likeliest for these misses."""
        groups = np.array([str(row[4]) for row in self.rows])
        best = {name: np.sqrt(np.mean(misses[groups == name] ** 2)) for name in self.sigmas}
        return np.array([best.get(row[4], row[4]) for row in self.rows], float)

    def objective(self, misses):
        if self.entry["objective"] == "sum_of_squares":
            return float(misses @ misses)
        sigmas = self.deviations(misses)
        logs = [np.log(r[3] * np.log(10)) for r in self.rows if self.measured(r) != r[3]]
        return float(np.sum((misses / sigmas) ** 2 + np.log(2 * np.pi * sigmas**2)) / 2 + sum(logs))

    def is_solved(self, objective):
        best = self.entry["best_known"]
        return objective <= (best + 1.92 if self.entry["objective"] == "nll" else best * 1.001)


def load(folder):
    return [Problem(entry) for entry in json.loads((folder / "mechanistic.json").read_text())]
