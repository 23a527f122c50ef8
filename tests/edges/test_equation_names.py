from pathlib import Path

import pytest

import sfl_jax as sfl
from sfl_jax._numerics.trees import replace


@pytest.fixture(scope="module")
def model():
    data = sfl.read_table(Path(__file__).parent / "tables" / "odd_names.csv", trajectory="run")
    return sfl.solve(sfl.make_windows(data), sfl.Terms(1), sfl.Tikhonov(1e-8))


def test_the_users_names_stay_the_keys(model):
    terms = model.equations().terms
    assert model.state_names == tuple(terms) == ("a-b", "2")
    assert terms["2"] == pytest.approx({"1": 0, "`a-b`": -1, "`2`": -0.3}, abs=0.02)


@pytest.mark.parametrize(
    ("names", "printed"),
    [
        (("x", "θ_1"), ("x", "θ_1")),
        (("a-b", "2"), ("`a-b`", "`2`")),
        (("1", "1/x"), ("`1`", "`1/x`")),
        (("known", "kernel"), ("`known`", "kernel")),
        (("T (K)", "T_K"), ("`T (K)`", "T_K")),
        (("a`b", "a\nb"), (r"`a\`b`", r"`a\nb`")),
        (("x", "x"), ("x", "`x[2]`")),
    ],
)
def test_printed_names_cannot_be_misread(model, names, printed):
    plain = str(replace(model, state_names=("FIRST", "SECOND")).equations())
    expected = plain.replace("FIRST", printed[0]).replace("SECOND", printed[1])
    assert replace(model, state_names=names).equations() == expected
