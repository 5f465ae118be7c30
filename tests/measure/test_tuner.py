import threading

import numpy as np
import pytest

import gpukit
from gpukit import files, reference
from gpukit.ops.layernorm import best_block_size
from gpukit.ops.planners.reduction import Slices
from tests.helpers import assert_close, normal

SOURCE = """
extern "C" __global__ void twice(const float* x, float* y, int n) {
  static_assert(STYLE != 2, "style 2 does not exist");
  if (threadIdx.x < n) y[threadIdx.x] = (STYLE == 3 ? 3 : 2) * x[threadIdx.x];
}
"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """The folder of winners, empty. Compiled kernels stay cached."""
    usual, folder = files.cache_folder, tmp_path / "tuning"
    folder.mkdir()
    monkeypatch.setattr(files, "cache_folder", lambda n: folder if n == "tuning" else usual(n))
    return folder


@pytest.fixture
def tune(clock, tmp_path):
    path = tmp_path / "twice.cu"
    path.write_text(SOURCE)
    kernels = {style: gpukit.Kernel(path, "twice", STYLE=style) for style in range(4)}

    def run(x, style, block):
        y = gpukit.empty(x.shape)
        kernels[style](x, y, x.size, grid=1, block=block)
        return clock.takes({0: 200, 1: 100, 3: 10}[style] + block / 8, y)

    def tune(size=8, **options):
        x = normal(size)
        space = {"style": [0, 1, 2, 3], "block": [32, 64, 2048]}
        check = gpukit.matches(2 * x)
        return gpukit.tune(run, space, args=[gpukit.to_device(x)], check=check, budget=0, **options)

    tune.path = path
    return tune


def test_the_fastest_right_candidate_wins_and_the_rest_say_why_not(tune):
    result = tune()
    table = result.table().set_index(["style", "block"])
    assert result.best == {"style": 1, "block": 32} and result.baseline == {"style": 0, "block": 32}
    assert result.speedup.value == pytest.approx(204 / 104, rel=0.02)
    outcomes = table.outcome[[(0, 32), (1, 64), (2, 32), (3, 32), (1, 2048)]].tolist()
    assert outcomes == ["dropped", "finalist", "skipped", "wrong", "skipped"]
    assert "style 2 does not exist" in table.note[2, 32] and "block" in table.note[1, 2048]


def test_constraints(tune):
    result = tune(
        constraints=[lambda style, block: block == 64 or style == 0, lambda block: block < 99]
    )
    assert result.best == {"style": 1, "block": 64} and len(result.candidates) == 5
    with pytest.raises(ValueError, match="tile"):
        tune(constraints=[lambda tile: True])
    with pytest.raises(gpukit.UnavailableError, match="none of the 3 candidates"):
        tune(constraints=[lambda style: style == 2])


@pytest.mark.slow
def test_luck_is_not_reported_as_gain(clock):
    clock.noise = 0.1
    results = [
        gpukit.tune(lambda n: clock.takes(100), {"n": range(30)}, check=None, budget=0, cache=False)
        for _ in range(40)
    ]
    in_the_contest = np.mean([result.candidates[result.best["n"]].us for result in results])
    assert in_the_contest < 96
    assert np.mean([result.time.value for result in results]) == pytest.approx(100, abs=2)


def test_a_winner_is_remembered_until_the_shape_or_the_source_changes(tune, clock):
    first = tune()
    clock.order.clear()
    again = tune()
    assert again.cached and not first.cached and not clock.order
    assert (again.best, again.time) == (first.best, first.time)
    assert not tune(size=16).cached
    tune.path.write_text(SOURCE + "// edited\n")
    assert not tune().cached and tune().cached


def test_a_remembered_winner_says_so(tune):
    assert "Remembered" not in str(tune()) and "Remembered" in str(tune())


CALLS = {
    "a function": "def cost(n): return {}",
    "a method": "class C:\n    def get(self, n): return {}\nc = C()\ndef cost(n): return c.get(n)",
    "a table": "table = {{n: {} for n in (1, 2)}}\ndef cost(n): return table[n]",
    "a cached function": "import functools\n@functools.cache\ndef cost(n): return {}",
    "a library's wrapper": "import types\nk = types.SimpleNamespace(fn=lambda n: {})\n"
    "def cost(n): return k.fn(n)",
    "a setting": "import os\nos.environ['COSTS'] = repr([{} for n in (1, 2)])\n"
    "def cost(n): return eval(os.getenv('COSTS'))[n - 1]",
}


@pytest.mark.parametrize("how", CALLS)
def test_a_winner_is_forgotten_with_whatever_run_calls(clock, monkeypatch, how):
    monkeypatch.setenv("COSTS", "")
    names = {"clock": clock}
    exec("def run(n): return clock.takes(cost(n))", names)
    found = []
    for cost in ("100 * n", "100 * n", "100 / n"):
        exec(CALLS[how].format(cost), names)
        tuning = gpukit.tune(names["run"], {"n": [1, 2]}, check=None, budget=0)
        found.append((tuning.best["n"], tuning.cached))
    assert found == [(1, False), (1, True), (2, False)]


def test_a_winner_is_for_one_layout_and_none_is_kept_for_what_cannot_be_looked_into(clock):
    def tuned(*args):
        run = lambda *_, n: clock.takes(100 * n)  # noqa: E731
        return gpukit.tune(run, {"n": [1, 2]}, args=args, check=None, budget=0).cached

    x, lock = gpukit.empty((4, 4)), threading.Lock()
    assert [tuned(x), tuned(x), tuned(x.transpose())] == [False, True, False]
    assert [tuned(lock), tuned(lock)] == [False, False]


@pytest.mark.parametrize("damage", [b"", b'{"version": 1', b"\xff\x00", b'{"version": 99}', b"[]"])
def test_a_damaged_cache_is_rebuilt(tune, stored, damage):
    tune()
    (entry,) = stored.iterdir()
    entry.write_bytes(damage)
    assert not tune().cached and tune().cached


def test_concurrent_writers_never_leave_half_a_file(stored):
    path, contents = stored / "entry", [bytes([n]) * 100_000 for n in range(4)]
    files.write_atomically(path, contents[0])

    def write(content):
        for _ in range(20):
            files.write_atomically(path, content)

    writers = [threading.Thread(target=write, args=[content]) for content in contents]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert path.read_bytes() in contents
    assert list(stored.iterdir()) == [path]


def test_a_space_too_large_to_enumerate_is_refused_at_once(clock):
    with pytest.raises(ValueError, match="Kernel Tuner"):
        gpukit.tune(print, {"a": range(10**12), "b": [1, 2]}, check=None)


def test_the_automatic_block_size_is_the_tuners_winner(clock, monkeypatch):
    def run(variant, *arrays, block_size):
        y = gpukit.layernorm(*arrays, variant=variant, block_size=block_size)
        return clock.takes(100 + abs(block_size - 128), y)

    monkeypatch.setattr("gpukit.ops.layernorm.on_gpu", lambda: True)
    case = Slices(2, 64), np.dtype("float32"), "block_per_row", ("bias",)
    assert best_block_size(run, (64, 128, 256), *case) == 128


@pytest.mark.parametrize("variant", ["tuned", "block_per_row"])
def test_block_size_auto_gives_the_right_result(variant):
    x = normal((3, 8200))
    y = gpukit.layernorm(x, x[0], x[1], block_size="auto", variant=variant)
    assert_close(y, reference.layernorm(x, x[0], x[1]))


def test_a_function_that_uses_a_module_of_arrays_is_tuned_and_remembered(clock):
    def run(us):
        return clock.takes(np.abs(us))

    tunings = [gpukit.tune(run, {"us": [2, 1]}, check=None, budget=0) for _ in range(2)]
    assert [(each.best, each.cached) for each in tunings] == [({"us": 1}, n) for n in (False, True)]


def test_a_tuning_in_which_nothing_fits_is_out_of_memory(clock):
    def run(block):
        raise gpukit.OutOfMemoryError("too large for the GPU")

    race = gpukit.race({"auto": lambda: gpukit.tune(run, {"block": [32, 64]}, check=None)})
    assert str(race["auto"]) == "skipped: too large for the GPU"
