import time

import numpy as np
import pytest

import gpukit
from gpukit import digests, reference
from gpukit.device.current import current
from gpukit.errors import UsageError
from gpukit.ladders import atlas, crf, layernorm, lstm, maxout, precompile, softmax
from gpukit.measure.inputs import Sample
from gpukit.measure.power import ThrottleMonitor
from gpukit.measure.race import verify
from gpukit.measure.rounds import MAX_ROUNDS, MIN_ROUNDS, USUAL_ROUNDS
from gpukit.ops.planners.reduction import Slices
from gpukit.results.timing import NotMeasured
from tests.helpers import normal


@pytest.mark.emulator
def test_the_emulator_refuses_to_be_timed():
    with pytest.raises(gpukit.UnavailableError, match="cannot be timed"):
        gpukit.bench(lambda: None)


def test_speedup_and_the_order_of_samples(clock):
    race = gpukit.race({"old": lambda: clock.takes(300), "new": lambda: clock.takes(100)}, seed=0)
    speedup = race.speedup("new", over="old")
    assert speedup.low < 3 < speedup.high < 3.05 and race.fastest() == "new"
    rounds = np.reshape(clock.order[10:], (-1, 2))
    assert (rounds.sum(axis=1) == 400).all() and 0.3 < (rounds[:, 0] == 100).mean() < 0.7


@pytest.mark.parametrize(
    ("noise", "budget", "rounds"),
    [(0.0001, 60, USUAL_ROUNDS), (0.1, 60, MAX_ROUNDS), (0.1, 0, MIN_ROUNDS)],
)
def test_sampling_ends_when_narrow_or_out_of_time(clock, noise, budget, rounds):
    clock.noise = noise
    assert len(gpukit.bench(lambda: clock.takes(100), budget=budget).samples) == rounds


@pytest.mark.parametrize(("rival_us", "rounds"), [(200, USUAL_ROUNDS), (103, MAX_ROUNDS)])
def test_contenders_that_are_far_apart_need_fewer_rounds(clock, monkeypatch, rival_us, rounds):
    monkeypatch.setattr(ThrottleMonitor, "seconds_sampled", 0.2)
    clock.noise = 0.012
    contenders = {"a": lambda: clock.takes(100), "b": lambda: clock.takes(rival_us)}
    taken = len(gpukit.race(contenders, seed=0)["a"].samples)
    assert rounds / 2 < taken <= rounds


def test_what_the_copies_write_is_no_reason_to_time_a_race_again(clock):
    race = gpukit.race({"work": lambda: clock.takes(400)}, nbytes=64, budget=0)
    assert len(race["work"].samples) == MIN_ROUNDS <= clock.order.count(400) < 2 * MIN_ROUNDS


def test_the_limit_is_the_faster_copy_and_small_work_shows_an_empty_launch(clock):
    race = gpukit.race({"work": lambda: clock.takes(4)}, nbytes=64, budget=0)
    assert race["copy limit"] is race["memcpy"] and race.timed("empty launch")
    assert race.table().of_limit["work"] == pytest.approx(0.5, rel=0.05)
    assert race.fastest() == "work"


def test_peak_memory_is_given_beside_the_time(clock):
    works = {"one": gpukit.softmax, "two": lambda x: gpukit.softmax(gpukit.softmax(x))}
    race = gpukit.race(works, args=(gpukit.random((4, 250)),), budget=0)
    assert [race[name].peak_bytes for name in works] == [4000, 8000]
    assert "0.008 MB at its peak" in str(race) and race.table().peak_mb["one"] == 0.004


def test_wrong_missing_and_oversized_contenders_win_nothing(clock):
    x = gpukit.to_device(normal((4, 8)))
    kept = gpukit.softmax(x)

    def raising(error):
        raise error

    race = gpukit.race(
        {
            "right": lambda: clock.takes(100, gpukit.softmax(x)),
            "wrong": lambda: gpukit.softmax(x, 0),
            "writes nothing": lambda: gpukit.empty((4, 8)),
            "stale answer": lambda: kept,
            "returns nothing": lambda: None,
            "missing": lambda: raising(gpukit.UnavailableError("not installed")),
            "too large": lambda: gpukit.empty(2**42),
        },
        check=gpukit.matches(reference.softmax(x.get())),
        budget=0,
    )
    statuses = [timing.status for timing in race.timings.values()]
    assert statuses == ["timed", *["wrong"] * 4, "unavailable", "skipped"]
    assert race.fastest() == "right"
    with pytest.raises(NotMeasured, match="elements are off"):
        race.speedup("wrong", over="right")


@pytest.mark.parametrize("check", [lambda _: False, lambda _: np.False_, lambda _: float("nan")])
def test_other_ways_for_a_check_to_fail(clock, check):
    assert gpukit.bench(lambda: None, check=check).status == "wrong"


def test_matches_sees_one_bad_element_and_misplaced_nan():
    expected = normal(10_000, "float64")
    expected[0] = np.nan
    check = gpukit.matches(expected)
    assert check(expected.astype("float32")) < 1e-7
    for index, value in [(-1, expected[-1] + 0.01), (5, np.nan), (0, 0)]:
        found = expected.astype("float32")
        found[index] = value
        with pytest.raises(AssertionError):
            check(found)


@pytest.mark.parametrize("slices", [Slices(3000, 100), Slices(3, 300, 1000)])
def test_a_sample_of_a_large_array_has_its_first_and_last_slices(slices):
    x = normal(slices)
    rows = Sample(slices, seed=0)(gpukit.to_device(x))
    assert rows.size <= 2**18
    np.testing.assert_array_equal(rows[[0, -1]], [x[0, :, 0], x[-1, :, -1]])


def test_random_is_normal_and_follows_its_seed():
    first, same, other = (gpukit.random(20_000, seed=seed).get() for seed in (1, 1, 2))
    assert (first == same).all() and abs(np.corrcoef(first, other)[0, 1]) < 0.03
    assert abs(first.mean()) < 0.03 and first.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_ladders_pass_what_is_right_and_fail_the_bug(direction):
    peers = [] if current().emulated else ["torch"]
    trials = [
        softmax.trial(["ignores_axis", "tuned", *peers], (3, 5, 8), 1, direction=direction),
        maxout.trial(["per_row", "tuned", *peers], 7, 9, 3, direction=direction),
        layernorm.trial(["tuned", *peers], 5, 12, direction=direction),
        lstm.trial(["tuned", *["cudnn"] * len(peers)], 3, 2, 8, "float32"),
        crf.trial(
            ["host", "tuned", *["pytorch-crf"] * len(peers)],
            4,
            3,
            5,
            {"forward": "decode"}.get(direction, "loss"),
        ),
    ]
    for trial in trials:
        for name, timing in verify(trial)[0].timings.items():
            if "is not installed" not in timing.note:
                assert timing.result == ("wrong" if name == "ignores_axis" else "right"), timing


@pytest.mark.gpu
def test_the_gate_keeps_pythons_pace_out_of_a_sample():
    x = gpukit.random((8, 8))

    def dawdle():
        gpukit.softmax(x)
        time.sleep(0.05)
        gpukit.softmax(x)

    timing = gpukit.bench(dawdle, budget=0)
    assert timing.method == "gated" and timing.time.value < 25_000 < timing.wall_us


@pytest.mark.gpu
def test_work_that_waits_for_the_gpu_is_marked():
    x = gpukit.random((8, 8))
    assert gpukit.bench(lambda: gpukit.softmax(x).get(), budget=0).method == "ungated"


@pytest.mark.gpu
@pytest.mark.parametrize("with_torch", [False, True])
def test_a_graph_replays_on_new_input(request, with_torch):
    x = gpukit.to_device(normal((4, 8)))
    wrap = request.getfixturevalue("torch").from_dlpack if with_torch else None
    tensor = wrap(x) if wrap else None
    graph = gpukit.Graph(lambda: gpukit.softmax(tensor + 1 if wrap else x, variant="composed"))
    x.set(normal((4, 8), seed=1))
    np.testing.assert_allclose(graph().get(), reference.softmax(x.get()), atol=1e-6)


def test_drawn_layers_cover_the_stated_ranges_and_fewer_are_the_first_of_more():
    layers, chains = atlas.draw_lstms(400, 0), atlas.draw_crfs(100, 0)
    assert atlas.draw_lstms(5, 0) == layers[:5] and atlas.draw_crfs(5, 0) == chains[:5]
    for name, (low, high) in {"steps": (20, 512), "batch": (1, 1024), "hidden": (64, 2048)}.items():
        sizes = [each[name] for each in layers]
        assert low <= min(sizes) < 1.2 * low and 0.8 * high < max(sizes) <= high
    assert any(each["hidden"] % 2 for each in layers) and len({e["dtype"] for e in layers}) == 4
    assert [each["tags"] for each in chains[:2]] == [2, 1024]


@pytest.mark.parametrize("by_numpy", [True, False])
def test_a_ragged_lstm_of_another_width_is_checked(monkeypatch, by_numpy):
    monkeypatch.setattr(lstm, "_MAX_FOR_NUMPY", 1e9 * by_numpy)
    made = lstm.trial(["tuned"], 5, 3, 8, "float32", width=5, ragged=True)
    unragged = lstm.trial(["tuned"], 5, 3, 8, "float32", width=5).contenders["tuned"]
    race, _ = verify(gpukit.Trial({**made.contenders, "unragged": unragged}, made.check))
    assert (race["tuned"].result, race["unragged"].result) == ("right", "wrong")


@pytest.mark.parametrize("kind", range(len(atlas.KINDS)))
def test_compiling_ahead_leaves_a_case_nothing_of_its_own_to_compile(kind, monkeypatch):
    case, loaded, load = atlas.draw(24, 0.04, 3)[18 + kind], [], current().load
    assert precompile.compile_cases([case]) == 1
    monkeypatch.setattr(current(), "load", lambda text: loaded.append(text.label) or load(text))
    atlas.trial(["tuned"], **case).contenders["tuned"]()
    assert [label for label in loaded if "tuned" in label] == []


def test_a_graph_from_before_an_edit_is_not_raced_under_the_files_name(tmp_path):
    source = "__global__ void f(float* y, const float* x) { y[threadIdx.x] = %s; }"
    (path := tmp_path / "f.cu").write_text(source % "2 * x[threadIdx.x]")
    x, y, kernel = gpukit.random(8), gpukit.empty(8), gpukit.Kernel(path, "f")

    def work():
        return kernel(y, x, grid=1, block=8) or y

    old = gpukit.Graph(work)
    path.write_text(source % "x[threadIdx.x] + x[threadIdx.x]")
    new = gpukit.Graph(work)
    assert verify(gpukit.Trial({"new": new}, "new"))[0]["new"].result == "right"
    with pytest.raises(UsageError, match=r"captured before f\.cu was edited"):
        verify(gpukit.Trial({"new": new, "old": old}, "new"))
    with digests.track_reads() as replaying:
        np.testing.assert_array_equal(old().get(), 2 * x.get())
    assert replaying.changed() == [path.resolve()]


def test_a_kernel_that_has_just_run_is_noted_by_the_next_piece_of_work():
    x = gpukit.random((2, 8))
    for _ in range(3):
        with digests.track_reads() as work:
            gpukit.softmax(x)
        assert "tuned.cu" in {path.name for path in work.built}
