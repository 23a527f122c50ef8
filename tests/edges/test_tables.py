import numpy as np
import pandas as pd
import pytest

import sfl_jax as sfl
from sfl_jax import read_table

CLEAN = """run,t,x,y
2,0,1.25,-0.5
2,0.5,1234.5,0.75
2,1.25,,0.125
10,0,2.5,1500.25
10,2,-3.75,0.001
10,4.5,4.5,2
"""
TS = [[0, 0.5, 1.25], [0, 2, 4.5]]
XS = [[[1.25, -0.5], [1234.5, 0.75], [np.nan, 0.125]], [[2.5, 1500.25], [-3.75, 0.001], [4.5, 2]]]
COLUMNS = {"time": "t", "states": ["x", "y"], "trajectory": "run"}
HEADER, *ROWS = CLEAN.splitlines()
COMMAS = CLEAN.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "table.csv", **options)

    return read


@pytest.fixture
def frame():
    rows = [
        [run, t, *x]
        for run, *each in zip((2, 10), TS, XS, strict=True)
        for t, x in zip(*each, strict=True)
    ]
    return pd.DataFrame(rows, columns=HEADER.split(","))


def assert_clean(data):
    np.testing.assert_array_equal(data.ts, TS)
    np.testing.assert_array_equal(data.xs, XS)
    assert data.state_names == ("x", "y")


SPELLINGS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "savetxt": "# " + CLEAN.replace(",,", ",nan,").replace(",", "  "),
    "decimal commas": COMMAS,
    "thousands points": COMMAS.replace("1234", "1.234"),
    "thousands spaces": COMMAS.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "title": "Run of x, y over t\nDate,2024-01-01\nRate,100,Hz\n\n" + CLEAN,
    "comments": lines("# run, t, x, y", HEADER, *ROWS[:2], "# bumped, sorry", *ROWS[2:], "#end"),
    "padded": CLEAN.replace(",", " , "),
    "case and units": lines("Run,T (s),X [m],y(m/s)", *ROWS),
    "row of units": lines(HEADER, ",s,m2,1/s", *ROWS),
    "empty rows": lines("", HEADER, "", *ROWS[:2], ",,,", "  ", *ROWS[2:], ""),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "notes": lines(HEADER + ",note", *(row + ',"a, b\nc"' for row in ROWS)),
    "missing marker": CLEAN.replace(",,", ",#N/A,"),
    "typographic minus": CLEAN.replace("-", "−"),
    "interleaved": lines(HEADER, *(ROWS[k] for k in (3, 0, 1, 4, 2, 5))),
    "newest first": lines(HEADER, *ROWS[::-1]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_clean_result(read, spelling):
    assert_clean(read(SPELLINGS[spelling], **COLUMNS))


def test_time_and_states_have_defaults(read):
    assert_clean(read(CLEAN, trajectory="run"))


def test_frames_parquet_and_workbooks(frame, tmp_path):
    frame.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    frames = [frame, frame.set_index(["run", "t"]), frame.astype(str), frame.convert_dtypes()]
    for source in (*frames, frame.astype(object), tmp_path / "a.parquet", str(tmp_path / "a.xlsx")):
        assert_clean(read_table(source, **COLUMNS))


def test_a_frame_of_integers_matches_clean_arrays():
    frame = pd.DataFrame({"t": [0, 1, 3], "x": [5, 4, 2], "on": [True, False, True]})
    data = read_table(frame, inputs="on", input_mode="held")
    clean = sfl.Trajectories([0.0, 1, 3], [5.0, 4, 2], [1.0, 0, 1], input_mode="held")
    direct = sfl.Trajectories(frame["t"], frame[["x"]], frame[["on"]], input_mode="held")
    for each in (data, direct):
        for name in ("ts", "xs", "us"):
            np.testing.assert_array_equal(getattr(each, name), getattr(clean, name), strict=True)
        assert (each.state_names, each.input_names) == (("x",), ("on",))


def test_sheets_that_both_fit_need_a_choice(frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        frame[:3].to_excel(book, sheet_name="old", index=False)
        frame.to_excel(book, sheet_name="new", index=False)
    with pytest.raises(ValueError, match=r"`sheet=`: \['old', 'new'\]"):
        read_table(tmp_path / "a.xlsx", **COLUMNS)
    assert_clean(read_table(tmp_path / "a.xlsx", sheet="new", **COLUMNS))


@pytest.mark.parametrize(
    ("first", "second", "elapsed"),
    [
        ("2024-03-01", "2024-03-14", 13 * 86400),
        ("2024/03/01", "2024/03/02", 86400),
        ("01.03.2024", "14.03.2024", 13 * 86400),
        ("3/1/2024 10:00", "3/14/2024 10:01", 13 * 86400 + 60),
        ("1 Mar 2024", "2 Mar 2024", 86400),
        ("20240229", "20240301", 86400),
        ("45352", "45352.5", 43200),
        ("2024-03-31T01:00:00+01:00", "2024-03-31T03:00:00.25+02:00", 3600.25),
        ("09:59:59.5", "10:00:01", 1.5),
        ("1700000000000000001", "1700000000000000004", 3),
    ],
)
def test_times_in_other_forms(read, first, second, elapsed):
    assert read(f"date,x\n{first},1\n{second},2\n").elapsed.tolist() == [[0, elapsed]]


def test_times_in_a_frames_index():
    dates = pd.date_range("2024-03-30 12:00", periods=2, freq="D", tz="Europe/Paris")
    for index in (dates, dates - dates[0]):
        assert read_table(pd.DataFrame({"x": [1, 2]}, index)).elapsed[0, 1] == 23 * 3600


def test_no_digit_is_lost(read):
    xs = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    data = read(lines("x", *map(repr, xs.tolist())), step=0.5)
    np.testing.assert_array_equal(data.xs[0, :, 0], xs)


def test_an_empty_row_still_takes_a_step(read):
    data = read("x\n1\n\n3\n\n", step=2)
    np.testing.assert_array_equal([data.ts[0], data.xs[0, :, 0]], [[0, 2, 4], [1, np.nan, 3]])


@pytest.mark.parametrize("seed", range(10))
def test_the_order_of_rows_never_matters(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(40, 3)), columns=["t", "x", "y"]).sort_values("t")
    frame["who"], frame["day"] = rng.choice(["a", "b"], 40), rng.integers(2, size=40)
    for labels in (None, ["who", "day"]):
        options = {"time": "t", "states": ["x", "y"], "trajectory": labels}
        orders = (frame, frame.sample(frac=1, random_state=seed))
        first, second = (read_table(rows, **options) for rows in orders)
        np.testing.assert_array_equal(first.xs, second.xs)
        assert len(first.xs) == (4 if labels else 1)


STACKED = lines("t,x", *(f"{t + shift},1" for shift in (0, 0.5) for t in range(8)))


@pytest.mark.parametrize(
    ("text", "message", "option", "last"),
    [
        ("t;x\n0;1\n1;1,234\n", "Row 3, column 'x'.*`decimal=", {"decimal": ","}, (1, 1.234)),
        ("t;x\n0;1\n1;1.234\n", "thousands mark.*`decimal=", {"decimal": ","}, (1, 1234)),
        (
            "t,x\n01/02/2024,1\n02/02/2024,2\n",
            "day or the month first.*`date_format='%d/%m/%Y'`",
            {"date_format": "%d/%m/%Y"},
            (86400, 2),
        ),
        ("t,x\n1:10,1\n1:30,2\n", "`date_format=", {"date_format": "%M:%S"}, (20, 2)),
        (STACKED, "starts again at row 10.*`merge=True`", {"merge": True}, (7.5, 1)),
        (
            "t,x\n0,1\n0,2\n1,3\n1,4\n",
            "repeat.*rows 2 and 3.*`trajectory=`",
            {"merge": True},
            (1, 4),
        ),
        ("Run,t,x\n1,0,1\n1,1,2\n2,5,3\n2,7,4\n", "'Run' seems", {"trajectory": "run"}, (2, 4)),
        ("a,x\n0,1\n3,2\n", "`time=`.*`step=`.*'a', 'x'", {"time": "a"}, (3, 2)),
        ("t:x\n0:1\n3:2\n", "`separator=`", {"separator": ":"}, (3, 2)),
        ("t,µ\n0,1\n3,2\n".encode("cp1252"), "`encoding=", {"encoding": "cp1252"}, (3, 2)),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(read, text, message, option, last):
    with pytest.raises(ValueError, match=message):
        read(text)
    data = read(text, **option)
    assert (data.elapsed[-1, -1], data.xs[-1, -1, 0]) == last


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("t,x\n", "no data"),
        ("t,x\n0,1\n", "more than one row"),
        ("0,1\n1,2\n", "add a row of names"),
        ("t,x,x\n0,1,2\n1,2,3\n", "Several columns match 'x'"),
        ("t,x\n0,1\n1,<0.1\n", "Row 3, column 'x': '<0.1' is not a finite number"),
        ("t,x\n0,1\n1,1e999\n", "Row 3, column 'x': '1e999' is not a finite number"),
        ("t,x\n0,1\n1,2\nTotal,3\n", "Row 4, column 't': 'Total' is not a time"),
        ("t,x\n0,1\n1,2\nt,x\n2,3\n", "Row 4"),
        ("t,x\n0,1\n,2\n", "Row 3, column 't': an empty cell gives no time"),
        ("t,x\n0,1,5\n1,2,5\n", "Row 2 has 3 cells, but the header has 2"),
        ("t,x,y\n0,1,2\n1,2\n", "Row 3 has 2 cells"),
        ("t;x\n0;1,5\n1;2.5\n2;3,5\n", "Row 3, column 'x': '2.5'.*mark ','"),
        ('t,x,\n0,1,"oops\n1,2,\n2,3,\n', "Row 2 opens a quote"),
        ("t,x\n23:59:58,1\n23:59:59,1\n00:00:01,2\n", "Row 4.*next day"),
    ],
)
def test_a_fault_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"states": ["x", "z"]}, "no column 'z'. The columns are: 'run', 't', 'x', 'y'"),
        (CLEAN, {"states": ["x", "t"]}, "'t' is named twice"),
        (CLEAN, {"states": "x", "inputs": "y"}, "`input_mode='held'`"),
        (CLEAN, {"states": "y", "inputs": "x", "input_mode": "held"}, "Row 4.*input unknown"),
        ("run,t,x,y\n1,0,1,\n1,1,2,\n", {}, "'y' is empty"),
        (CLEAN, {"time_zone": "Paris"}, "`time_zone=` must be a name"),
        (CLEAN, {"step": 1.0}, "takes the place of `time=`"),
        (CLEAN.replace("10,2,", ",2,"), {}, "Row 6, column 'run'.*names no run"),
    ],
)
def test_a_wrong_request_is_named(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **COLUMNS | options)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_broken_binary_file_is_named(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match="cannot be read as"):
        read_table(tmp_path / name)


def test_files_as_their_authors_saved_them(shared_data):
    folder = shared_data / "as_saved"
    pelts = read_table(folder / "hudson-bay-lynx-hare.csv")
    assert (pelts.state_names, pelts.xs.shape, pelts.ts[0, -1]) == (
        ("Lynx", "Hare"),
        (1, 21, 2),
        1920,
    )

    driven = {"inputs": "external medium", "input_mode": "held"}
    chemostat = read_table(folder / "chemostat_C8.csv", states=["algae", "egg-ratio"], **driven)
    assert chemostat.xs.shape == (1, 184, 2) and np.isnan(chemostat.xs[0, 6, 1])

    driven = {"states": "yEst", "inputs": "uEst", "input_mode": "held"}
    with pytest.raises(ValueError, match="`step=`"):
        read_table(folder / "tanks_dataBenchmark.csv", time="Ts", **driven)
    assert read_table(folder / "tanks_dataBenchmark.csv", step=4, **driven).ts[0, -1] == 4 * 1023
