import json
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import gpukit
from gpukit.device import doctor
from gpukit.device.cuda import cupti
from gpukit.device.watch import HostSpan
from gpukit.ladders import lstm
from gpukit.measure.tools.profiler import fill
from gpukit.results.profile import Profile


@pytest.fixture
def made_up():
    """In microseconds: `step` spans 0 to 80 and holds `softmax`, 10 to 30. The wall time is 100."""
    spans = [
        HostSpan("softmax", 10_000, 30_000, 1, True),
        HostSpan("step", 0, 80_000, 0, False),
    ]
    rows = [
        ("kernel", "a", 20, 40, 7, 0, 15),
        ("kernel", "b", 30, 45, 8, 0, 35),  # on another stream, partly at the same time
        ("device to host", "[copy device to host]", 50, 60, 7, 64, 50),
        ("kernel", "a", 90, 100, 7, 0, 85),
    ]
    trace = cupti.Trace(int, called_at={row[-1]: 1000 * row[-1] for row in rows})
    trace.activities = [cupti.Raw(k, n, 1000 * s, 1000 * e, *rest) for k, n, s, e, *rest in rows]
    profile = Profile(gpu="A GPU")
    fill(profile, trace, spans, 0, 100_000)
    return profile


def test_the_nvprof_table_and_the_totals(made_up):
    table = made_up.table()
    assert list(table) == ["Time %", "Time", "Calls", "Avg", "Min", "Max", "Name"]
    assert table.iloc[0].tolist() == [pytest.approx(100 * 30 / 55), 30, 2, 15, 10, 20, "a"]
    assert (made_up.busy, made_up.bytes_to_host, made_up.bytes_to_device) == (0.35, 64, 0)
    by_span = made_up.table("span").set_index("Name").Time.to_dict()
    assert by_span == {"softmax": 20, "step": 25, "(outside any span)": 10}
    assert Profile.model_validate_json(made_up.model_dump_json()) == made_up


def test_the_table_by_operation_shares_out_the_idle_time(made_up):
    table = made_up.operations().set_index("Operation")
    assert table["GPU idle"].to_dict() == {"step": 45, "softmax": 10, "(outside any span)": 10}
    assert table.Total.to_dict() == {"step": 60, "softmax": 30, "(outside any span)": 20}
    assert table.loc["step", ["Where", "Bytes copied"]].tolist() == ["GPU, with copies", 64]
    assert table.Where["softmax"] == "GPU" and made_up.blame() == ["step"]
    assert "waited for: step" in str(made_up)


def test_the_difference_of_two_profiles(made_up):
    old = Profile(gpu="A GPU", activities=made_up.activities[:1])
    changes = made_up.diff(old).set_index("Name")
    assert changes.loc["a"].tolist() == [1, 2, 20, 30, 10] and changes.index[0] == "b"


def test_the_chrome_trace_and_the_timeline(made_up, tmp_path):
    made_up.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert len(slices) == 6 and {("softmax", 10, 20), ("b", 30, 15)} < set(slices)
    figure = made_up.timeline()
    assert "35%" in figure.get_suptitle()
    plt.close(figure)


def test_an_empty_profile():
    empty = Profile(gpu="A GPU")
    assert empty.table().empty and empty.busy == 0 and "0%" in str(empty)


def test_kernel_names_are_readable():
    assert cupti.demangle("_Z5scaleIfEvPT_") == "void scale<float>(float*)"


@pytest.mark.emulator
def test_where_cupti_cannot_be_had_it_says_so(monkeypatch):
    with pytest.raises(gpukit.UnavailableError, match="emulator"), gpukit.profile():
        pass
    monkeypatch.setitem(sys.modules, "cupti.cupti", None)
    doctor.load.cache_clear()
    with pytest.raises(gpukit.UnavailableError, match="does not load"), cupti.tracing():
        pass


@pytest.mark.gpu
def test_kernels_and_copies_of_ours_of_cublas_and_of_pytorch(torch):
    step, tensor = lstm.training_step(lstm.inputs(5, 4, 8, "float32")), torch.ones(9, device="cuda")
    step("recompute")
    for _ in range(2):
        with gpukit.profile() as profile:
            gpukit.softmax(np.zeros(1000, "float32"))
            step("recompute")
            with gpukit.span("theirs"):
                tensor.cos()
        calls = profile.table("span").set_index("Name").Calls
        assert (calls["forward pointwise"], calls["backward pointwise"], calls["theirs"]) == (
            10,
            5,
            1,
        )
        assert calls["step products"] >= 23 and profile.table().Name.str.contains("cos").any()
        assert profile.bytes_to_device == profile.bytes_to_host == 4000 and 0 < profile.busy < 1


@pytest.mark.gpu
def test_every_way_to_queue_work_is_traced_to_its_span(torch):
    step, tensor = lstm.training_step(lstm.inputs(5, 4, 8, "float32")), torch.ones(9, device="cuda")
    ways = {
        "graph": gpukit.Graph(lambda: step("saved_state")),
        "cooperative": lambda: step("tuned"),
        "upload": lambda: tensor.copy_(torch.ones(9)),
        "download": tensor.cpu,
        "copy": tensor.clone,
        "product": lambda: tensor @ tensor,
    }
    for name, work in ways.items():
        work()
        with gpukit.profile() as profile, gpukit.span(name):
            work()
        assert profile.activities and all(each.span >= 0 for each in profile.activities), name


@pytest.mark.gpu
def test_a_second_profile_at_once_is_refused_and_the_first_survives():
    with gpukit.profile() as profile:
        with pytest.raises(gpukit.UnavailableError, match="already in use"), gpukit.profile():
            pass
        gpukit.softmax([0.0])
    assert "softmax" in set(profile.table().Name)
