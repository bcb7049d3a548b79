import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from references import rmse, wander

import kbfilter as kb
from kbfilter import simulators
from kbfilter.cli import main, pieces


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, system = tmp_path_factory.mktemp("cli"), simulators.growth()
    system.simulate(800, 0).table().to_csv(folder / "train.csv", index=False)
    runs = [
        system.simulate(rows, rows).table().assign(sequence=name) for name, rows in (("<b>long", 130), ("short", 20))
    ]
    pd.concat(runs).to_csv(folder / "test.csv", index=False)
    assert main(["fit", str(folder / "train.csv"), "-o", str(folder / "model.nc")]) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


def from_python(method="filter", **options):
    table = kb.read_table("test.csv").rename_axis("row")
    results = getattr(kb.load("model.nc"), method)(table, controls=table, **options)
    return np.concatenate([posterior.mean() for posterior in results])


def test_demo(run, folder):
    assert "kalman decoder" in run("demo --out demo").out
    assert (folder / "demo/posterior.png").read_bytes().startswith(b"\x89PNG")
    assert len(kb.load(folder / "demo/posterior.nc")) == 1000


@pytest.mark.parametrize("command", ["filter", "smooth"])
def test_every_output_holds_what_python_gives(run, command):
    expected = from_python(command)
    for name in ("out.nc", "out.zarr"):
        run(f"{command} model.nc test.csv -o {name} --grid 30")
        np.testing.assert_allclose(xr.load_dataset(name)["state_mean"], expected, atol=1e-5)
        np.testing.assert_allclose(kb.load(name).sel(sequence="short").mean(), expected[130:], atol=1e-4)
    run(f"{command} model.nc test.csv -o out.csv")
    for source in ("out.csv", io.StringIO(run(f"{command} model.nc test.csv").out)):
        np.testing.assert_allclose(pd.read_csv(source)[["mean_x_level"]], expected, atol=1e-5)


def test_forecast_takes_planned_controls(run, folder):
    (folder / "plan.csv").write_text("u_drive0\n8\n-8\n")
    table = pd.read_csv(io.StringIO(run("forecast model.nc test.csv --future plan.csv").out))
    assert list(table["time"]) == [130, 131, 20, 21]
    np.testing.assert_allclose(
        table[["mean_x_level"]], from_python("forecast", steps=2, future_controls=[np.array([8, -8])] * 2), atol=1e-5
    )


def test_evaluate_and_its_report(run, folder):
    scores = json.loads(run("evaluate model.nc test.csv --json --report report.html").out)
    assert scores["rmse"] == pytest.approx(rmse(from_python(), pd.read_csv("test.csv")["x_level"]))
    assert scores["nll"] < scores["baselines"]["kalman decoder"]["nll"] and 0.8 < scores["coverage"] < 1
    page = (folder / "report.html").read_text("utf-8")
    assert "&lt;b&gt;long" in page and "<b>" not in page and "://" not in page
    text = re.sub('src="data:[^"]*"', "", page)  # a picture's base64 may spell anything
    assert text.index("Verdict") < text.index("Scores") and "NaN" not in text and "accuracy" not in text


def test_plot(run, folder):
    run("filter model.nc test.csv -o drawn.nc")
    run("plot drawn.nc --truth test.csv --run short")
    assert (folder / "drawn.png").stat().st_size > 10_000


@pytest.mark.parametrize("name", ["part.nc", "part.csv"])
def test_plot_takes_a_state_and_a_range_of_time(run, monkeypatch, name):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure) or path.touch())
    run(f"filter model.nc test.csv -o {name}")
    run(f"plot {name} --truth test.csv --state x_level --start 10 --end 29")
    lines = {line.get_label(): line.get_xydata() for line in figures[0].axes[0].lines}
    np.testing.assert_allclose(lines["truth"], np.c_[10:30, pd.read_csv("test.csv")["x_level"][10:30]])
    np.testing.assert_allclose(lines["MAP"][:, 0], np.arange(10, 30))
    run(f"plot {name} --kind diagnostics --run short")
    assert len(figures[1].axes[0].lines[0].get_xdata()) == 20
    assert "no state 'speed'" in run(f"plot {name} --state speed", 2).err
    assert "runs from 0 to 129" in run(f"plot {name} --start 500", 2).err
    assert "not a kbfilter result" in run("plot test.csv", 2).err


def test_show_prints_the_explanation(run):
    assert run("show model.nc").out.strip() == str(kb.load("model.nc").explain())


def test_check_has_an_exit_status(run, folder):
    assert run("check model.nc test.csv").out.count("is like the training runs") == 2
    table = pd.read_csv("test.csv")
    table.loc[50:129, "y_sensor0"] *= -1
    table.to_csv("flipped.csv", index=False)
    long, short = json.loads(run("check model.nc flipped.csv --json --plot check.png", 1).out)["runs"]
    assert long["is_stale"] and abs(long["since"] - 50) < 5 and short["since"] is None
    assert (folder / "check.png").stat().st_size > 10_000


def test_named_columns_angles_bounds_and_sentinels(run, folder):
    states, readings = wander(600, 0)
    table = pd.DataFrame(
        {"t": np.arange(600) / 2, "Heading": (20 * states) % 360, "compass": (20 * readings) % 360, "note": "ok"}
    )
    table.loc[::7, "compass"] = -200
    table.to_csv("angles.csv", index=False)
    run(
        "fit angles.csv -o angles.nc --state heading --observe comp* --time t "
        "--periodic heading,compass=360 --missing -200"
    )
    assert json.loads(run("evaluate angles.nc angles.csv --json").out)["rmse"] < 6
    run("fit angles.csv -o series.nc --series --observe heading --periodic heading=360 --time t")
    assert list(pd.read_csv(io.StringIO(run("forecast series.nc angles.csv --steps 2").out))["time"]) == [300, 300.5]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("filter model.nc absent.csv -o bad.nc", "no file absent.csv"),
        ("filter test.csv test.csv -o bad.nc", "not a kbfilter file"),
        ("filter model.nc test.csv -o bad.nc --observe nope", "no column 'nope'"),
        ("filter model.nc test.csv -o bad.nc --observe x_*,y_*", "takes 1 observations"),
        ("filter model.nc test.csv -o test.csv", "also an input"),
        ("filter model.nc test.csv -o ./model.nc", "also an input"),
        ("filter model.nc test.csv -o bad.txt", "must end in"),
        ("filter model.nc test.csv -o nowhere/bad.nc", "no folder"),
        ("filter model.nc test.csv -o bad.nc --ci-prob 90", "between 0 and 1"),
        ("forecast model.nc test.csv -o bad.nc", "--future"),
        ("fit test.csv -o bad.nc --sequence x_level", "another role"),
        ("fit train.csv -o bad.nc --bounds x_level=5", "(low, high)"),
    ],
)
def test_errors_take_one_line_and_leave_nothing(run, folder, command, message):
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    output = run(command, status=2)
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["long.nc", "long.zarr", "long.csv"])
def test_an_interrupted_run_resumes_to_the_same_result(run, folder, monkeypatch, name):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 50)
    starts, real = [], pieces._next_piece

    def interrupted(job, tracker, table, start):
        starts.append(start)
        if starts == [0, 50, 100]:
            raise KeyboardInterrupt
        return real(job, tracker, table, start)

    monkeypatch.setattr(pieces, "_next_piece", interrupted)
    run(f"filter model.nc test.csv -o {name}", status=130)
    assert not (folder / name).exists() and len(list(folder.glob(f"{name}.unfinished/*/*.piece.nc"))) == 2
    run(f"filter model.nc test.csv -o {name}")
    assert starts == [0, 50, 100, 100] and not (folder / f"{name}.unfinished").exists()
    means = pd.read_csv(name)[["mean_x_level"]] if name.endswith("csv") else kb.load(name).mean()
    np.testing.assert_allclose(means, from_python(), atol=1e-4)


def test_standard_input_is_answered_row_by_row(run, folder):
    lines = (folder / "test.csv").read_text().splitlines(keepends=True)
    command = [sys.executable, "-m", "kbfilter", "filter", "model.nc", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as live:
        live.stdin.write(lines[0] + lines[1])
        answers = [live.stdout.readline(), live.stdout.readline()]
        for line in lines[2:6]:
            live.stdin.write(line)
            answers.append(live.stdout.readline())
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO("".join(answers)))[["mean_x_level"]], from_python()[:5], atol=1e-5
    )


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "Logger 7, started at noon\nRate:,10\n\n" + text,
        lambda text: text.replace("\n", ",\r"),
        lambda text: "sep=;\r\n" + text.replace(",", ";").replace("\n", "\r\n;;;\r\n"),
    ],
)
def test_standard_input_takes_tables_as_loggers_write_them(run, folder, retyped, monkeypatch):
    text = "".join((folder / "test.csv").read_text().splitlines(keepends=True)[:6])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(retyped(text).encode()), newline="\n"))
    answers = pd.read_csv(io.StringIO(run("filter model.nc -").out))
    np.testing.assert_allclose(answers[["mean_x_level"]], from_python()[:5], atol=1e-5)


@pytest.mark.parametrize("dropped", [["time"], ["time", "sequence"]])
def test_standard_input_needs_no_time_column(run, folder, dropped, monkeypatch):
    pd.read_csv("train.csv").drop(columns="time").to_csv("untimed.csv", index=False)
    run("fit untimed.csv -o untimed.nc")
    pd.read_csv("test.csv").iloc[[0, 130, 1, 2, 131]].drop(columns=dropped).to_csv("few.csv", index=False)
    run("filter untimed.nc few.csv -o few_result.csv")
    monkeypatch.setattr(sys, "stdin", io.StringIO((folder / "few.csv").read_text()))
    live, whole = pd.read_csv(io.StringIO(run("filter untimed.nc -").out)), pd.read_csv("few_result.csv")
    live = live.sort_values("sequence", kind="stable") if "sequence" in live else live
    np.testing.assert_allclose(live[["time", "mean_x_level"]], whole[["time", "mean_x_level"]], atol=1e-5)


@pytest.mark.parametrize("spoiled", ["nothing", "a gap", "a late stamp", "a word", "an early time"])
def test_waiting_rows_get_the_answers_that_they_would_one_by_one(run, folder, spoiled, monkeypatch):
    table = pd.read_csv("test.csv").iloc[85:140].astype(object)
    reading = next(name for name in table if name.startswith("y_"))
    if spoiled == "a gap":
        table = table.drop(index=[110, 111])
    elif spoiled != "nothing":
        column, cell = {"a late stamp": ("time", 110.6), "a word": (reading, "oops"), "an early time": ("time", 3)}[
            spoiled
        ]
        table.loc[110, column] = cell
    text, outcomes = table.to_csv(index=False), []
    for source in (io.StringIO(text), io.TextIOWrapper(io.BytesIO(text.encode()))):  # the first gives a line at a time
        monkeypatch.setattr(sys, "stdin", source)
        outcomes.append(run("filter model.nc -", 2 * (spoiled in ("a word", "an early time"))))
    singly, together = (pd.read_csv(io.StringIO(outcome.out)) for outcome in outcomes)
    pd.testing.assert_frame_equal(singly, together, rtol=1e-3, atol=1e-4)
    assert outcomes[0].err == outcomes[1].err


@pytest.mark.slow
def test_workers_change_nothing(run):
    run("filter model.nc test.csv -o alone.nc")
    run("filter model.nc test.csv -o shared.nc --workers 2")
    xr.testing.assert_equal(kb.load("shared.nc").summary(), kb.load("alone.nc").summary())


def test_a_result_is_never_published_with_pieces_missing(run, folder, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 50)
    real = pieces._next_piece

    def overtaken(job, tracker, table, start):
        for piece in folder.glob("raced.csv.unfinished/*/*.piece.nc") if start == 100 else ():
            piece.unlink()
        return real(job, tracker, table, start)

    monkeypatch.setattr(pieces, "_next_piece", overtaken)
    assert "another run" in run("filter model.nc test.csv -o raced.csv", status=2).err
    assert not (folder / "raced.csv").exists()
    monkeypatch.setattr(pieces, "_next_piece", real)
    run("filter model.nc test.csv -o raced.csv")
    np.testing.assert_allclose(pd.read_csv("raced.csv")[["mean_x_level"]], from_python(), atol=1e-4)


@pytest.mark.parametrize(("stream", "table"), [("stdout", "test.csv"), ("stdin", "-")])
def test_a_closed_stream_is_an_error(run, monkeypatch, stream, table):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert "is closed" in run(f"filter model.nc {table}", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_streams(run, folder, monkeypatch, encoding):
    text = "".join((folder / "test.csv").read_text().splitlines(keepends=True)[:4]).replace("\n", "\n# s,m\n", 1)
    source, sink = io.BufferedReader(io.BytesIO(f"# {text}".encode(encoding))), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr("os.linesep", "\r\n")
        patch.setattr(sys, "stdin", io.TextIOWrapper(source, "cp1252"))
        patch.setattr(sys, "stdout", io.TextIOWrapper(sink, newline="\r\n"))
        run("filter model.nc -")
        written = sink.getvalue()
    assert written.count(b"\r") == 4
    np.testing.assert_allclose(pd.read_csv(io.BytesIO(written))[["mean_x_level"]], from_python()[:3], atol=1e-5)


def test_time_and_run_columns_under_other_names(run):
    states, readings = wander(200, 0)
    table = pd.DataFrame({"lap": np.arange(200) // 50, "t": np.arange(200) / 2, "x_p": states, "y_p": readings})
    table.to_csv("laps.csv", index=False)
    run("fit laps.csv -o laps.nc --sequence lap --time t --rule residual")
    for old, new, option in (("lap", "trial", "--sequence"), ("t", "seconds", "--time")):
        table.rename(columns={old: new}).to_csv("renamed.csv", index=False)
        assert f"{option} {new}" in run("filter laps.nc renamed.csv", status=2).err
        assert run(f"filter laps.nc renamed.csv {option} {new}").out == run("filter laps.nc laps.csv").out
        run(f"filter laps.nc renamed.csv {option}=")
    table.assign(lap=np.repeat(["1.5", "1.50"], 100)).to_csv("renamed.csv", index=False)
    assert pd.read_csv(io.StringIO(run("filter laps.nc renamed.csv").out), dtype=str)["sequence"].nunique() == 2


def test_dates_under_any_name_are_the_time(run):
    table = pd.read_csv("train.csv").drop(columns="time").assign(Day=pd.date_range("2026-01-01", periods=800))[:200]
    table.to_csv("days.csv", index=False)
    run("fit days.csv -o days.nc --rule residual")
    assert "2026-01-04" in run("filter days.nc days.csv").out
    table[::-1].to_csv("days.csv", index=False)
    assert "line 3: Day" in run("filter days.nc days.csv", status=2).err
