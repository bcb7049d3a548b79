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
