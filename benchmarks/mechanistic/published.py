"""Eight published problems, from random starts."""

import contextlib
import io
import time

import numpy as np

import sfl_jax as sfl

from ..speed.common import header, row
from . import problems
from .peers import PEERS


class CompileClock:
    """The processor time that JAX has spent tracing and compiling."""

    def __init__(self):
        import jax.monitoring

        self.spans = []
        jax.monitoring.register_event_time_span_listener(self._add)

    def _add(self, event, start, end, **_):
        if "compile" in event:
            self.spans.append((start, end))

    def timed(self, fn, *arguments):
        """The result, the seconds without compiling, and those with it."""
        self.spans.clear()
        start, busy, reached = time.time(), 0.0, 0.0
        result = fn(*arguments)
        for begin, end in sorted(self.spans):  # Traces are nested.
            busy, reached = busy + max(end - max(begin, reached), 0), max(reached, end)
        return result, time.time() - start - busy, time.time() - start


def objective(problem, values):
    with np.errstate(all="ignore"):
        return problem.objective(problem.scipy_misses()(list(values)))


def run(options):
    clock = CompileClock()
    header("Problem", "Best known", "sfl_jax", "Solved", "s", "With compiling", *options.peers)
    for problem in problems.load(options.data):
        if options.cases and problem.name not in options.cases:
            continue
        ode = problem.as_ode(problem.random_start(np.random.default_rng(options.seed)))
        model, seconds, whole = clock.timed(sfl.fit, problem.as_data(), ode)
        found = objective(problem, (model.parameters[name].value for name in problem.free))
        peers = [_time_to_solution(problem, PEERS[name], clock, options) for name in options.peers]
        best, solved = problem.entry["best_known"], "yes" if problem.is_solved(found) else "no"
        row(problem.name, f"{best:.6g}", f"{found:.6g}", solved, seconds, whole, *peers)


def _time_to_solution(problem, peer, clock, options):
    """Seconds over solutions, from the start that sfl_jax got and then further ones."""
    rng, fit, spent, solved, starts = np.random.default_rng(options.seed), peer(problem), 0.0, 0, 0

    def attempt(start):
        quiet = contextlib.redirect_stderr(io.StringIO())  # CasADi prints each failed step.
        with contextlib.suppress(ValueError, RuntimeError), np.errstate(all="ignore"), quiet:
            return fit(np.array(list(start.values())))

    while spent < options.budget and solved < 5:
        values, seconds, _ = clock.timed(attempt, problem.random_start(rng))
        solved += values is not None and problem.is_solved(objective(problem, values))
        spent, starts = spent + seconds, starts + 1
    return (f"{spent / solved:.3g}" if solved else f"over {spent:.0f}") + f" ({solved} of {starts})"
