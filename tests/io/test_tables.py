"""Tables as people save and type them."""

import numpy as np
import pandas as pd
import pytest

import kbfilter as kb

CLEAN = "time,x_µ,y_1\n2026-03-12 10:00,1.5,-20.25\n2026-03-13 10:00,2,\n2026-03-14 10:00,1234.5,3e-3\n"
EXPECTED = pd.DataFrame(
    {"time": pd.date_range("2026-03-12 10:00", periods=3), "x_µ": [1.5, 2, 1234.5], "y_1": [-20.25, np.nan, 0.003]}
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(layout):
    return (
        CLEAN.replace("2026-03-12", layout.format(12))
        .replace("2026-03-13", layout.format(13))
        .replace("2026-03-14", layout.format(14))
    )


def read(tmp_path, content, encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(content.encode(encoding))
    return kb.read_table(tmp_path / "table.csv", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        EUROPEAN,
        EUROPEAN.replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("time", "Time").replace(",2,", ",2,N/A"),
        "Field trial, day 2\n\n" + CLEAN,
        "sep=;\nField trial;;\n" + EUROPEAN,
        dated("{}/03/2026"),
        dated("3/{}/2026"),
        dated("{}.03.26"),
        dated("{} Mar 2026"),
    ],
)
def test_every_spelling_gives_the_same_table(tmp_path, content, encoding):
    pd.testing.assert_frame_equal(read(tmp_path, content, encoding), EXPECTED)


def test_a_lone_column_keeps_its_header_and_its_decimal_commas(tmp_path):
    assert read(tmp_path, "Depths\ny_level\n1,5\n2,25\n3\n").to_dict("list") == {"y_level": [1.5, 2.25, 3]}


def test_ambiguity_is_named_and_can_be_settled(tmp_path):
    dates, numbers = "time,y\n01/02/2026,1\n02/02/2026,2\n", "time\ty\n0\t1,234\n1\t2,500\n"
    with pytest.raises(kb.InputError, match=r"line 2.*day first or month first"):
        read(tmp_path, dates)
    assert read(tmp_path, dates, date_format="%d/%m/%Y")["time"][0] == pd.Timestamp("2026-02-01")
    with pytest.raises(kb.InputError, match="decimal or thousands"):
        read(tmp_path, numbers)
    assert [read(tmp_path, numbers, decimal=mark)["y"][0] for mark in ",."] == [1.234, 1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n" + CLEAN.replace(",2,", ",oops,"), r"table.csv, line 4, column x_µ: 'oops' is not a number"),
        (CLEAN.replace("y_1", "x_µ"), r"table.csv, header line, column 3: 'x_µ' is there twice"),
        (CLEAN.replace(",2,", ",inf,"), "line 3, column x_µ: 'inf' is infinite"),
        (CLEAN.replace(",2,", ",2,5,6"), "line 3 has more cells"),
        (CLEAN.replace("2026-03-13", "soon"), "line 3, column time"),
        ("a,b\n1,2\n,\n3,4\n", "line 3 is empty and there is no time column"),
        ("sequence,y\nwalk,1\nWALK,2\n", "line 3, column sequence: 'WALK' looks like 'walk'"),
        ("sequence,y\nwalk,1\nwalk\0,2\n", "line 3, column sequence: .* looks like 'walk'"),
        ("1,2\n3,4\n", "no header"),
        ("", "is empty"),
    ],
)
def test_faults_are_located(tmp_path, content, message):
    with pytest.raises(kb.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".nc"])
def test_other_formats(tmp_path, suffix):
    path = tmp_path / f"table{suffix}"
    if suffix == ".xlsx":
        with pd.ExcelWriter(path) as book:
            EXPECTED.to_excel(book, startrow=2, index=False)
            book.sheets["Sheet1"]["A1"] = "Field trial"
    else:
        indexed = EXPECTED.set_index("time")
        indexed.to_parquet(path) if suffix == ".parquet" else indexed.to_xarray().to_netcdf(path, engine="h5netcdf")
    pd.testing.assert_frame_equal(kb.read_table(path), EXPECTED, check_dtype=False)


ROWS = "0,1.5,20\n1,1.6,21\n2,1.7,22\n"


@pytest.mark.parametrize(
    "content",
    [
        "# time,depth,heat\n" + ROWS,
        "#,time,depth,heat\n" + ROWS,
        "# time depth heat\n" + ROWS,
        "% run 4; calm\n%\ttime\tdepth\theat\n" + ROWS.replace(",", "\t"),
        "# a dive\n#  time  depth heat\n# s m degC\n" + ROWS.replace(",", "   "),
        "// note, 12\n" * 100
        + "time,depth,heat\n# started\n"
        + ROWS.replace("1,1.6", "# paused at 12, briefly\n1,1.6"),
        "Pier, east side, low tide, calm\ntime,depth,heat\n" + ROWS,
        "Pier,east,calm\ntime,depth,heat\n" + ROWS,
        "Rate,10\nStart,2026-01-01\nSerial,1,2\ntime,depth,heat\n" + ROWS,
        "time,depth,heat\n[s],[m],[°C]\n" + ROWS,
        "time,depth,heat\nticks,fathoms,-\n,Avg,Avg\n" + ROWS,
        "time,depth,heat\n-,-,-\n" + ROWS,
        ",depth,heat\ntime,,\n" + ROWS,
        "time depth heat\n" + ROWS.replace(",", " ").replace(".", ","),
    ],
)
def test_the_header_is_found_and_no_row_is_lost(tmp_path, content):
    assert read(tmp_path, content).to_dict("list") == {
        "time": [0, 1, 2],
        "depth": [1.5, 1.6, 1.7],
        "heat": [20, 21, 22],
    }


@pytest.mark.parametrize("top", ["time,hand,,foot,\n", "camera,A,A,A,A\ntime,hand,hand,foot,foot\n"])
def test_several_rows_of_names_are_joined(tmp_path, top):
    table = read(tmp_path, top + ",x,y,x,y\n0,1,2,3,4\n1,5,6,7,8\n")
    assert table.iloc[1].to_dict() == {"time": 1, "hand_x": 5, "hand_y": 6, "foot_x": 7, "foot_y": 8}


@pytest.mark.parametrize("header", ["time,depth,heat", "time,450,550"])
@pytest.mark.parametrize("row", range(5))
@pytest.mark.parametrize("stray", ["{},OVER,3", "{},OVER,OVER", "OVER,OVER,OVER"])
def test_a_stray_word_is_named_wherever_it_is(tmp_path, header, row, stray):
    rows = [(stray if k == row else "{},2,3").format(k) for k in range(5)]
    with pytest.raises(kb.InputError, match=f"line {row + 2}.*OVER"):
        read(tmp_path, "\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time a b\n0 1 2\n1 3\n2 4 5\n", "line 3 lacks a cell"),
        ('time,a,note\n0,1,"pipe\n1,2,ok\n2,3,of 5"\n3,4,ok\n', "line 2 opens a quotation"),
        ("time,y\n26-01-13,1\n26-01-14,2\n", "--date-format"),
        ("time,y\n2026-01-13,1\n2026-01-14,2\n2026-0", "line 4, column time"),
        ("y\n1\n2\nNaN\nOVER\n", "line 5, column y"),
        ("y\n#DIV/0!\n1\n2\n", "line 2, column y"),
        ("time,y\nJan 5,1\nJan 6,2\n", "line 2, column time"),
        ("time,y\n0,1\n1,1\x002\n2,3\n", "line 3, column y"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(kb.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("header", "layout"),
    [
        ("time", "%m/%d/%y %I:%M:%S %p"),
        ("time", "%d.%m.%Y %H.%M.%S"),
        ("time", "%d-%b-%y %H:%M"),
        ("time", "%A, %B %d, %Y %I:%M %p"),
        ("time", "%Y/%m/%d %H:%M"),
        ("time", "%Y%m%dT%H%M%S"),
        ("time", "%a %b %d %H:%M:%S %Y"),
        ("", "%Y-%m-%d %H:%M:%S"),
        ("Date;Time", "%d/%m/%Y;%H.%M.%S"),
        ("time;day", "%I:%M %p;%d %B %Y"),
    ],
)
def test_spellings_of_dates(tmp_path, header, layout):
    dates = pd.date_range("2026-05-31 11:30", periods=4, freq="390min")
    table = read(tmp_path, f"{header};y\n" + "".join(f"{date:{layout}};1,5\n" for date in dates))
    assert list(table["time"]) == list(dates) and list(table["y"]) == [1.5] * 4


def test_a_number_is_never_parsed_twice(tmp_path):
    assert set(read(tmp_path, "a;b\n" + "1,250;2\n" * 270_000 + "NA;2\n")["a"].dropna()) == {1.25}
    pd.DataFrame({"a": [1.125, "0,5", None, 2], "b": 1}).to_excel(tmp_path / "book.xlsx", index=False)
    np.testing.assert_array_equal(kb.read_table(tmp_path / "book.xlsx")["a"], [1.125, 0.5, np.nan, 2])


def test_a_columns_own_decimal_mark_goes_before_the_files(tmp_path):
    assert list(read(tmp_path, "a;b;c\n1,5;2,5;1.250\n2,5;3,5;0.5\n")["c"]) == [1.25, 0.5]


def test_labels_and_long_stamps_keep_every_character(tmp_path):
    table = read(tmp_path, "sequence,time,Δ\n2.1,1800000000000000001,1\n,,\n2.10,1800000000000000003,2\n")
    assert table.to_dict("list") == {
        "sequence": ["2.1", "2.10"],
        "time": [18 * 10**17 + 1, 18 * 10**17 + 3],
        "Δ": [1, 2],
    }


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_an_unnamed_index_of_dates_is_the_time(tmp_path, suffix):
    frame = EXPECTED.set_index("time").rename_axis(None)
    getattr(frame, "to_" + suffix.replace("xlsx", "excel"))(tmp_path / f"table.{suffix}")
    pd.testing.assert_frame_equal(kb.read_table(tmp_path / f"table.{suffix}"), EXPECTED, check_dtype=False)


def test_a_lone_column_keeps_its_missing_rows(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, 'y\n""\n1\n""\n2\n')["y"], [np.nan, 1, np.nan, 2])


@pytest.mark.parametrize(
    "content",
    [
        "Gain,Rate,Range\n2,10,5\ntime,depth,heat\n" + ROWS,
        "Channel,1,2\nUnit,m,K\nOffset,0.0,0.5\n[data]\ntime,depth,heat\n" + ROWS,
        "#time depth heat\n#hr ft degF\n" + ROWS.replace(",", " "),
        "time,,\n,depth,heat\n" + ROWS,
        "# Pier  east  side\n# 260  5.1  52.1\n# time, depth, heat\n" + ROWS.replace(",", ",   "),
        ",depth,heat\n" + ROWS.replace(",1.", ".0,1."),
        "time,depth,heat\n" + ROWS + "\ndepth: below the pier, in m\nheat: of 2 probes, 1, 3\nMean,1.6,21\n",
        "time,depth,heat\n" + ROWS + 'END OF DATA\n#3 rows\nProbe: the 5" one, north, deep\n',
        "time;depth;heat\n" + ROWS.replace(",", ";") + ";;\nSaved 2026-01-05 10:00, by unit 7;;\n-999 = none;;\n",
        "time depth heat\n" + ROWS.replace(",", " ") + "\nStation 4, pier 2, 2026\n",
    ],
)
def test_settings_above_and_notes_below_are_left_out(tmp_path, content):
    expected = {"time": [0, 1, 2], "depth": [1.5, 1.6, 1.7], "heat": [20, 21, 22]}
    assert read(tmp_path, content).to_dict("list") == expected


@pytest.mark.parametrize(
    ("top", "names"),
    [
        (
            ",,arm,,,leg,,\nFrame,Take,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm",
            "Frame Take arm_X arm_Y arm_Z leg_X leg_Y leg_Z",
        ),
        ("Frame,Time,arm,,,leg,,\n,,X1,Y1,Z1,X2,Y2,Z2", "Frame time arm_X1 arm_Y1 arm_Z1 leg_X2 leg_Y2 leg_Z2"),
        ("Frame,Time,arm,,,leg,,\n,s,X,Y,Z,X,Y,Z", "Frame time arm_X arm_Y arm_Z leg_X leg_Y leg_Z"),
        (",,L,,,,R,\n,,p,,v,,p,\ntime,n,x,y,x,y,x,y", "time n L_p_x L_p_y L_v_x L_v_y R_p_x R_p_y"),
        ("time,Take,arm,,,leg,,", "time Take arm arm_2 arm_3 leg leg_2 leg_3"),
        ("time,marker1,marker2,dec1,dec2,a,b,c", "time marker1 marker2 dec1 dec2 a b c"),
    ],
)
def test_names_that_span_columns(tmp_path, top, names):
    table = read(tmp_path, f"Walk 3\n{top}\n0,1,2,3,4,5,6,7\n8,9,10,11,12,13,14,15\n")
    assert list(table) == names.split()
    np.testing.assert_array_equal(table, np.arange(16).reshape(2, 8))


def test_settings_over_a_first_column_that_is_empty(tmp_path):
    table = read(tmp_path, "Unit\tV\tV\nStep\t0.1\t0.1\nX\tdrive\tload\n\t1.5\t2.5\n\t3.5\t4.5\n")
    assert table[["drive", "load"]].to_numpy().tolist() == [[1.5, 2.5], [3.5, 4.5]]


def test_spaces_between_columns_and_within_stamps(tmp_path):
    table = read(tmp_path, "time y\n2026-01-13 23:00 1.5\n2026-01-14 01:00 2.5\n")
    assert list(table["time"].dt.hour) == [23, 1] and list(table["y"]) == [1.5, 2.5]


@pytest.mark.parametrize("label", ["extra", "lap: 2", "#2"])
def test_a_last_run_with_an_odd_label_is_no_note(tmp_path, label):
    table = read(tmp_path, "sequence,y\n" + "1,0.5\n" * 9 + "\n" + f"{label},1.5\n" * 3)
    assert list(table["sequence"]) == ["1"] * 9 + [label] * 3


def test_the_headers_line_can_be_given(tmp_path):
    content = "5;6\n" * 500 + "400,500\nnm,nm\n1,2\n3,4\n"
    assert read(tmp_path, content, header=501).to_dict("list") == {"400": [1, 3], "500": [2, 4]}
    assert list(read(tmp_path, content, header=(501, 502))) == ["400_nm", "500_nm"]
    for line, message in ((900, "nothing on line 900"), (0, "from 1")):
        with pytest.raises(kb.InputError, match=message):
            read(tmp_path, content, header=line)


def test_words_can_be_declared_missing(tmp_path):
    content = "time,a,b\n0,MM,MM\n1,mm,Bad\n2,1.5,2.5\n3,2.5,3.5\n"
    table = read(tmp_path, content, missing={"*": "MM", "b": ["Bad"]})
    np.testing.assert_array_equal(table[["a", "b"]], [[np.nan] * 2, [np.nan] * 2, [1.5, 2.5], [2.5, 3.5]])
    with pytest.raises(kb.InputError, match=r"line 3, column b.*--missing Bad"):
        read(tmp_path, content, missing="MM")


def test_a_table_of_tags_and_values(tmp_path):
    content = "tag,time,value,quality\nb,0,1.5,good\nb,2,2.5,good\na,1,7,good\na,2,8,good\na,2,8,good\n"
    table = read(tmp_path, content, long=("Tag", "Value"))
    assert list(table) == ["time", "b", "a"]
    np.testing.assert_array_equal(table, [[0, 1.5, np.nan], [1, np.nan, 7], [2, 2.5, 8]])
    for line, message in (("a,2,9,good\n", "line 7, column tag.*another value"), ("a,0,Off,bad\n", "line 7, column a")):
        with pytest.raises(kb.InputError, match=message):
            read(tmp_path, content + line, long=("tag", "value"))
