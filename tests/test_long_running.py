"""Programs that run for long, in several threads, or on another device than the default."""

import gc
import threading
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from sfl_jax._fit.threads import one_blas_thread
from sfl_jax._numerics import compiling, device, streaming


def test_old_programs_are_freed_and_recent_ones_kept(monkeypatch):
    monkeypatch.setattr(compiling, "MOST_OPERATIONS", 10)
    monkeypatch.setattr(compiling, "_programs", compiling._Programs())
    traced, held = [], []

    @compiling.compiled
    def program(x):
        traced.append(len(x))
        constant = np.ones(len(x))  # It lives as long as the program does.
        held.append(weakref.ref(constant))
        return (x + constant) * 2

    for size in range(2, 22):
        assert program(np.zeros(size)).sum() == 2 * size
        assert program(np.ones(1)) == 4
    gc.collect()
    assert traced.count(1) == 1
    assert 1 < sum(reference() is not None for reference in held) <= 5


def test_overlapping_fits_restore_the_blas_threads():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    entered, leave = threading.Event(), threading.Event()

    def second():
        with one_blas_thread():
            entered.set()
            leave.wait(60)

    with threadpool_limits(2, "blas"):
        before, other = threads(), threading.Thread(target=second)
        with one_blas_thread():
            other.start()
            entered.wait(60)
            during = threads()
        leave.set()
        other.join()
        assert 1 in during and threads() == before != during


def test_platform_checks_follow_the_default_device(monkeypatch):
    cpu, local_devices = jax.devices("cpu")[0], jax.local_devices
    tpu = SimpleNamespace(platform="tpu", memory_stats=lambda: {"bytes_limit": 2**34})
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: local_devices(backend=backend) if backend else [tpu]
    )
    assert not device.has_float64() and device.device_bytes() == 2**34
    assert streaming.pieces_at_once(2**28) == 4
    for chosen in (cpu, "cpu"):
        with jax.default_device(chosen):
            assert device.has_float64() and streaming.pieces_at_once(2**28) == 1


@pytest.mark.parametrize(("stated", "is_limit"), [("1000000\n", True), ("max\n", False)])
def test_a_container_limits_the_memory(stated, is_limit, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(stated)
    monkeypatch.setattr(device, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "none"])
    with jax.default_device("cpu"):
        assert (device.device_bytes() == 10**6) == is_limit


def _tiers_used(monkeypatch, size, calls):
    used, chosen = [], compiling._Program.chosen

    def watched(program, *arguments):
        jitted = chosen(program, *arguments)
        used.append(program.tiers.index(jitted))
        return jitted

    monkeypatch.setattr(compiling._Program, "chosen", watched)
    program, x = compiling.compiled(jnp.sin), np.linspace(0, 1, size)
    with compiling.tiered():
        for _ in range(calls):
            np.testing.assert_allclose(program(x), np.sin(x), atol=1e-15)
    monkeypatch.undo()
    return used


def test_a_program_is_optimised_by_its_work_in_this_block_alone(monkeypatch, on_cpu):
    assert _tiers_used(monkeypatch, 10, 20) == [0] * 20
    busy = _tiers_used(monkeypatch, 500_000, 20)
    assert busy[0] == 0 and busy[-1] == 1 and busy == sorted(busy)
    assert _tiers_used(monkeypatch, 500_000, 20) == busy


def test_threads_keep_the_order_and_the_callers_precision(dtype, on_cpu):
    calls = [(np.full(3, k + 1e-10, dtype),) for k in range(5)]
    results = compiling.on_all_cores(jnp.negative, calls)
    assert {result.dtype for result in results} == {dtype}
    np.testing.assert_array_equal(results, -np.concatenate(calls))


def test_every_program_is_optimised_if_jax_is_told_so(monkeypatch, on_cpu):
    jax.config.update("jax_optimization_level", "O1")
    try:
        assert _tiers_used(monkeypatch, 10, 2) == [1, 1]
    finally:
        jax.config.update("jax_optimization_level", "UNKNOWN")
