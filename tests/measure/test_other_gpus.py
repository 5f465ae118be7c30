"""The timer and the counters on GPUs not at hand: modelled clocks, and the lists of CUPTI."""

import ctypes
import functools
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import gpukit
from gpukit.device.cuda.monitor import Monitor
from gpukit.errors import DeviceError, UnavailableError
from gpukit.measure import baselines, power
from gpukit.measure.tools import profiler
from gpukit.results import statistics
from tests.measure.test_timer import CALM, verdict


def test_a_clock_that_is_mostly_coarse_has_the_coarse_tick():
    rng = np.random.default_rng(0)

    def read(true):
        step = rng.choice([1.024, 0.512, 0.064], np.shape(true), p=[0.75, 0.15, 0.1])
        return np.round(np.round(true / step) * step, 3)

    misses = 0
    for _ in range(300):
        tick = statistics.tick_of(read(np.geomspace(3, 60, 64)))
        us = rng.uniform(4, 12)
        _, low, high = statistics.median(read(us * rng.normal(1, 0.01, 24)), tick=tick)
        misses += not low <= us <= high
    assert misses <= 3
    fine = (np.round(rng.uniform(3, 60, 64) / 0.032) * 0.032 for _ in range(100))
    assert all(statistics.tick_of([*each, 3.2, 3.232]) == 0.032 for each in fine)


@pytest.fixture
def capped(clock, monkeypatch):
    """Model a GPU that runs 6% fast for 0.75 s of heavy work, and pays for it in the next 0.25.

    Its clock follows the power that the last calls have drawn.
    """
    gpu = SimpleNamespace(demand=0.0, us=0.0, now=0.0, began=0.0, last=None)
    monkeypatch.setattr(power, "time", SimpleNamespace(perf_counter=lambda: gpu.now, sleep=int))
    clock.eager_times = lambda work, prepare: (10.0, 1500.0)

    def call(demand):
        if demand != gpu.last:
            gpu.last, gpu.began = demand, gpu.now
        gpu.demand += (demand - gpu.demand) / 15
        swing = 1 if demand <= 1 else 1 / 1.06 if (gpu.now - gpu.began) % 1 < 0.75 else 1 / 0.82
        us = 1500 * max(gpu.demand, 1) * swing
        gpu.us += us
        gpu.now += us / 1e6

    def sample(work, gate_seconds, cold, every_stream=True):
        gpu.us = 0
        work()
        return (gpu.us or 3) * clock.rng.normal(1, 0.003)

    clock.sample = sample
    clock.conditions = lambda: CALM | {"throttled": ["power cap"] * (gpu.demand > 1)}
    clock.joules = lambda: 700 * gpu.now
    call.gpu = gpu
    return call


@pytest.mark.parametrize("lighter", [0.7, 1.08])
def test_work_that_holds_the_power_cap_is_timed_in_long_turns(capped, lighter):
    race = gpukit.race({"a": lambda: capped(1.3), "b": lambda: capped(lighter)})
    assert race.speedup("b", "a").value == pytest.approx(1.3 / max(lighter, 1), rel=0.015)
    assert race["a"].joules == pytest.approx(700 * 1.3 * 1500e-6, rel=0.03)
    assert capped.gpu.now < 13
    found = verdict(race)
    assert found.outcome == "reproduced" and any("sustained use" in each for each in found.caveats)


def test_work_that_is_reset_between_calls_gets_turns_of_the_same_length(capped):
    works = {"a": lambda: capped(1.3), "b": lambda: capped(0.7)}
    race = gpukit.race(works, reset=lambda: None)
    assert race.speedup("b", "a").value == pytest.approx(1.3, rel=0.015) and capped.gpu.now < 13


def test_one_that_fails_in_its_turn_leaves_the_other_a_time(capped):
    def tiring():
        capped(1.3)
        assert capped.gpu.now < 4

    race = gpukit.race({"a": tiring, "b": lambda: capped(1.1)}, reset=lambda: None)
    assert (race["a"].result, race["a"].joules) == ("failed", None)
    assert race.time("b") == pytest.approx((1650, 1650, 1650), rel=0.01)


def test_work_under_the_cap_is_timed_as_any_other(capped):
    race = gpukit.race({"a": lambda: capped(0.9), "b": lambda: capped(0.5)})
    assert not race.conditions.sustained and race["a"].joules is None


def test_a_cap_that_never_lifts_is_no_fault(clock, monkeypatch):
    monkeypatch.setattr(power, "STEADY_SECONDS", 0.05)
    clock.reported = CALM | {"throttled": ["power cap"]}
    race = gpukit.race({"a": lambda: clock.takes(20), "b": lambda: clock.takes(10)}, budget=0)
    assert verdict(race).outcome == "reproduced" and race.conditions.sustained


@pytest.mark.parametrize("lacking", ["memory", "Temperature", "Processes", "Energy"])
def test_a_field_that_nvml_lacks_leaves_the_others(lacking):
    class Nvml:
        NVMLError = LookupError
        NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_TEMPERATURE_GPU = "sm", "memory", "gpu"

        def __getattr__(self, name):
            if name.endswith(("ThrottleReasons", "Temperature")):  # Both are marked for removal.
                raise AttributeError(name)

            def ask(gpu, which=None):
                if lacking in name or which == lacking:
                    raise LookupError
                return [1, 2] if "Processes" in name else 0x20 if "Reasons" in name else 1000

            return ask

    monitor = Monitor((Nvml(), "the GPU"))
    found = monitor.conditions()
    assert found["sm_mhz"] == 1000 and found["throttled"] == ["software thermal limit"]
    assert (found["memory_mhz"] is None) == (lacking == "memory")
    assert (found["celsius"] is None) == (lacking == "Temperature")
    assert (monitor.joules() is None) == (lacking == "Energy")


@pytest.fixture(scope="module")
def metrics():
    from gpukit.device.cuda import counters as metrics

    try:
        metrics.library()
    except UnavailableError:
        pytest.skip("needs CUPTI")
    return metrics


def test_every_chip_from_turing_on_has_nearly_all_the_counters(metrics):
    count, names = metrics.call(
        "ProfilerHostGetSupportedChips", ctypes.c_size_t(), ctypes.c_void_p()
    )
    listed = {name.decode().upper() for name in (ctypes.c_char_p * count).from_address(names)}
    chips = {chip for chip in listed if chip[:2] in ("TU", "GA", "AD", "GH", "GB")}
    assert {"TU104", "GA100", "GA102", "AD104", "GH100", "GB100", "GB202", "GB20B"} <= chips
    for chip in sorted(chips):
        _, known, image = metrics.schedule(chip.encode())
        lacking = metrics.METRICS.keys() - known
        has_dram = not chip.endswith(("B", "C"))  # The others share the host's memory.
        assert len(image) and all("dram" in name and not has_dram for name in lacking), (
            chip,
            lacking,
        )


@pytest.mark.parametrize(
    ("status", "word"), [(43, "MIG"), (33, "vGPU"), (40, "vGPU"), (45, "WSL"), (35, "as root")]
)
def test_a_refusal_of_the_counters_names_its_reason(metrics, status, word):
    assert word in metrics.reason_for(status, "RangeProfilerEnable")


def test_a_peak_from_beside_another_process_is_not_kept(clock, monkeypatch):
    monkeypatch.setattr(baselines, "SIDE", 16)
    monkeypatch.setattr(baselines, "_kept", functools.cache(baselines._measured))

    def rate(us, other_processes):
        clock.sample = lambda *_, **__: us
        clock.reported = CALM | {"other_processes": other_processes}
        return baselines.peak_for([]).tflop_per_s

    slowed = rate(0.002, other_processes=1)
    alone = rate(0.001, other_processes=0)
    assert alone == pytest.approx(2 * slowed, rel=0.01)
    assert rate(0.004, other_processes=0) == alone


def test_a_fault_while_counting_is_said_to_have_come_then(monkeypatch):
    lost = Mock()
    lost.count.side_effect = UnavailableError("CUPTI gave an unknown error")
    lost.synchronize.side_effect = DeviceError("The GPU faulted.")
    monkeypatch.setattr(profiler, "current", lambda: lost)
    with pytest.raises(DeviceError, match=r"faulted\. It happened while CUPTI read the counters"):
        profiler.count(Mock(order=["one kernel"]), [])
