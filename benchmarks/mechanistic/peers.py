"""Least squares on ODE solvers. Each takes a problem and gives a function from a start to a fit.

All search the logarithms of the parameters, within the problem's bounds.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import sympy
from scipy.optimize import least_squares

_STEPS = 100


def _bounds(problem):
    pairs = [(b["lower"] or 1e-12, b["upper"] or 1e12) for b in problem.free.values()]
    return np.log(pairs).T


def _reweighted(problem, solve, misses):
    """Where several noise levels are unknown, it is solved again with the first fit's."""

    def fit(start):
        logs, deviations = np.log(start), problem.deviations(np.ones(len(problem.rows)))
        for _ in range(1 + (len(problem.sigmas) > 1)):
            logs = np.clip(solve(logs, deviations), *_bounds(problem))
            deviations = problem.deviations(misses(logs))
        return np.exp(logs)

    return fit


def scipy_shooting(problem):
    misses = problem.scipy_misses()

    def solve(logs, deviations):
        def residuals(logs):
            return misses(np.exp(logs)) / deviations

        options = {"bounds": _bounds(problem), "max_nfev": _STEPS, "diff_step": 1e-5}
        return least_squares(residuals, logs, **options).x

    return _reweighted(problem, solve, lambda logs: misses(np.exp(logs)))


def _runs(problem, modules):
    """Each run's three functions of `(t, x, p)`, its times, and where its rows lie."""
    x, p = (sympy.symbols(list(names)) for names in (problem.entry["states"], problem.free))
    for *expressions, rows in problem.symbolic():
        functions = [sympy.lambdify((sympy.Symbol("t"), x, p), e, modules) for e in expressions]
        ts = np.unique([0.0, *(row[1] for row in rows)])
        places = [(np.searchsorted(ts, r[1]), problem.outputs.index(r[2])) for r in rows]
        numbers = [next(k for k, other in enumerate(problem.rows) if other is r) for r in rows]
        yield *functions, ts, np.array(places).T, np.array(numbers)


def optimistix_shooting(problem):
    import optimistix

    runs, states = list(_runs(problem, "jax")), len(problem.entry["states"])
    measured = np.array([problem.measured(row) for row in problem.rows])

    @jax.jit
    def misses(logs):
        p, found = jnp.exp(jnp.clip(logs, *_bounds(problem))), jnp.zeros(len(measured))
        for rates, start, outputs, ts, places, numbers in runs:
            path = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, x, p, rates=rates: jnp.array(rates(t, x, p), float)),
                diffrax.Kvaerno5(),
                *(0, ts[-1], None, jnp.array(start(0, [0] * states, p), float), p),
                saveat=diffrax.SaveAt(ts=ts),
                stepsize_controller=diffrax.PIDController(1e-6, 1e-10),
                adjoint=diffrax.ForwardMode(),
                max_steps=2000,
                throw=False,
            )
            ys = jax.vmap(lambda t, x, outputs=outputs: jnp.array(outputs(t, x, p)))(ts, path.ys)
            found = found.at[numbers].set(ys[tuple(places)])
        return jnp.nan_to_num(measured - found, nan=1e10, posinf=1e10, neginf=1e10)

    @jax.jit
    def solve(logs, deviations):
        solver = optimistix.LevenbergMarquardt(1e-7, 1e-7)
        options = {"max_steps": _STEPS, "throw": False}
        return optimistix.least_squares(
            lambda v, _: misses(v) / deviations, solver, logs, **options
        ).value

    return _reweighted(problem, solve, lambda logs: np.asarray(misses(logs)))


def casadi_multiple_shooting(problem):
    """A state at each sample, CVODES between them, and IPOPT with the Gauss-Newton Hessian."""
    import casadi as ca

    states, count = len(problem.entry["states"]), len(problem.free)
    t, x, p, h = (ca.SX.sym(name, n) for name, n in zip("txph", (2, states, count, 1), strict=True))
    logs, deviations = ca.MX.sym("logs", count), ca.MX.sym("deviations", len(problem.rows))
    unknowns, gaps, misses, guesses = [logs], [], [None] * len(problem.rows), []
    quiet = {"disable_internal_warnings": True, "show_eval_warnings": False, "max_num_steps": 2000}
    runs = _runs(problem, [{"exp": ca.exp, "log": ca.log}, "math"])
    for *functions, ts, places, numbers in runs:
        arguments = t[0], ca.vertsplit(x), ca.vertsplit(ca.exp(p))
        rates, start, outputs = (
            ca.Function("f", [t, x, p], [ca.vertcat(*f(*arguments))]) for f in functions
        )
        system = {
            "x": ca.vertcat(t[0], x),
            "p": ca.vertcat(p, h),
            "ode": h * ca.vertcat(1, rates(ca.vertcat(t[0], 0), x, p)),
        }
        step = ca.integrator("step", "cvodes", system, 0, 1, quiet)
        nodes = [ca.MX.sym("x", states) for _ in ts[1:]]
        path, first = [start(0, 0, logs), *nodes], ca.Function("first", [logs], [start(0, 0, logs)])
        for k, node in enumerate(nodes):
            gaps.append(
                step(x0=ca.vertcat(ts[k], path[k]), p=ca.vertcat(logs, ts[k + 1] - ts[k]))["xf"][1:]
                - node
            )
        known = np.full((len(ts), states), np.nan)
        for (k, output), number in zip(places.T, numbers, strict=True):
            misses[number] = (
                problem.measured(problem.rows[number]) - outputs(ts[k], path[k], logs)[output]
            )
            formula = problem.entry["observables"][problem.outputs[output]]["formula"]
            if formula in problem.entry["states"]:
                known[k, problem.entry["states"].index(formula)] = problem.rows[number][3]
        unknowns += nodes
        guesses.append((known[1:], first))
    unknowns, gaps, residuals = (
        ca.vertcat(*unknowns),
        ca.vertcat(*gaps),
        ca.vertcat(*misses) / deviations,
    )
    slopes, weight = ca.jacobian(residuals, unknowns), ca.MX.sym("weight")
    inputs = [unknowns, deviations, weight, ca.MX.sym("duals", gaps.shape[0])]
    options = {
        "hess_lag": ca.Function("hess_lag", inputs, [weight * ca.triu(slopes.T @ slopes)]),
        "ipopt": {"print_level": 0, "sb": "yes", "max_iter": _STEPS, "max_cpu_time": 10.0},
        "print_time": False,
        "show_eval_warnings": False,
    }
    program = {"x": unknowns, "p": deviations, "f": ca.sumsqr(residuals) / 2, "g": gaps}
    solver = ca.nlpsol("solver", "ipopt", program, options)

    def solve(logs, deviations):
        # Measured states start at their measurements, and the others at the start of the run.
        nodes = np.concatenate(
            [np.where(np.isnan(k), np.ravel(f(logs)) + 1e-3, k).ravel() for k, f in guesses]
        )
        low, high = (
            np.append(b, far + 0 * nodes)
            for b, far in zip(_bounds(problem), (-np.inf, np.inf), strict=True)
        )
        found = solver(x0=np.append(logs, nodes), p=deviations, lbx=low, ubx=high, lbg=0, ubg=0)
        return np.ravel(found["x"])[:count]

    exact = problem.scipy_misses()
    return _reweighted(problem, solve, lambda logs: exact(np.exp(logs)))


PEERS = {
    "SciPy": scipy_shooting,
    "Optimistix": optimistix_shooting,
    "CasADi": casadi_multiple_shooting,
}
