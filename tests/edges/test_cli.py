import io
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from sfl_jax import load, read_table, save
from sfl_jax._cli import app
from sfl_jax._cli.demo import measurements
from sfl_jax._numerics.trees import replace
from tests.edges.samples import FOLDER, spirals


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("exact", "driven", "known", "fitted"):
        shutil.copy(FOLDER / "v1" / f"{name}.sfl", tmp_path)
    data = spirals(inputs=True, samples=32)
    columns = {"t": data.ts, "q": data.xs[..., 0], "v": data.xs[..., 1], "u0": data.us}
    table = {name: column.ravel() for name, column in columns.items()}
    pd.DataFrame({"run": np.repeat(["a", "b"], 32)} | table).to_csv("runs.csv", index=False)


def sfl(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def simulated(line):
    result = sfl(f"simulate {line}")
    assert result.exit_code == 0, result.output
    return pd.read_csv(io.StringIO(result.stdout))


def test_fit_learns_from_a_table():
    data = measurements(np.random.default_rng(0))  # The demo's, to share its compiled code.
    rows = np.column_stack([np.repeat(range(8), 64), data.ts.ravel(), data.xs.reshape(-1, 2)])
    pd.DataFrame(rows, columns=["run", "t", "x", "v"]).to_csv("lab.csv", index=False)
    result = sfl("fit lab.csv --trajectory run --no-plot")
    assert "Rollout error" in result.stdout and "dv/dt = " in result.stdout
    assert result.stdout.endswith(sfl("show lab.sfl").stdout)
    np.testing.assert_allclose(load("lab.sfl")([1.0, 1.0]), [1, -1], atol=0.03)
    assert not Path("lab.png").exists()


@pytest.mark.slow
def test_fit_passes_its_options_on_and_plots(monkeypatch):
    fit = Mock(return_value=load("fitted.sfl"))
    monkeypatch.setattr("sfl_jax._fit.fit", fit)
    usual = {"order": 1, "hidden": 0, "equation": False, "positive": False, "affine": True}
    sfl("fit runs.csv --states q --trajectory run --order 2 --positive -o exact.sfl --force")
    assert fit.call_args.kwargs == usual | {"order": 2, "positive": True}
    assert load("exact.sfl").state_names == ("q", "q_dot")
    assert Path("exact.png").read_bytes().startswith(b"\x89PNG")

    driven = "--states v,q --inputs u0 --input-mode smooth --no-affine --hidden auto --equation"
    sfl(f"fit runs.csv --trajectory run --no-plot {driven}")
    (data, _), options = fit.call_args
    assert (data.state_names, data.input_names, data.input_mode) == (("v", "q"), ("u0",), "smooth")
    assert options == usual | {"hidden": "auto", "equation": True, "affine": False}


def test_fit_prints_the_role_of_each_column_before_it_starts(monkeypatch):
    monkeypatch.setattr("sfl_jax._fit.fit", Mock(side_effect=RuntimeError("stopped")))
    pd.read_csv("runs.csv").assign(notes="").to_csv("runs.csv")
    assert sfl("fit runs.csv --trajectory run --inputs u0 --input-mode held").stdout == (
        "Time: 't'\nStates: 'q', 'v'\nInputs: 'u0'\nRun labels: 'run'\n"
        "Ignored: 'Unnamed: 0', 'notes'\nRuns: 2, with 64 samples in all\n\n"
    )


def test_both_commands_take_several_files_and_the_table_options(monkeypatch):
    fit = Mock(return_value=load("fitted.sfl"))
    monkeypatch.setattr("sfl_jax._fit.fit", fit)
    rows = {"day": "2024-03-01", "at": ["10:00:00", "10:00:01", "10:00:02", "Total"]}
    for name in ("a.csv.gz", "b.csv"):
        pd.DataFrame(rows | {"what": "u0", "is": [1, 0, 1, 2]}).to_csv(name, index=False)
    options = "--time day,at --variable what --value is --skip-rows 5 --time-zone UTC"
    sfl(f"fit a.csv.gz b.csv --no-plot {options} --missing -999 --missing 0")
    np.testing.assert_array_equal(fit.call_args.args[0].xs[..., 0], [[1, np.nan, 1]] * 2)
    assert Path("a.sfl").exists()
    table = simulated(f"driven.sfl --start 2,0 --table a.csv.gz --table b.csv {options}")
    assert table["run"].tolist() == ["a.csv.gz"] * 3 + ["b.csv"] * 3


def test_the_options_that_an_error_names_settle_it(monkeypatch):
    fit = Mock(return_value=load("fitted.sfl"))
    monkeypatch.setattr("sfl_jax._fit.fit", fit)
    Path("a.csv").write_text("t,x\n09:00:00,1\n17:00:00,-999\n10:00:00,2\n")
    assert re.search("`--missing -999`.*`--missing ''`", sfl("fit a.csv").stderr)
    assert re.search("`--rollover`.*`--no-rollover`", sfl("fit a.csv --missing ''").stderr)
    sfl("fit a.csv --missing '' --no-rollover --no-plot")
    assert fit.call_args.args[0].xs.ravel().tolist() == [1, 2, -999]


def test_the_demo_finds_the_equations():
    output = sfl("demo").stdout
    assert "x**2*v" in output.split("Learned:")[1]
    errors = [float(share) for share in re.findall(r"error: ([\d.]+)%", output)]
    assert len(errors) == 2 and max(errors) < 3


def test_simulate_matches_the_library():
    table = simulated("driven.sfl --start 2.5,-0.1 --until 2 --samples 32 --input 0.5")
    rollout = load("driven.sfl").simulate([2.5, -0.1], table["t"].values, np.full(32, 0.5))
    assert list(table) == ["t", "q", "v"] and table["t"].iloc[-1] == 2
    np.testing.assert_allclose(table[["q", "v"]], rollout.xs, atol=1e-7)


def test_simulate_takes_inputs_from_a_plan():
    plan = pd.DataFrame({"t": np.arange(32) / 10 + 5, "u0": np.arange(32) > 9})
    plan.astype(float).to_csv("plan.csv", index=False)
    table = simulated("driven.sfl --start 2.5,0 --table plan.csv")
    rollout = load("driven.sfl").simulate([2.5, 0], plan["t"].values, plan["u0"])
    np.testing.assert_allclose(table, np.column_stack([plan["t"], rollout.xs]), atol=1e-7)


def test_simulate_finds_unmeasured_starts_in_a_table():
    table, measured = (
        simulated("fitted.sfl --table runs.csv --trajectory run"),
        pd.read_csv("runs.csv"),
    )
    assert list(table) == ["run", "t", "q", "q_dot"]
    assert table["run"].tolist() == measured["run"].tolist()
    np.testing.assert_allclose(table.iloc[:, 1:], measured[["t", "q", "v"]], atol=0.06)


def test_names_stay_text_in_a_spreadsheet_and_read_back():
    names = ("=1+1", "t")
    save("odd.sfl", replace(load("driven.sfl"), state_names=names))
    sfl("simulate odd.sfl --start 2,0 --until 1 --samples 32 --input 0 -o odd.csv")
    assert Path("odd.csv").read_text().startswith("t_,'=1+1,t\n")
    assert read_table("odd.csv", time="t_", states=names).xs[0, 0].tolist() == [2, 0]


def test_labels_stay_text_in_a_spreadsheet():
    labels = ["-5", "=cmd|x", "a\r=1"]
    rows = {"run": np.repeat(labels, 32), "t": np.tile(np.arange(32), 3) / 10, "u0": 0.5}
    pd.DataFrame(rows).to_parquet("plan.parquet")
    table = simulated("driven.sfl --start 2,0 --table plan.parquet --trajectory run")
    assert table["run"].unique().tolist() == ["-5", "'=cmd|x", "a\n=1"]


def test_a_rollout_that_stops_is_written_in_part_and_fails():
    model = load("driven.sfl")
    expansion = replace(model.expansion, coefficients=model.expansion.coefficients * np.nan)
    save("bad.sfl", replace(model, expansion=expansion))
    result = sfl("simulate bad.sfl --start 2,0 --until 1 --samples 32 --input 0")
    assert (result.exit_code, result.stdout) == (1, "t,q,v\n0.0,2.0,0.0\n")
    assert "stopped at t = " in result.stderr


def test_export_writes_each_form():
    sfl("export driven.sfl -o model.py")
    rates = runpy.run_path("model.py")["rates"]
    np.testing.assert_allclose(rates(0, [2, 0.1], 0.5), load("driven.sfl")([2, 0.1], [0.5]), 1e-6)
    assert sfl("export fitted.sfl --to text").stdout == f"{load('fitted.sfl').equations()}\n"
    assert r"\frac{d q}{dt} &= q_{\mathrm{dot}}" in sfl("export fitted.sfl --to latex").stdout


def test_show_works_without_the_users_code():
    result = sfl("show known.sfl")
    assert result.exit_code == 0 and "States: q, v" in result.stdout and "`known=" in result.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv", "no file absent.csv"),
        ("fit runs.csv", "`--trajectory`. If these rows are one run, pass `--merge`"),
        ("fit runs.csv --states q,w", "no column 'w'"),
        ("fit runs.csv --inputs u0", "`--input-mode 'held'`"),
        ("fit runs.csv -o exact.sfl", "exact.sfl exists.*--force"),
        ("fit runs.csv -o runs.csv --force", "also read or written"),
        ("fit runs.csv -o same.png", "also read or written"),
        ("fit runs.csv -o absent/a.sfl", "create the folder"),
        ("fit runs.csv -o .", "is a folder"),
        ("fit runs.csv --plot a.doc", "must end in one of"),
        ("show runs.csv", "not a model file"),
        ("fit runs.csv --ode runs.csv", "In runs.csv: Line 1, column 1"),
        ("fit runs.csv --ode exact.sfl", "not text in UTF-8"),
        ("fit runs.csv --trajectory run --test absent.csv", "no file absent.csv"),
        ("score exact.sfl runs.csv --plot runs.csv", "also read or written"),
        ("forecast exact.sfl runs.csv --trajectory run", "Run a has no times to forecast"),
        ("forecast exact.sfl runs.csv --ahead nan", "positive length of time"),
        ("forecast driven.sfl runs.csv --trajectory run --ahead 1", "`--input` needs 1"),
        ("simulate exact.sfl --until 1", "Give either `--start`.*q, v"),
        ("simulate exact.sfl --start 1,0 --until -1", "after the start"),
        ("export known.sfl", "your own code"),
        ("export exact.sfl -o runs.csv", "exists"),
        ("show absent.sfl", "absent.sfl"),
        ("simulate exact.sfl", "Give either `--start`.*q, v"),
        ("simulate exact.sfl --start 1,x --until 1", "needs 2 finite numbers"),
        ("simulate exact.sfl --start 1,0 --until 1 --input 1", "no inputs"),
        ("simulate driven.sfl --start 1,0 --until 1", "`--input` needs 1"),
        ("simulate known.sfl --start 1,0 --until 1", "your own code"),
        ("simulate exact.sfl --start 1,0 --until 1 -o runs.csv", "exists"),
    ],
)
def test_an_error_is_one_line_and_touches_no_file(line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = sfl(line)
    assert result.exit_code == 1 and not result.stdout
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_ctrl_c_is_quiet_while_the_libraries_load():
    script = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, a: event == "import" and a[0] == "jax" and os.kill(os.getpid(), 2))
from sfl_jax.__main__ import main
sys.argv[1:] = ["demo"]
main()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


def test_ctrl_c_stops_a_fit_at_once():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test runner in the background passes on that it ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([sys.executable, "-m", "sfl_jax", "demo"], **pipes) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            assert process.stdout.readline() == "Truth:\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=5)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT and "Traceback" not in errors
