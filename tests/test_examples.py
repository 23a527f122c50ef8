"""The example script, the notebooks, and every Python block of the README and the manual."""

import contextlib
import json
import re

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

from docs import make_api
from examples import train_encoder
from tests.conftest import ROOT

PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text(encoding="utf-8")
]


@contextlib.contextmanager
def default_promotion():
    """Examples are written for JAX's defaults, and Optax needs them."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def test_encoder_and_lambda_train_together_in_float32():
    with jax.enable_x64(False), default_promotion():
        model, losses, explained = train_encoder.train()
    assert losses.dtype == model.filter.log_lam.dtype == np.float32
    assert losses[-1] < losses[0] / 100
    assert np.exp(model.filter.log_lam) < 0.01
    assert explained > 0.99


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Run code as a new user would: with x64 off, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")

    def run(cells, name):
        assert cells
        namespace = {"__name__": "__main__"}
        for number, cell in enumerate(cells):
            exec(compile(cell, f"{name}, cell {number}", "exec"), namespace)

    jax.config.update("jax_enable_x64", False)
    with default_promotion():
        yield run
    jax.config.update("jax_enable_x64", True)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
def test_documented_code_runs(page, run_cells):
    run_cells(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL), page.name
    )


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda n: n.name)
@pytest.mark.slow
def test_notebook_runs_from_top_to_bottom(notebook, run_cells):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    run_cells(["".join(c["source"]) for c in cells if c["cell_type"] == "code"], notebook.name)


def test_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "Run docs/make_api.py."
