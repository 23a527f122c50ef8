"""The commands and plots on a model of the user's own equations, against its closed form."""

import io
import pickle
import re
import runpy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import sfl_jax as sfl
from sfl_jax._cli import app

TEXT = """
dgut/dt = -ka*gut
dblood/dt = ka*gut - ke*blood
conc = blood/V
gut(0) = dose
blood(0) = 0
ka = Parameter(1, low=0)
ke = Parameter(0.1, low=0)
V = Parameter(1, low=0, per_run=True)
"""
TS = np.linspace(0.5, 8, 16)
SUBJECTS = {"Ann": (4.0, 0.5), "=Bo": (6.0, 0.8), "Cy": (5.0, 0.6)}


def concentration(ts, dose, volume):
    return dose / volume * 1.5 / (1.5 - 0.2) * (np.exp(-0.2 * ts) - np.exp(-1.5 * ts))


def run(line):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def table_from(line):
    return pd.read_csv(io.StringIO(run(line)))


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    rng, parts = np.random.default_rng(0), []
    for who, (dose, volume) in SUBJECTS.items():
        measured = concentration(TS, dose, volume) + rng.normal(0, 0.01, len(TS))
        once = np.where(np.arange(len(TS)), np.nan, dose)
        parts.append({"who": who, "t": TS, "Conc (mg/L)": measured, "dose": once, "v": 7.0})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("stated"))
        pd.concat(map(pd.DataFrame, parts)).to_csv("pk.csv", index=False)
        (folder / "pk.txt").write_text(TEXT)
        yield run("fit pk.csv --ode pk.txt --trajectory who --test pk.csv --lead 4")
    plt.close("all")


def test_fit_prints_roles_verdict_parameters_and_score(printed):
    assert "States: 'conc'\nInputs: 'dose'\n" in printed and "Ignored: 'v'" in printed
    assert printed.split("\n\n")[1].startswith("Verdict: good")
    assert float(re.search(r"\nka +([\d.]+)", printed)[1]) == pytest.approx(1.5, rel=0.02)
    assert printed.endswith(run("score pk.sfl pk.csv --trajectory who --lead 4 --plot score.png"))
    assert float(re.search(r"\nAnn +([\d.]+)", printed)[1]) < 0.03


def test_a_column_that_is_nearly_a_name_is_refused(printed):
    pd.read_csv("pk.csv").rename(columns={"dose": "dosee"}).to_csv("slip.csv", index=False)
    result = CliRunner().invoke(app, "fit slip.csv --ode pk.txt --trajectory who")
    assert result.exit_code == 1 and "Did you mean 'dosee'" in result.stderr


def test_simulate_gives_each_run_its_own_parameters(printed):
    table = table_from("simulate pk.sfl --table pk.csv --trajectory who")
    assert list(table) == ["run", "t", "gut", "blood", "conc"]
    found = table.loc[table["run"] == "'=Bo", "conc"]
    np.testing.assert_allclose(found, concentration(TS, *SUBJECTS["=Bo"]), atol=0.02)


@pytest.mark.parametrize("start", ["", "--start 3,0"])
def test_simulate_without_a_table(printed, start):
    table = table_from(f"simulate pk.sfl --until 8 --samples 16 --input 3 {start}")
    np.testing.assert_allclose(table["blood"], concentration(table["t"], 3, 1), atol=0.02)
    volume = sfl.load("pk.sfl").parameters["V"].value
    np.testing.assert_allclose(table["conc"], table["blood"] / volume, rtol=1e-5)


def test_forecast_takes_its_times_from_empty_rows_or_from_ahead(printed):
    table = pd.read_csv("pk.csv").query("who != 'Cy'")
    table.loc[table["t"] > 4, "Conc (mg/L)"] = np.nan
    table.to_csv("half.csv", index=False)
    table.query("t <= 4").to_csv("early.csv", index=False)
    found = table_from("forecast pk.sfl half.csv --trajectory who --plot band.png")
    ahead = table_from("forecast pk.sfl early.csv --trajectory who --ahead 4 --samples 8")
    pd.testing.assert_frame_equal(found, ahead)
    ann, truth = found.query("run == 'Ann'"), concentration(TS[8:], *SUBJECTS["Ann"])
    assert np.all((ann["conc low"] < truth) & (truth < ann["conc high"]))
    assert np.all(ann["conc high"] - ann["conc low"] < 0.2)


def test_plots_show_outputs_and_labels(printed):
    model = sfl.load("pk.sfl")
    data = sfl.read_table("pk.csv", states=["dose", "conc"], trajectory="who")
    ann = data.run_names.index("Ann")
    figures = [
        sfl.plot.rollouts(model, data, runs=[ann]),
        sfl.plot.score(model, data, lead=4, runs=[ann]),
        sfl.plot.forecast(model, data, TS[:8] + 8, runs=[ann]),
    ]
    for figure in figures:
        (axes,) = (axes for axes in figure.axes if axes.get_ylabel() == "conc")
        ts, curve = axes.lines[1].get_data()
        np.testing.assert_allclose(curve, concentration(ts, *SUBJECTS["Ann"]), atol=0.03)
        assert figure.axes[0].get_title() == "run Ann"
    assert 0.005 < sfl.plot.residuals(model, data).axes[0].lines[1].get_ydata().std() < 0.015
    assert sfl.plot.phase_portrait(model, data).axes[0].get_ylabel() == "blood"
    with pytest.raises(ValueError, match="no spectrum"):
        sfl.plot.spectrum(model, data)


def test_export_and_restating(printed):
    run("export pk.sfl -o pk.py")
    rates = runpy.run_path("pk.py")["rates"]
    np.testing.assert_allclose(rates(0, [2, 1], 4), [-3, 2.8], rtol=0.02)
    ode = pickle.loads(pickle.dumps(sfl.load("pk.sfl").equations())).ode()
    assert ode.text == TEXT and ode.parameters["V"].per_run and ode.parameters["ka"].low >= 0
    assert ode.parameters["ka"].value == pytest.approx(1.5, rel=0.02)
