"""A table is read rightly, or the message names the column, the cause and the option."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sfl_jax import read_table

FOLDER = Path(__file__).parent / "tables"
X = [1.5, 1.25, 1.1, 0.9, 0.7, 0.6, 0.5, 0.45]
HOUR, DAY = 3600, 86400


@pytest.fixture
def read(tmp_path):
    """From text, from a sample file's name, or from columns that are written to CSV."""

    def read(table, **options):
        if isinstance(table, dict):
            table = pd.DataFrame(table).to_csv(index=False)
        if "\n" not in table:
            return read_table(FOLDER / table, **options)
        (tmp_path / "table.csv").write_text(table, encoding="utf-8")
        return read_table(tmp_path / "table.csv", **options)

    return read


def steps(data):
    return np.diff(data.elapsed[0]).tolist()


def timed(times, name="time"):
    return {name: times, "x": np.arange(len(times)) + 0.5}


# Which column holds the times


def test_a_temperature_named_t_is_a_state(read):
    data = read("temperature_named_T.csv")
    assert data.state_names == ("T (K)", "conc") and set(steps(data)) == {5}
    assert data.xs[0, 0].tolist() == [353.01, 1.0015]


@pytest.mark.parametrize("time", ["t", "t (s)", "Time/min", "elapsed_s", "hours", "Zeit [s]"])
@pytest.mark.parametrize("temperature", ["T", "T [°C]", "T_s"])
def test_other_names_of_times_beside_a_temperature(read, time, temperature):
    data = read({time: [1, 2, 4], temperature: [30, 20, 10]})
    assert (data.state_names, steps(data)) == ((temperature,), [1, 2])


@pytest.mark.parametrize("name", ["T", "T (K)", "t (°C)"])
def test_a_temperature_is_no_time_where_there_is_no_other(read, name):
    table = {"Zeit": [0, 1, 3], name: [300.5, 301, 304]}
    with pytest.raises(ValueError, match="`time=`"):
        read(table)
    assert read(table, time="Zeit").state_names == (name,)


def test_a_capital_t_that_counts_time_is_time(read):
    for name, times in (("T", [0, 1, 3]), ("T", [5, 6, 7]), ("T (s)", [2, 3, 7])):
        assert read(timed(times, name)).ts[0].tolist() == times
    assert steps(read({"T": [9, 8, 5], "t (s)": [0, 1, 3]}, time="t")) == [1, 2]


def test_a_date_in_several_columns(read, tmp_path):
    expected = [2 * HOUR] * 3 + [18 * HOUR] + [2 * HOUR] * 3
    frame = pd.read_csv(FOLDER / "date_and_time.csv")
    stamps = pd.to_datetime(frame["date"] + " " + frame["time"]).dt
    frame.assign(date=stamps.normalize(), time=stamps.time).to_excel(tmp_path / "a.xlsx")
    assert steps(read("date_and_time.csv")) == steps(read_table(tmp_path / "a.xlsx")) == expected
    assert steps(read("Time,Date,x\n23:30,30.01.2024,1\n0:30,31.01.2024,2\n")) == [HOUR]

    parts = "year,month,day,x\n2023,12,31,1\n2024,1,2,2\n"
    with pytest.raises(ValueError, match=r"'day' or 'year'.*`time=`"):
        read(parts)
    assert steps(read(parts, time=["year", "month", "day"])) == [2 * DAY]
    with pytest.raises(ValueError, match=r"'hour' seems to hold times.*`time=`"):
        read("date,hour,x\n2024-01-01,0,1\n2024-01-02,6,2\n")


# Stamps and clocks

MONTHS = pd.date_range("2023-09-01", periods=8, freq="MS")
DAYS = pd.date_range("2024-01-28", periods=8)
HOURS = pd.date_range("2024-01-31 21:00", periods=8, freq="h")
MINUTES = pd.date_range("2024-01-31 09:00", periods=8, freq="30min")


def seconds(dates):
    return (dates[1:] - dates[:-1]).total_seconds().tolist()


def test_long_stamps_are_dates(read):
    assert set(steps(read("digit_stamps.csv"))) == {1800}
    for dates, format in ((HOURS, "%Y%m%d%H"), (MINUTES, "%Y%m%d%H%M%S")):
        table = timed(dates.strftime(format))
        assert steps(read(table)) == seconds(dates)
        assert steps(read_table(pd.DataFrame(table).astype(float))) == seconds(dates)
    with pytest.raises(ValueError, match=r"Row 5.*'20240231' does not match"):
        read(timed([20240129, 20240130, 20240131, 20240231, 20240202]))


@pytest.mark.parametrize(
    ("dates", "format"),
    [(MONTHS, "%Y%m"), (DAYS, "%y%m%d"), (DAYS, "%d%m%Y"), (MINUTES, "%H%M%S"), (MINUTES, "%H%M")],
)
def test_short_stamps_need_their_format(read, dates, format):
    table = timed(dates.strftime(format).astype(int))
    with pytest.raises(ValueError, match=f"'time' may hold dates.*`date_format='{format}'`"):
        read(table)
    assert steps(read(table, date_format=format)) == seconds(dates)
    assert read(table, date_format="number").ts[0].tolist() == sorted(table["time"])


def test_years_with_months(read):
    with pytest.raises(ValueError, match=r"'date' may hold dates.*`date_format='%Y%m'`"):
        read("year_month.csv")
    assert steps(read("year_month.csv", date_format="%Y%m")) == seconds(MONTHS)


@pytest.mark.parametrize(
    "times",
    [
        [0, 15, 30, 120, 240],
        [0, 10, 20, 30, 40, 50, 100],
        list(range(1900, 2021)),
        list(range(100000, 100050)),
        list(range(0, 200001, 5000)),
        list(range(1700000000, 1700003000, 60)),
        [k * 10**power for power in range(6) for k in (1, 2, 5)][:-1],
    ],
)
def test_plain_numbers_are_no_stamps(read, times):
    assert read(timed(times)).ts[0].tolist() == times


@pytest.mark.parametrize(
    ("table", "format", "expected"),
    [
        ("clock_two_days.csv", None, [HOUR] * 25),
        ("clock_overnight.csv", None, [2 * HOUR] * 4 + [16.5 * HOUR]),
        ("clock_minutes.csv", "%H:%M", [600] * 7),
        (timed(["08:00:00", "17:00:00"] * 3), None, [9 * HOUR, 15 * HOUR] * 2 + [9 * HOUR]),
        (timed(["59:40", "59:50", "00:00"]), "%M:%S", [10, 10]),
        (timed(["11:30", "12:30", "01:30"]), "%I:%M", [HOUR, HOUR]),
        (timed(["30 Dec", "31 Dec", "01 Jan"]), "%d %b", [DAY, DAY]),
    ],
)
def test_a_clock_that_goes_back(read, table, format, expected):
    with pytest.raises(ValueError, match=r"'time'.*earlier than the row before.*`rollover=True`"):
        read(table, date_format=format)
    data = read(table, date_format=format, rollover=True)
    assert steps(data) == expected
    assert np.all(np.diff(data.xs[0, :, -1]) > 0)


def test_clock_times_in_another_order(read):
    frame = pd.DataFrame(timed(pd.date_range("09:00", periods=40, freq="min").strftime("%X")))
    for rows in (frame[::-1], frame.sample(frac=1, random_state=0)):
        np.testing.assert_array_equal(read_table(rows).xs[0, :, 0], frame["x"])
    two = pd.concat([frame.assign(run=1), frame.assign(run=2)])
    assert read_table(two, trajectory="run", rollover=True).elapsed.max() == 39 * 60
    assert read("clock_overnight.csv", rollover=False).xs[0, 1, 0] == 0.6


def test_the_hour_that_repeats_in_autumn(read):
    with pytest.raises(ValueError, match=r"Row 6, column 'time'.*repeat an hour.*`time_zone="):
        read("repeated_hour.csv")
    data = read("repeated_hour.csv", time_zone="Europe/Berlin")
    assert steps(data) == [1800] * 7 and data.xs[0, :, 0].tolist() == X
    assert 0 in steps(read("repeated_hour.csv", time_zone="UTC"))

    zoned = pd.date_range("2024-11-03", periods=6, freq="h", tz="America/New_York")
    local = pd.DataFrame(timed(zoned.tz_localize(None)))
    with pytest.raises(ValueError, match="`time_zone="):
        read_table(local)
    for data in (read_table(local[::-1], time_zone="America/New_York"), read(timed(zoned))):
        assert steps(data) == [HOUR] * 5 and np.all(np.diff(data.xs[0, :, 0]) > 0)
    with pytest.raises(ValueError, match="skip, or show twice"):
        read_table(local.drop(1), time_zone="America/New_York")


# Numbers


def test_points_that_may_group_thousands(read):
    for table in ("dotted_thousands.tsv", "t,x\n0.5,1.150\n1.5,85\n"):
        with pytest.raises(ValueError, match=r"column 'x'.*thousands mark.*`decimal=','`"):
            read(table)
    assert read("dotted_thousands.tsv", decimal=",").xs[0, 1:4, 0].tolist() == [850, 1000, 1150]
    assert read("t,x\n0,100\n1,95.125\n2,9.375\n3,2\n").xs[0, 1, 0] == 95.125


@pytest.mark.parametrize("code", [-999, -9999, 9999, -99.9, 999.9, -32768, 9.96921e36])
def test_a_code_for_missing_values(read, code):
    table = {"t": range(4), "x": [1.5, code, 0.9, -0.2]}
    with pytest.raises(ValueError, match=r"Row 3, column 'x'.*`missing=") as error:
        read(table)
    advised = str(error.value).split("`missing=")[1].split("`")[0]
    narrow = pd.DataFrame(table).astype("float32")
    for data in (read(table, missing=advised), read_table(narrow, missing=code)):
        np.testing.assert_allclose(data.xs[0, :, 0], [1.5, np.nan, 0.9, -0.2], 1e-6)
    assert read(table, missing="").xs[0, 1, 0] == code


def test_several_codes_and_words(read):
    table = "t;x\n0;1,5\n1;-99,9\n2;n.d.\n3;9999\n4;0\n5;0,5\n"
    with pytest.raises(ValueError, match="`missing=9999`"):
        read(table, missing=[-99.9, "n.d."])
    data = read(table, missing=[-99.9, "n.d.", 9999, 0])
    assert data.mask[0, :, 0].tolist() == [True, False, False, False, False, True]


def test_nines_are_judged_by_their_neighbours(read):
    for xs in ([999, 900, 400, 10], [0, 99, 99, 0], [-120, -99, -50, 3], [99.9, 99.2, 99.1, 99.1]):
        assert read({"t": range(4), "x": xs}).xs[0, :, 0].tolist() == xs
    for xs in ([5000, -999, 7000], [-50, -999, 400], [-999] * 3):
        with pytest.raises(ValueError, match="`missing=-999`"):
            read({"t": range(3), "x": xs})
    with pytest.raises(ValueError, match=r"missing time.*`skip_rows=3`"):
        read(timed([0, -999, 2]))


# Columns that are no states


@pytest.mark.parametrize("name", ["index_column.csv", "empty_notes.csv"])
def test_an_index_and_empty_notes_are_ignored(read, name):
    data = read(name)
    assert data.state_names == ("x", "y") and data.xs[0, :, 0].tolist() == X


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "...1", "Row", "idx", "No.", "sample_id", "#"])
def test_other_names_of_an_index(read, name):
    table = {name: [1, 2, 3, 5, 6, 7, 8, 9], "t": range(8), "x": X}
    assert read(table).state_names == read_table(pd.DataFrame(table)).state_names == ("x",)


def test_an_index_that_starts_again_with_each_run():
    frame = pd.DataFrame({"t": range(8), "x": X})
    both = pd.concat([frame.assign(run=1), frame.assign(run=2)]).reset_index()
    assert read_table(both, trajectory="run").state_names == ("x",)


def test_columns_that_keep_the_books_are_ignored(read):
    extras = {"run": 3, "site": "north", "notes": ["", "cloudy"] * 4, "split": [*"aaaaaabb"]}
    assert read({"t": range(8), "x": X} | extras).state_names == ("x",)
    assert read({"t": range(8), "index": X}).state_names == ("index",)


def test_a_counter_with_no_telling_name_is_queried(read):
    table = {"k": range(1, 9), "t": range(8), "x": X}
    with pytest.raises(ValueError, match=r"'k' seems to number the rows.*`states=`"):
        read(table)
    assert read(table, states=["k", "x"]).state_names == ("k", "x")


# Runs


@pytest.mark.parametrize(("label", "runs"), [("batch", 2), ("patient", 30)])
@pytest.mark.parametrize("name", ["same", "id", "rep", "Well", "Mouse ID", "Versuch"])
@pytest.mark.parametrize("text", [False, True])
def test_a_column_of_labels_must_be_named(label, runs, name, text):
    name = label if name == "same" else name
    frame = pd.read_csv(FOLDER / f"{label}_column.csv").rename(columns={label: name})
    frame[name] = frame[name].map("A{}".format) if text else frame[name]
    for rows in (frame, frame.iloc[:, ::-1]):
        with pytest.raises(ValueError, match=f"'{name}'.*`trajectory=`"):
            read_table(rows)
    data = read_table(frame, trajectory=name)
    assert data.state_names == ("x", "y") and len(data.xs) == runs


def test_labels_with_no_telling_name_show_in_the_order_of_times():
    frame = pd.read_csv(FOLDER / "patient_column.csv")
    frame["kg"] = 60 + 0.7 * frame.pop("patient")
    for states in (None, ["x", "y"]):
        with pytest.raises(ValueError, match=r"'kg' seems to label.*`trajectory=`"):
            read_table(frame, states=states)
    assert read_table(frame, states=["x", "y"], merge=True).xs.shape == (1, 90, 2)


def test_a_second_column_of_labels(read):
    table = {"run": [*"aaaabbbb"], "rep": [1, 1, 2, 2] * 2, "t": range(8), "x": X}
    with pytest.raises(ValueError, match="'rep' seems to label"):
        read(table, trajectory="run")
    assert read(table, trajectory=["run", "rep"]).xs.shape == (4, 2, 1)


@pytest.mark.parametrize(
    ("usual", "slip"), [("Ctrl", "ctrl"), ("é", "e\u0301"), ("A 1", "Ａ  1"), ("1", "1.0")]
)
def test_a_label_typed_another_way_is_the_same_run(read, usual, slip):
    table = {"run": [usual, slip, usual, usual, *"😀😀😀😀"], "t": [0, 1, 2, 3] * 2, "x": X}
    assert read(table, trajectory="run").xs[..., 0].tolist() == [X[:4], X[4:]]


@pytest.mark.parametrize("slip", ["Ctrl.", "Ctlr", "<b>Ctrl</b>"])
def test_a_mistyped_label_is_named(read, slip):
    table = {"run": ["Ctrl", slip, "Ctrl", "Ctrl", *"bbbb"], "t": [0, 1, 2, 3] * 2, "x": X}
    with pytest.raises(ValueError, match=r"Row 3, column 'run'.*slip for 'Ctrl'.*`skip_rows=3`"):
        read(table, trajectory="run")


def test_a_run_may_have_one_row(read):
    table = {"run": ["P10"] * 4 + ["P11"] * 3 + ["P12"], "t": range(8), "x": X}
    assert read(table, trajectory="run").present.sum(axis=1).tolist() == [4, 3, 1]


def test_labels_that_differ_only_in_case_can_be_two_runs(read):
    table = {"type": ["AA"] * 4 + ["Aa"] * 4, "t": [0, 1, 2, 3] * 2, "x": X}
    assert read(table, trajectory="type").xs[..., 0].tolist() == [X[:4], X[4:]]


@pytest.mark.parametrize("last", ["Total,2,10", "mean,0.5,2.5", "Summe,2,10", "Total,,10"])
def test_a_row_of_totals(read, last):
    table = f"run,t,x\na,0,1\na,1,2\nb,0,3\nb,1,4\n{last}\n"
    with pytest.raises(ValueError, match=r"Row 6.*`skip_rows=6`"):
        read(table, trajectory="run")
    assert read(table, trajectory="run", skip_rows=6).xs[..., 0].tolist() == [[1, 2], [3, 4]]


def test_totals_under_rows_with_no_times(read):
    with pytest.raises(ValueError, match=r"Row 4.*totals"):
        read(",x\n,1\n,2\nTotal,3\n", step=1.0)


@pytest.mark.parametrize("seed", range(20))
def test_one_run_in_any_order_raises_no_alarm(seed):
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2024-10-27", periods=30, freq="7min")
    columns = {"count": rng.poisson(3, 30), "on": np.arange(30) > 11, "x": rng.normal(size=30)}
    frame = pd.DataFrame({"t": dates if seed % 2 else np.arange(30)} | columns)
    orders = [rng.permutation(30), np.arange(30)[::-1], np.roll(np.arange(30), 18)]
    for order in orders:
        np.testing.assert_array_equal(read_table(frame.iloc[order]).xs[0, :, 2], frame["x"])


# Headers and layouts


def test_a_row_of_units_is_not_the_header(read):
    for options in ({}, {"time": "Zeit"}):
        data = read("units_row.csv", **options)
        assert data.state_names == ("Beute", "Jäger") and data.xs[0, :, 0].tolist() == X


@pytest.mark.parametrize(
    "top",
    [
        "t,x\nh,10^6 cells/mL",
        "t,x\nhours,×10⁶ / ml",
        "t,x\ns,1",
        "t,x\n,mg per 100 g",
        "t,x\nTS,m/s\n,Avg",
        "Zeit,x\ndays,N",
        "T,x\nmin,K",
        "Site,North\nyear,x",
        "Zeit,x\nday,g/L",
        "Duration,5,hours\nt,x",
        "Date,2024-01-01\ntime_s,x",
    ],
)
def test_other_rows_around_the_header(read, top):
    data = read(f"{top}\n1,1.5\n2,2.5\n4,3\n")
    assert (data.state_names, data.ts.tolist()) == (("x",), [[1, 2, 4]])


def test_replicate_columns(read):
    frame = pd.read_csv(FOLDER / "replicates.csv")
    numbered = frame.set_axis(["t", "OD rep1", "OD rep2", "OD rep3"], axis=1)
    for source in (FOLDER / "replicates.csv", frame, numbered):
        with pytest.raises(ValueError, match=r"'OD', like replicates.*`replicates='runs'`"):
            read_table(source)
        runs = read_table(source, replicates="runs", states="OD")
        np.testing.assert_array_equal(runs.xs[..., 0].T, frame.iloc[:, 1:])
        one = read_table(source, replicates="measurements")
        assert one.state_names == ("OD",) and one.ts[0, :4].tolist() == [0, 0, 0, 1]
        assert one.xs[0, :4, 0].tolist() == [1.5, 1.51, 1.49, 1.25]
    merged = read("t,a,,b\n0,1,2,5\n1,3,4,6\n", replicates="runs")
    assert merged.xs.tolist() == [[[1, 5], [3, 6]], [[2, 5], [4, 6]]]


def test_long_form(read):
    data = read("long_form.csv")
    assert data.state_names == ("x", "y") and data.ts.tolist() == [[0, 1, 2, 3]]
    assert data.xs.ravel().tolist() == X

    wide = pd.DataFrame({"run": [*"aaaabbbb"], "t": [0, 1, 2, 3] * 2, "x": X, "u": X[::-1]})
    long = wide.melt(["run", "t"], var_name="species", value_name="level").assign(sd=0.1)
    with pytest.raises(ValueError, match=r"'species' holds text.*`variable=`"):
        read_table(long, trajectory="run")
    with pytest.raises(ValueError, match="`value=`"):
        read_table(long, trajectory="run", variable="species")
    options = {"trajectory": "run", "inputs": "u", "input_mode": "held"}
    data = read_table(long, variable="species", value="level", **options)
    assert (data.xs.ravel().tolist(), data.us.ravel().tolist()) == (X, X[::-1])


def test_long_form_with_times_of_its_own_for_each_variable(read):
    data = read({"t": [0, 2, 4, 6, 1, 3, 5, 7], "variable": [*"xxxxyyyy"], "value": X})
    np.testing.assert_array_equal(data.xs[0, :2], [[1.5, np.nan], [np.nan, 0.7]])


# Files


def test_one_file_for_each_run(tmp_path):
    texts = ["t,x,y\n0,1,2\n1,3,4\n", "Y;t;x\n6,5;0;5\n8;2;7\n", "t,x (cm),y\n0,1,2\n1,3,4\n"]
    paths = [tmp_path / f"{name}.csv" for name in "abc"]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    data = read_table(paths[:2])
    assert data.xs.tolist() == [[[1, 2], [3, 4]], [[5, 6.5], [7, 8]]]
    with pytest.raises(ValueError, match=r"In .*c.csv: .*'x \(cm\)'.*`states=`"):
        read_table(paths)
    assert read_table(paths, states=["x", "y"]).xs.shape == (3, 2, 2)
    with pytest.raises(ValueError, match="In table 2: The times are not written as"):
        read_table([pd.DataFrame(timed(times)) for times in (DAYS, range(8))])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_files(tmp_path, suffix):
    path = tmp_path / f"a.csv.{suffix}"
    pd.DataFrame({"t": range(8), "x": X}).to_csv(path)
    assert read_table(path).xs.ravel().tolist() == X
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ValueError, match=f"cannot be read as a .{suffix} file"):
        read_table(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.mat", "MATLAB.*loadmat"), ("a.npz", "NumPy.*numpy.load"), ("a.h5", "HDF5.*h5py")],
)
def test_files_of_arrays_name_the_way_in(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\x89\xff")
    with pytest.raises(ValueError, match=f"{message}.*`sfl.Trajectories"):
        read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("lab/chemostat", None),
        ("lab/heater", "run"),
        ("lab/paramecia", "run"),
        ("lab/pendulum", None),
        ("lab/theophylline", "run"),
        ("ced", "trajectory"),
        ("lynx_hare", None),
        ("alpha_pinene", None),
    ],
)
def test_measured_data_is_read_whole(shared_data, name, label):
    path = shared_data / f"{name}.csv"
    data, frame = read_table(path, trajectory=label), pd.read_csv(path)
    states = frame.drop(columns=["split", "t", label], errors="ignore")
    assert data.state_names == tuple(states) and data.present.sum() == len(frame)
    np.testing.assert_allclose(np.nansum(data.xs, axis=(0, 1)), states.sum())
