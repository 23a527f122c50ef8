"""The protocols of `magi.json` from poor starts, the coverage of intervals, and batches of fits."""

import contextlib
import json
import time
from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import sympy
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import sfl_jax as sfl

from ..speed.common import header, row
from .problems import bounded

# A fit has failed if its path misses by this many times the miss of one started at the truth.
FAILURE = 2.0


class Protocol:
    def __init__(self, entry, sigma):
        self.entry, self.sigma, self.states = entry, sigma, entry["states"]
        self.names, self.truth = (
            list(entry["parameters"]),
            np.array([*entry["parameters"].values()]),
        )
        symbols = {name: sympy.Symbol(name) for name in (*self.states, *self.names)}
        arguments = [[symbols[name] for name in part] for part in (self.states, self.names)]
        rates = [sympy.sympify(e, symbols) for e in entry["rhs"]]
        self.rates = sympy.lambdify(arguments, rates)
        self.jax_rates = sympy.lambdify(arguments, rates, "jax")
        self.ts = np.unique(np.concatenate(list(entry["times"].values())))
        self.is_seen = np.stack([np.isin(self.ts, entry["times"][s]) for s in self.states], axis=1)
        self.is_relative = entry["noise"].startswith("lognormal")
        self.clean = self.path(np.append(self.truth, entry["x0"]))

    def path(self, unknowns):
        values, start = np.split(unknowns, [len(self.names)])
        rates = bounded(lambda _, x: self.rates(x, values))
        with contextlib.suppress(RuntimeError), np.errstate(all="ignore"):
            found = solve_ivp(
                rates, self.ts[[0, -1]], start, "LSODA", self.ts, rtol=1e-8, atol=1e-10
            )
            if found.success:
                return found.y.T
        return np.full((len(self.ts), len(start)), np.nan)

    def draw(self, rng):
        noise = self.sigma * rng.standard_normal(self.clean.shape)
        ys = self.clean * np.exp(noise) if self.is_relative else self.clean + noise
        return np.where(self.is_seen, ys, np.nan)

    def data(self, ys):
        seen = self.is_seen.any(axis=0)
        return sfl.Trajectories(
            self.ts, ys[:, seen], state_names=np.array(self.states)[seen].tolist()
        )

    def fit(self, ys, guess):
        pairs = zip(self.states, self.entry["rhs"], strict=True)
        text = "\n".join(f"d{state}/dt = {rate}" for state, rate in pairs)
        given = {k: sfl.Parameter(x, low=0) for k, x in zip(self.names, guess, strict=True)}
        noise = sfl.Noise(relative=self.sigma) if self.is_relative else None
        return sfl.fit(self.data(ys), sfl.ODE(text, **given), noise=noise)

    def shoot(self, ys, guess, start):
        """Single shooting. It gives the parameters and then the start."""
        count, scale = len(guess), np.log if self.is_relative else np.asarray

        def natural(v):
            return np.append(np.exp(v[:count]), v[count:])

        def residuals(v):
            return (scale(self.path(natural(v))) - scale(ys))[self.is_seen]

        with contextlib.suppress(ValueError), np.errstate(all="ignore"):
            first = np.append(np.log(guess), start)
            return natural(least_squares(residuals, first, max_nfev=100, diff_step=1e-6).x)
        return np.full(count + len(start), np.nan)

    def shoot_in_jax(self, ys, guess):
        """Likewise by Optimistix on Diffrax, where every state is measured. Only the parameters."""
        import optimistix

        def residuals(unknowns, _):
            path = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, x, logs: jnp.array(self.jax_rates(x, jnp.exp(logs)))),
                *(diffrax.Tsit5(), self.ts[0], self.ts[-1], None, *unknowns),
                saveat=diffrax.SaveAt(ts=self.ts),
                stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
                adjoint=diffrax.ForwardMode(),
                max_steps=1000,
                throw=False,
            )
            return jnp.nan_to_num(path.ys - ys, nan=1e6, posinf=1e6, neginf=1e6)

        solver, first = optimistix.LevenbergMarquardt(1e-4, 1e-4), (ys[0], jnp.log(guess))
        found = optimistix.least_squares(residuals, solver, first, max_steps=50, throw=False)
        return jnp.exp(found.value[1])

    def error(self, path):
        return float(
            np.nan_to_num(
                np.sqrt(np.mean(((path - self.clean) / self.clean.std(0)) ** 2)), nan=np.inf
            )
        )


def protocols(folder):
    entries = json.loads((folder / "magi.json").read_text())
    return [Protocol(entry, entry["sigma"][-1]) for entry in entries]


def poor_starts(options):
    header("Protocol", "Draws", "Failures", "Of single shooting", "Path error over the truth's")
    for protocol in protocols(options.data):
        rng, errors = np.random.default_rng(options.seed), []
        for _ in range(options.draws):
            ys, guess = (
                protocol.draw(rng),
                protocol.truth * 100 ** rng.uniform(-1, 1, len(protocol.truth)),
            )
            first = np.nan_to_num(
                ys[protocol.is_seen.argmax(axis=0), np.arange(ys.shape[1])], nan=1
            )
            ours = sfl.smooth(protocol.fit(ys, guess), protocol.data(ys)).xs[0]
            peers = (
                protocol.shoot(ys, *s)
                for s in ((guess, first), (protocol.truth, protocol.clean[0]))
            )
            errors.append([protocol.error(path) for path in (ours, *map(protocol.path, peers))])
        ratios = np.array(errors)[:, :2] / np.array(errors)[:, 2:]
        failures = (ratios > FAILURE).sum(axis=0).tolist()
        row(protocol.entry["name"], options.draws, *failures, float(np.median(ratios[:, 0])))


def coverage(options, draws=200):
    protocol, rng = protocols(options.data)[0], np.random.default_rng(options.seed)
    found = [protocol.fit(protocol.draw(rng), np.ones(3)).parameters for _ in range(draws)]
    truth = protocol.entry["parameters"].items()
    covered = [[each[k].low < x < each[k].high for k, x in truth] for each in found]
    header("Protocol", "Draws", *protocol.names)
    row(protocol.entry["name"], draws, *(f"{share:.1%}" for share in np.mean(covered, axis=0)))


def batch(options, fits=1000, looped=20):
    """From a fitted model's parameters. SciPy is timed on a few, and its time multiplied."""
    protocol, rng = protocols(options.data)[0], np.random.default_rng(options.seed)
    model, ys = (
        protocol.fit(protocol.draw(rng), np.ones(3)),
        np.stack([protocol.draw(rng) for _ in range(fits)]),
    )
    guess, data = (
        np.array([model.parameters[k].value for k in protocol.names]),
        protocol.data(ys[0]),
    )
    order = np.array([list(model.parameters).index(name) for name in protocol.names])

    @jax.jit
    @jax.vmap
    def refit(ys):
        return sfl.refine(eqx.tree_at(lambda data: data.xs, data, ys[None]), model).law.values[
            order
        ]

    def timed(fn):
        start = time.perf_counter()
        values = np.asarray(fn())[:looped, : len(guess)]
        return time.perf_counter() - start, float(np.sqrt(np.mean((values - protocol.truth) ** 2)))

    peer = jax.jit(jax.vmap(lambda ys: protocol.shoot_in_jax(ys, guess)))
    header("Method", "Fits", "First call, s", "Warm, s", f"RMSE of the first {looped}")
    for name, fn in (("sfl_jax", refit), ("Optimistix", peer)):
        row(name, fits, timed(partial(fn, ys))[0], *timed(partial(fn, ys)))
    loop, error = timed(lambda: [protocol.shoot(y, guess, y[0]) for y in ys[:looped]])
    row("SciPy", fits, "-", loop * fits / looped, error)
