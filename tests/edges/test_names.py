"""Labels of runs, and names that must not cost a compilation."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import sfl_jax as sfl
from sfl_jax._numerics.compiling import compiled
from sfl_jax._numerics.trees import replace

TS = np.linspace(0, 1, 8)


def decays(**names):
    return sfl.Trajectories(TS, np.exp(-TS[None, :, None] * np.ones((3, 1, 2))), **names)


def test_labels_follow_their_runs():
    names = ("é", 7, "long" * 100)
    data = decays(run_names=names)
    assert data[[2, 0]].run_names == (names[2], "é") and data[1:2].run_names == ("7",)
    assert pickle.loads(pickle.dumps(data)).run_names == data.run_names
    assert jax.jit(lambda data, k: data[k])(data, 1).run_names == ("7",)
    assert decays().run_names == ("0", "1", "2")
    for wrong in (["a"], "abc"):
        with pytest.raises(ValueError, match="one label for each of 3 runs"):
            decays(run_names=wrong)


def test_labels_come_from_columns_and_files(tmp_path):
    def table(**labels):
        return pd.DataFrame({"t": np.tile(TS, 2), "x": np.arange(16.0) ** 2} | labels)

    both = table(dose=np.repeat([10.0, 2.0], 8), who=["b"] * 8 + ["A"] * 7 + ["a"])
    assert sfl.read_table(both, trajectory=["dose", "who"]).run_names == ("2, A", "10, b")
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        table(run=np.repeat([1, 2], 8)).to_csv(path, index=False)
    assert sfl.read_table(paths[0], trajectory="run").run_names == ("1", "2")
    assert sfl.read_table(paths, trajectory="run").run_names[1:3] == ("a.csv, 2", "b.csv, 1")
    wide = pd.DataFrame({"t": TS, "OD_1": TS**2, "OD_2": TS**3})
    assert sfl.read_table(wide, replicates="runs").run_names == ("replicate 1", "replicate 2")


def test_one_program_serves_all_names_and_returns_the_callers():
    traces = []

    @compiled
    def inner(data):
        return replace(data, state_names=tuple(f"{name}_dot" for name in data.state_names))

    @compiled
    def outer(first, second):
        traces.append(1)
        return inner(second), first

    for names in (("a", "b", "c", "d"), ("d", "c", "x", "a")):
        given = decays(state_names=names[:2], run_names=names[1:]), decays(state_names=names[2:])
        second, first = outer(*given)
        assert (first.state_names, first.run_names) == (names[:2], names[1:])
        assert second.state_names == (f"{names[2]}_dot", f"{names[3]}_dot")
    assert len(traces) == 1


def test_a_message_from_a_program_has_the_real_names():
    @compiled
    def refuse(data):
        raise ValueError(f"{data.state_names[1]} is wrong")

    with pytest.raises(ValueError, match="speed is wrong"):
        refuse(decays(state_names=["x", "speed"]))


def test_solving_and_simulating_under_other_names_compiles_nothing(caplog):
    def work(**names):
        model = sfl.solve(sfl.make_windows(decays(**names)), sfl.Polynomial(1), sfl.Tikhonov(1e-3))
        model.simulate([1.0, 1.0], TS, dt=0.1)
        return model

    with jax.log_compiles():
        work()
        assert "Compiling" in caplog.text
        caplog.clear()
        assert work(state_names=["p", "q"], run_names=list("abc")).state_names == ("p", "q")
        assert "Compiling" not in caplog.text
