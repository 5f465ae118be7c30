"""Threads that a contender leaves spinning on the host, on a modelled clock."""

from types import SimpleNamespace

import pytest

import gpukit
from gpukit.measure import sampling


@pytest.fixture
def host(clock, monkeypatch):
    host = SimpleNamespace(now=0.0, busy_until=0.0, others=0.0)

    def tick():
        host.now += 0.002
        host.others += 0.002 * (host.now < host.busy_until)
        return host.now

    def eager_times(work, prepare):
        work()
        return 1.0, 2.0

    modelled = SimpleNamespace(perf_counter=tick, process_time=lambda: host.others, thread_time=int)
    monkeypatch.setattr(sampling, "time", modelled)
    monkeypatch.setattr(sampling, "_ignored_until", 0.0)
    clock.eager_times = eager_times
    return host


def contenders(clock, host, spinning_seconds):
    def threaded():
        host.busy_until = host.now + spinning_seconds
        clock.takes(1000)

    def plain():
        clock.takes(150 if host.now < host.busy_until else 100)

    return {"threaded": threaded, "plain": plain}


@pytest.mark.parametrize("wall", [True, ["threaded"], ["plain"]])
def test_a_rival_is_not_slowed_by_threads_that_were_left_spinning(clock, host, wall):
    race = gpukit.race(contenders(clock, host, 0.1), wall=wall, budget=0)
    assert race.speedup("plain", over="threaded").value == pytest.approx(10, rel=0.02)
    assert max(race.alike()["plain"].samples) < 110


@pytest.mark.parametrize(("spinning_seconds", "wall"), [(99, True), (0.1, False)])
def test_no_time_is_lost_where_waiting_does_not_help(clock, host, spinning_seconds, wall):
    gpukit.race(contenders(clock, host, spinning_seconds), wall=wall, budget=0)
    assert host.now < 2 * sampling.MAX_BUSY_SECONDS
