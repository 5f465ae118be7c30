"""Who waits for whom, and what a graph keeps. These need no GPU."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.current import current
from gpukit.measure.race import verify
from tests.helpers import assert_close, normal

COPY = "__global__ void copy(const float* from, float* to) { to[threadIdx.x] = from[threadIdx.x]; }"
A, B = 10, 20


@pytest.fixture
def waits(monkeypatch):
    """(the stream that waits, the one that it waits for), where these differ."""
    seen = set()
    monkeypatch.setattr(current(), "record", lambda stream: stream)
    monkeypatch.setattr(
        current(), "wait", lambda one, other: one == other or seen.add((one, other))
    )
    return seen


@pytest.mark.emulator
@pytest.mark.parametrize("kernel", [False, True])
def test_readers_wait_for_the_writer_and_a_writer_waits_for_everyone(waits, kernel):
    def run(stream, source, target):
        waits.clear()
        with gpukit.stream(stream):
            if kernel:
                gpukit.Kernel(COPY, "copy")(source, target, grid=1, block=4)
            else:
                gpukit.softmax(source, out=target)
        return waits

    x, y, z = (gpukit.to_device(normal(4)) for _ in range(3))
    assert run(A, x, y) == {(A, 0)}
    assert run(B, x[:], z) == {(B, 0)}  # and not for A, which only reads x
    assert run(0, z, x.reshape(4)) == {(0, A), (0, B)}
    waits.clear()
    y.get()
    assert waits == {(0, A)}


@pytest.mark.emulator
def test_a_state_is_waited_for_by_a_backward_on_another_stream(waits):
    x, w, bias = (gpukit.to_device(normal(shape)) for shape in [(2, 1, 3), (12, 3), 12])
    tags, transitions = gpukit.to_device(np.zeros((2, 1), "int32")), w[:3]
    with gpukit.stream(A):
        states = gpukit.lstm(x, w, w, bias).state, gpukit.crf_loss(x, tags, transitions).state
    for backward in (
        lambda: gpukit.lstm_backward(x, states[0]),
        lambda: gpukit.crf_backward(states[1]),
    ):
        waits.clear()
        with gpukit.stream(B):
            backward()
        assert (B, A) in waits


@pytest.mark.emulator
def test_a_lenders_stream_is_waited_for_and_then_waits(waits):
    x = gpukit.to_device(normal(4))

    interface = {"shape": (4,), "typestr": "<f4", "data": (x.ptr, False), "stream": A}
    gpukit.softmax(SimpleNamespace(__cuda_array_interface__=interface))
    assert waits == {(0, A), (A, 0)}


@pytest.mark.emulator
def test_a_replay_counts_as_a_use_of_the_graphs_arrays(waits):
    x = gpukit.to_device(normal(4))
    graph = gpukit.Graph(lambda: gpukit.softmax(x))
    with gpukit.stream(A):
        y = graph()
    for use in (y.get, lambda: x.set(normal(4))):
        waits.clear()
        use()
        assert waits == {(0, A)}


@pytest.mark.emulator
def test_many_spells_on_one_stream_leave_a_short_record():
    x = gpukit.to_device(normal(4))
    for _ in range(50):
        with gpukit.stream(A):
            gpukit.softmax(x)
    assert len(x.usage.users) == 2


def test_a_graph_keeps_its_inputs_and_replays_launches_not_python():
    held, calls = {"x": gpukit.to_device(normal((3, 500)))}, []
    graph = gpukit.Graph(lambda: calls.append(1) or gpukit.softmax(gpukit.softmax(held["x"])))
    held["x"].set(values := normal((3, 500), seed=1))
    held.clear()
    gc.collect()
    others = [gpukit.to_device(np.full((3, 500), 7, "float32")) for _ in range(8)]
    result = graph()
    del graph
    gc.collect()
    others += [gpukit.to_device(np.full((3, 500), 7, "float32")) for _ in range(8)]
    assert_close(result.get(), reference.softmax(reference.softmax(values)))
    assert len(calls) == 2 and all((each.get() == 7).all() for each in others)


def test_a_graph_that_allocates_can_be_checked():
    x = gpukit.to_device(normal((3, 5)))
    graph = gpukit.Graph(lambda: gpukit.softmax(gpukit.softmax(x)))
    check = gpukit.matches(reference.softmax(reference.softmax(x.get())))
    assert verify(gpukit.Trial({"graph": graph}, check))[0]["graph"].result == "right"


def test_a_graph_refuses_the_hosts_arrays_and_the_next_one_works():
    x, w, bias = (gpukit.to_device(normal(shape)) for shape in [(5, 2, 3), (12, 3), 12])
    for work in (
        lambda: gpukit.lstm(x, w, w, bias, lengths=[5, 2]),
        lambda: gpukit.softmax(x).get(),
    ):
        with pytest.raises(gpukit.TransferError, match="a graph cannot copy"):
            gpukit.Graph(work)
    lengths = gpukit.to_device(np.int64([5, 2]))
    graph = gpukit.Graph(lambda: gpukit.lstm(x, w, w, bias, lengths=lengths).y)
    lengths.set(np.int64([1, 4]))
    expected = reference.lstm(x.get(), w.get(), w.get(), bias.get(), lengths=[1, 4]).y
    assert_close(graph().get(), expected, slack=4)
