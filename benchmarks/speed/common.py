"""Data, clocks and tables."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import sfl_jax as sfl

NOISE = 0.02
RUN_WINDOWS = 250
_DISTINCT_RUNS = 4000


def swings(windows, dtype=float):
    """Noisy pendulum runs. Past a million windows the paths repeat, with fresh noise."""
    runs = max(windows // RUN_WINDOWS, 1)
    clean = sfl.reference.pendulum.sample(
        jax.random.key(0), runs=min(runs, _DISTINCT_RUNS), samples=RUN_WINDOWS + 1
    )
    which = np.arange(runs) % _DISTINCT_RUNS
    xs = np.asarray(clean.xs, dtype)[which]
    xs += NOISE * np.random.default_rng(0).standard_normal(xs.shape, np.dtype(dtype))
    return sfl.Trajectories(np.asarray(clean.ts)[which], xs)


def field_error(field):
    """Relative RMS, on fresh runs of the pendulum."""
    states = np.reshape(sfl.reference.pendulum.sample(jax.random.key(1)).xs, (-1, 2))
    rates = sfl.reference.pendulum(states)
    return float(np.linalg.norm(field(states) - rates) / np.linalg.norm(rates))


def seconds(fn, *arguments):
    start = time.perf_counter()
    jax.block_until_ready(fn(*arguments))
    return time.perf_counter() - start


def in_turn(calls, budget=4.0, least=2):
    """First and median warm times, taken in turn so that all see the same machine."""
    first, warm = [seconds(call) for call in calls], []
    while len(warm) < least or (len(warm) < 50 and np.sum(warm) < budget):
        warm.append([seconds(call) for call in calls])
    return first, np.median(warm, axis=0)


def _measured(fn, *arguments):
    jax.config.update("jax_enable_x64", True)
    result = fn(*arguments)
    with open("/proc/self/status") as status:  # `ru_maxrss` would count the parent's peak too.
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return result, peak / 2**20


def in_fresh_process(fn, *arguments):
    """Its result, and the process's peak memory in GiB. Nothing is compiled there yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, fn, *arguments).result()


def header(*names):
    print(f"| {' | '.join(names)} |\n|{'---|' * len(names)}")


def row(*cells):
    def text(cell):
        if isinstance(cell, str):
            return cell
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:.3g}"

    print(f"| {' | '.join(map(text, cells))} |", flush=True)


def verdict(target, met):
    print(f"\nTarget, {target}: {'met' if met else 'missed'}.", flush=True)
