import csv
import re
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import seaborn as sns

import gpukit
from gpukit import reference
from gpukit.device import doctor, timer
from gpukit.errors import RecordError, UsageError
from gpukit.lab import display, session, settings
from gpukit.results import record
from gpukit.results.race import Race
from gpukit.results.record import load
from gpukit.results.statistics import Estimate
from gpukit.results.timing import Timing
from tests.helpers import Outside, normal

KERNEL = "__global__ void fill(float* y) { y[threadIdx.x] = 1; }"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a small experiment in which checks are real and times are made up."""

    def measure(trial, *_):
        race, watches = session.verify(trial)
        made_up = Timing(status="timed", checked=True, samples=[5] * 12)
        return Race(timings=dict.fromkeys(race.timings, made_up)), watches

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "measure", measure)
    monkeypatch.setattr(session, "can_time", lambda: True)
    (tmp_path / "fill.cu").write_text(KERNEL)
    outside = Outside()

    def sweep(sizes, stop_at=None, label="=1+1", **parameters):
        def setup(size):
            outside.visit(size)
            y, kernel = gpukit.empty(size), gpukit.Kernel("fill.cu", "fill")
            return gpukit.Trial({label: lambda: kernel(y, grid=1, block=size)})

        outside.stop_at, outside.visited = stop_at, []
        sweep.set_up = outside.visited
        names = {"source": "gpu", "out": "out"} | parameters
        cell = "; ".join(f"{key} = {value!r}" for key, value in names.items() if key != "cell")
        lab = gpukit.Experiment("mine", names | {"In": [cell, names.get("cell", "")]})
        cases = lab.sweep("sizes", setup, size=sizes)
        lab.finish()
        return cases

    return sweep


def test_an_interrupted_run_carries_on_and_leaves_earlier_results_whole(sweep, tmp_path):
    sweep([1])
    with pytest.raises(KeyboardInterrupt):
        sweep([1, 2, 3, 4], stop_at=3)
    assert len(load(tmp_path / "out" / "mine.json").cases) == 1
    (journal,) = tmp_path.glob("out/.*.unfinished")
    journal.write_bytes(journal.read_bytes() + b'\n{"case": {"timi')  # killed in mid-line
    sweep([1, 2, 3, 4])
    assert sweep.set_up == [3, 4] and len(load(tmp_path / "out" / "mine.json").cases) == 4
    sweep([1, 2])
    assert sweep.set_up == [1, 2]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_a_case_that_would_make_the_record_unreadable_is_refused(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_BYTES", 100_000)
    lab = gpukit.Experiment("mine", {"source": "gpu", "out": "out"})
    lab.observe("deep", lambda: nested(29))
    with pytest.raises(RecordError, match=r"'deeper' .* nested more than the 32"):
        lab.observe("deeper", lambda: nested(30))
    for _ in range(3):  # a case that is measured again counts once
        lab.observe("long", lambda: "x" * 60_000)
    with pytest.raises(RecordError, match=r"'another' .* larger than"):
        lab.observe("another", lambda: "x" * 60_000)
    lab.finish()
    assert [case.sweep for case in load(tmp_path / "out" / "mine.json").cases] == ["deep", "long"]


@pytest.mark.parametrize("others", [0, 1])
def test_a_verdict_on_an_observation_tells_of_another_process(sweep, monkeypatch, capsys, others):
    watched = SimpleNamespace(conditions=lambda: {"other_processes": others})
    monkeypatch.setattr(timer, "timer", lambda: watched)
    lab = gpukit.Experiment("mine", {"source": "gpu", "out": "out"})
    case = lab.observe("idle", lambda: 2.0)
    lab.claim("It idles.", lambda: Estimate(*[case.observed] * 3), about=2)
    assert capsys.readouterr().out.count("another process was using the GPU") == others


def test_parameters_too_deep_for_a_record_leave_the_earlier_one_whole(sweep, tmp_path):
    sweep([1])
    with pytest.raises(RecordError, match="not written"):
        lab = gpukit.Experiment("mine", {"source": "gpu", "out": "out", "tree": nested(40)})
        lab.observe("one", lambda: 1)
        lab.finish()
    assert len(load(tmp_path / "out" / "mine.json").cases) == 1


@pytest.mark.parametrize("change", ["seed", "kernel", "cell"])
def test_finished_cases_are_not_reused_after_a_change(sweep, tmp_path, change):
    with pytest.raises(KeyboardInterrupt):
        sweep([1, 2], stop_at=2)
    if change == "kernel":
        (tmp_path / "fill.cu").write_text(KERNEL + "\n")
    sweep([1, 2], **{"seed": {"seed": 1}, "cell": {"cell": "edited"}}.get(change, {}))
    assert sweep.set_up == [1, 2]


def test_any_axis_is_kept(sweep, tmp_path):
    def setup(dtype, **_):
        assert dtype is np.float32
        return gpukit.Trial({"a": lambda: None})

    axes = {"method": ["mine"], "gpu": [3], "sweep": ["x"], "result": [4], "scale": [np.float32(2)]}
    lab = gpukit.Experiment("mine", {"source": "gpu", "out": "out"})
    cases = lab.sweep("all", setup, dtype=[np.float32], **axes)
    lab.finish()
    (row,) = csv.DictReader((tmp_path / "out" / "mine.csv").read_text().splitlines())
    names = ["parameter method", "parameter gpu", "parameter sweep", "result", "scale", "dtype"]
    assert [row[name] for name in names] == ["mine", "3", "x", "4", "2.0", "float32"]
    assert (row["method"], row["sweep"]) == ("gated", "all") and len(cases.where(dtype=np.float32))


def test_any_contender_can_be_ranked_and_one_that_is_absent_is_said_to_be(
    sweep, monkeypatch, capsys
):
    lab, ended = gpukit.Experiment("mine", {"source": "gpu", "out": "out"}), []
    monkeypatch.setattr(display, "end", lambda summary, *_: ended.extend(summary.standings))
    cases = lab.sweep("one", lambda: gpukit.Trial({"new": list, "old": list}))
    lab.rank("By name", cases, ["old"], name="new")
    lab.rank("By default", cases, ["old"])
    lab.finish()
    assert (ended[0].cases, ended[0].over_peer) == (1, 1) and "called tuned" in ended[1].reason
    assert "By default is not ranked" in capsys.readouterr().out


def test_a_case_too_large_is_a_row_marked_skipped(sweep):
    table = sweep([2**42, 2]).table()
    assert table.status.tolist() == ["skipped", "timed"] and "bytes needed" in table.note[0]


def test_reanalysis_serves_a_subset_refuses_the_rest_and_changes_no_record(sweep, tmp_path, capsys):
    sweep([1, 2, 3])
    original = tmp_path / "out" / "mine.json"
    again = {"source": "recorded", "record": "out", "out": "again"}
    assert len(sweep([3, 1], **again)) == 2 and not sweep.set_up
    assert (tmp_path / "again" / "mine.json").read_bytes() == original.read_bytes()
    assert "have changed" not in capsys.readouterr().out
    with pytest.raises(RecordError, match=r"no case with size 9.*size: 1, 2, 3"):
        sweep([9], **again)
    with pytest.raises(UsageError, match="has cold True"):
        sweep([1], cold=False, **again)
    (tmp_path / "fill.cu").write_text("")
    sweep([1], **again)
    assert "have changed since: fill.cu" in capsys.readouterr().out


def test_a_formula_stays_text_in_the_csv_and_markup_in_the_markdown(sweep, tmp_path):
    sweep([1])
    (row,) = csv.DictReader((tmp_path / "out" / "mine.csv").read_text().splitlines())
    assert (row["contender"], row["us"]) == ("'=1+1", "5.0")
    sweep([1], label="<b>|")
    assert r"| Case | Time of \<b\>\| |" in (tmp_path / "out" / "mine.md").read_text()


@pytest.mark.emulator
def test_the_emulator_checks_and_writes_no_record(tmp_path):
    def setup():
        x = normal((3, 4))
        contenders = {"right": lambda: gpukit.softmax(x), "wrong": lambda: gpukit.softmax(x, 0)}
        return gpukit.Trial(contenders, gpukit.matches(reference.softmax(x)))

    lab = gpukit.Experiment("mine", {"out": tmp_path})
    assert lab.sweep("one", setup).table().status.tolist() == ["checked", "wrong"]
    lab.finish()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.csv", "mine.md"]


def test_auto_stops_at_a_gpu_whose_software_is_broken(monkeypatch):
    monkeypatch.setenv("GPUKIT_DEVICE", "cuda")
    monkeypatch.setattr(doctor, "gpu_present", lambda: True)
    monkeypatch.setattr(
        doctor, "required", lambda: [doctor.Diagnosis("PyCUDA", False, "no pycuda")]
    )
    with pytest.raises(gpukit.NoGPUError, match="no pycuda"):
        settings.record_to_replay("softmax_dims", "auto", "")


def test_a_figure_of_ones_own_gets_readable_logarithmic_ticks(tmp_path):
    lab, (_, axes) = gpukit.Experiment("ticks", {"out": str(tmp_path)}), plt.subplots()
    axes.semilogy([1, 10_000])
    lab.show(lambda: axes)
    assert "1,000" in [label.get_text() for label in axes.get_yticklabels()]


def test_a_plain_script_gets_text_in_place_of_a_figure(capsys):
    figure, axes = plt.subplots()
    axes.set_title("After is faster")
    display.show(lambda: figure)
    assert capsys.readouterr().out == "After is faster\n"


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plt.gca().set(title="Drawn"),
        lambda: plt.title("Drawn") and None,
        lambda: plt.title("Drawn") and plt.twinx().plot([1, 2]),
        lambda: plt.subplots(1, 2)[0].suptitle("Drawn") and plt.gcf().axes,
    ],
)
def test_a_figure_is_shown_whatever_its_function_returns(capsys, draw):
    display.show(draw)
    assert capsys.readouterr().out == "Drawn\n"


def test_a_legend_of_numbers_says_what_they_are():
    axes = sns.lineplot(
        {"n": [1, 2] * 2, "us": [1, 2, 3, 4], "block": [32, 32, 64, 64]}, x="n", y="us", hue="block"
    )
    display.show(lambda: axes)
    assert [each.get_text() for each in axes.figure.legends[0].get_texts()] == [
        "block 32",
        "block 64",
    ]


def test_a_claim_on_a_stored_run_names_that_runs_gpu(tmp_path, capsys):
    lab, stored = gpukit.Experiment("mine", {"out": tmp_path}), gpukit.load("h200/softmax_dims")
    lab.claim("Faster.", lambda: stored["discussed"].each_speedup("tuned", "cudnn")[0], above=1)
    assert "Measured, on NVIDIA H200" in capsys.readouterr().out
    with pytest.raises(TypeError, match=r"must return a gpukit\.Estimate"):
        lab.claim("A number.", lambda: 2.5, above=1)


def test_a_table_spells_out_large_numbers_and_has_no_empty_column(monkeypatch):
    shown = []
    monkeypatch.setattr(display, "_display", lambda data, **_: shown.append(data["text/html"]))
    table = pd.DataFrame({"us": [352_812.0, 5.91234]}).rename_axis(columns="contender")
    display.show(lambda: table)
    assert re.findall(r"<t[hd]>(.*)</t[hd]>", shown[0]) == ["time (µs)", "352,812", "5.912"]


@pytest.mark.parametrize("after_a_run", [False, True])
@pytest.mark.parametrize("notes", ["### Notes\n\nMeasured on Monday.", "| old µs | new µs |"])
def test_markdown_is_replaced_only_if_a_run_wrote_it(tmp_path, notes, after_a_run):
    for _ in range(2 * after_a_run):
        gpukit.Experiment("my_own", {"out": tmp_path}).finish()
    (tmp_path / "my_own.md").write_text(notes)
    with pytest.raises(UsageError, match=r"my_own\.md"):
        gpukit.Experiment("my_own", {"out": tmp_path})
    assert (tmp_path / "my_own.md").read_text() == notes
