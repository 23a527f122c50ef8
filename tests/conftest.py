"""Every test runs in float64. One that takes `dtype` also runs in float32, with x64 off.

Implicit promotion of dtypes and ranks is an error, and beartype checks the library's annotations.
"""

import gc
import os
from pathlib import Path

# Commands that run as processes of their own must not write to the user's cache folder.
os.environ["SFL_NO_CACHE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each worker would otherwise take three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import diffrax  # noqa: F401  Before the change to `jaxtyping.Array`, which is for the library alone.
import jax
import jaxtyping
import numpy as np
import pytest

import tests.typechecking

# Arrays on the host stay in NumPy, under the same annotations.
jaxtyping.Array = jax.Array | np.ndarray | np.generic
jaxtyping.jaxtyped = tests.typechecking.outside_functions(jaxtyping.jaxtyped)
jaxtyping.install_import_hook("sfl_jax", "tests.typechecking.checked")

from sfl_jax._numerics.compiling import cpu_options  # noqa: E402

ROOT = Path(__file__).parents[1]

# Tests are small, so compiling takes longer than running.
_FLAGS = (f"--{name}={str(value).lower()}" for name, value in cpu_options(optimise=False).items())
os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

# Tracing makes many objects that stay, and searching them for cycles takes a twelfth of the time.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Linux allows a process 65,530 mappings. Compiled programs use them up, and XLA crashes."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def unchecked():
    """For a test of the library's own message about an argument of the wrong type."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture
def on_cpu():
    """For a test that counts on how a CPU compiles, batches or stores."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("The measured data sets are not beside the checkout.")
    return folder
