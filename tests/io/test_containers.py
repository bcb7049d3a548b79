"""Tables inside archives, workbooks, JSON and files of arrays."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

import kbfilter as kb
from kbfilter.core.limits import LIMITS

TEXT = b"time,level\n0,1.5\n1,2.5\n"
COLUMNS = {"time": [0, 1], "level": [1.5, 2.5]}
TIME = np.arange(4) / 2
GYRO = np.arange(8.0).reshape(4, 2)
SPREAD = {"time": list(TIME), "gyro_0": [0, 2, 4, 6], "gyro_1": [1, 3, 5, 7]}


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def packed(folder, suffix, content):
    if suffix == "zip":
        return zipped(folder / "log.zip", {"day/log.csv": content, "__MACOSX/._log.csv": b"\0", "README.txt": b"Hi"})
    (folder / f"log.csv.{suffix}").write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress(content))
    return folder / f"log.csv.{suffix}"


def workbook(folder, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text(tmp_path, suffix):
    assert kb.read_table(packed(tmp_path, suffix, TEXT)).to_dict("list") == COLUMNS


def test_an_archive_of_two_tables_names_them(tmp_path):
    with pytest.raises(kb.InputError, match=r"a\.csv, b\.csv"):
        kb.read_table(zipped(tmp_path / "logs.zip", {"a.csv": TEXT, "b.csv": TEXT}))


@pytest.mark.parametrize("suffix", ["gz", "zip"])
@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("bytes in one unpacked file", TEXT * 100),
        ("bytes in one unpacked line", b"0" * 2000),
        ("rows in one call, counting those in gaps", b"y\n" + b"0\n" * 2000),
    ],
    ids=["bytes", "line", "rows"],
)
def test_the_limits_count_what_is_unpacked(tmp_path, monkeypatch, suffix, limit, content):
    monkeypatch.setitem(LIMITS, limit, 1000)
    with pytest.raises(kb.InputError, match=f"too many {limit}"):
        kb.read_table(packed(tmp_path, suffix, content))


def test_formats_that_compress_inside_count_too(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "bytes in one unpacked file", 5000)
    np.savez_compressed(tmp_path / "log.npz", level=np.zeros(1000))
    savemat(tmp_path / "log.mat", {"log": {"level": np.zeros(1000)}}, do_compression=True)
    for path in (tmp_path / "log.npz", tmp_path / "log.mat", workbook(tmp_path, ["y"], [1])):
        with pytest.raises(kb.InputError, match="too many bytes"):
            kb.read_table(path)


@pytest.mark.parametrize("cells", [[1, "#REF!", 3], ["#DIV/0!"] * 3])
def test_a_spreadsheets_errors_are_refused_until_they_are_declared(tmp_path, cells):
    path = workbook(tmp_path, ["time", "y"], *enumerate(cells))
    with pytest.raises(kb.InputError, match=f"column y: '{cells[1]}'.*--missing"):
        kb.read_table(path)
    assert list(kb.read_table(path, missing=cells[1])["y"].isna()) == [cell == cells[1] for cell in cells]


def test_a_formula_without_its_result_is_refused(tmp_path):
    with pytest.raises(kb.InputError, match=r"line 3, column y.*formula"):
        kb.read_table(workbook(tmp_path, ["time", "y"], [0, 1], [1, "=B2+1"]))


def test_a_workbook_with_a_title_an_empty_cell_and_a_legend(tmp_path):
    path = workbook(tmp_path, ["Pond"], ["time", "y"], [0, 1.5], [1, None], [2, "#N/A"], [], ["y: depth in m"])
    np.testing.assert_array_equal(kb.read_table(path), [[0, 1.5], [1, np.nan], [2, np.nan]])


@pytest.mark.parametrize("gyro", [GYRO, GYRO.T])
def test_arrays_become_columns_whichever_way_they_lie(tmp_path, gyro):
    np.savez(tmp_path / "log.npz", gyro=gyro, time=TIME[:, None], rate=2, position=[1, 2, 3])
    assert kb.read_table(tmp_path / "log.npz").to_dict("list") == SPREAD


def test_arrays_are_never_unpickled_or_left_out_in_silence(tmp_path):
    np.savez(tmp_path / "code.npz", time=np.array([{}, {}]))
    with pytest.raises(kb.InputError, match="allow_pickle"):
        kb.read_table(tmp_path / "code.npz")
    np.savez(tmp_path / "two.npz", time=TIME, gps=np.zeros(50))
    with pytest.raises(kb.InputError, match=r"gps has the shape \(50,\)"):
        kb.read_table(tmp_path / "two.npz")


def test_a_matlab_structure(tmp_path):
    savemat(tmp_path / "log.mat", {"log": {"time": TIME, "gyro": GYRO, "site": "pier"}})
    assert kb.read_table(tmp_path / "log.mat").to_dict("list") == SPREAD


def test_a_matlab_file_that_crashes_its_reader_is_an_error(tmp_path):
    savemat(tmp_path / "log.mat", {"time": TIME})
    content = bytearray((tmp_path / "log.mat").read_bytes())
    content[176] = 200  # the type of the array's numbers
    (tmp_path / "log.mat").write_bytes(content)
    with pytest.raises(kb.InputError, match="cannot be read as a MATLAB file"):
        kb.read_table(tmp_path / "log.mat")


def test_json_lines_with_nested_absent_and_faulty_values(tmp_path):
    records = [{"time": 2**60 + 1, "gps": {"east": 1.5}, "gyro": [1, 2]}, {"time": 2**60 + 3, "gyro": [3, None]}]
    text = "\n\n".join(map(json.dumps, records))
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    table = kb.read_table(tmp_path / "log.jsonl.gz").set_index("time")
    assert list(table.index) == [2**60 + 1, 2**60 + 3] and list(table) == ["gps_east", "gyro_0", "gyro_1"]
    np.testing.assert_array_equal(table, [[1.5, 1, 2], [np.nan, 3, np.nan]])
    (tmp_path / "cut.jsonl").write_text(text[:-3])
    with pytest.raises(kb.InputError, match="line 3 is not JSON"):
        kb.read_table(tmp_path / "cut.jsonl")
