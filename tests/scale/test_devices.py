"""Several devices and several processes give the answer of one device."""

import socket
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from tests import truth
from tests.conftest import ROOT
from tests.scale.worker import QUERIES, calculations, spiral_field, spirals


@cache
def on_one_device():
    return calculations(spirals(152, 100))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("processes, devices", [(1, 4), (2, 1)])
@pytest.mark.slow
def test_the_answer_does_not_depend_on_the_mesh(processes, devices, tmp_path, on_cpu):
    port, files = free_port(), [tmp_path / f"{k}.npz" for k in range(processes)]
    workers = []
    try:
        for k, file in enumerate(files):
            arguments = [file, devices, *([port, processes, k] if processes > 1 else [])]
            command = [sys.executable, "-m", "tests.scale.worker", *map(str, arguments)]
            workers.append(subprocess.Popen(command, cwd=ROOT))
        assert [worker.wait(timeout=280) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    for file in files:
        results = np.load(file)
        assert results["devices"] == processes * devices and results["sums"] > 0
        for name, expected in on_one_device().items():
            np.testing.assert_allclose(results[name], expected, rtol=1e-6, err_msg=name)
        assert truth.relative_error(results["fit"], spiral_field(QUERIES)) < 1e-3
