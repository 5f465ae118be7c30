"""A profile must not stall the program that it watches, so records are read only at its end."""

import ctypes

import numpy as np
import pytest

import gpukit
from gpukit.device.cuda import cupti
from gpukit.device.timer import empty_launch


class Library:
    """CUPTI's side of the exchange, with records of 8 bytes that hold only their kind."""

    def cuptiActivityRegisterCallbacks(self, lend, take_back):
        self.lend, self.take_back = lend, take_back
        return 0

    def write(self, kinds):
        address, size, most = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t(7)
        self.lend(address, size, most)
        assert address.value % 8 == 0 and most.value == 0
        ctypes.memset(address, 0xFF, size.value)
        ctypes.memmove(address, np.array(kinds, np.uint64).tobytes(), 8 * len(kinds))
        self.take_back(None, 0, address, size, 8 * len(kinds))

    def cuptiActivityGetNextRecord(self, buffer, valid, reference):
        record = reference._obj
        record.value = record.value + 8 if record.value else buffer.value
        return 0 if record.value < buffer.value + valid.value else 12


def kinds_in(library):
    return [kind for kind, _ in cupti.records(library)]


def test_every_buffer_is_read_as_far_as_it_is_valid_and_a_strangers_is_not():
    library, strangers = Library(), np.ones(4, np.uint64)
    with cupti.lending(library):
        for kinds in ([10, 4], [], [1]):
            library.write(kinds)
        library.take_back(None, 0, strangers.ctypes.data, 32, 32)
        assert kinds_in(library) == [10, 4, 1]


def test_a_trace_that_fails_leaves_nothing_to_the_next():
    library = Library()
    with pytest.raises(KeyError), cupti.lending(library):
        library.write([10])
        raise KeyError
    with cupti.lending(library):
        library.write([2])
        assert kinds_in(library) == [2]


def test_records_that_cannot_be_read_are_refused():
    library = Library()
    library.cuptiActivityGetNextRecord = lambda *_: 999
    with pytest.raises(gpukit.UnavailableError, match="999"), cupti.lending(library):
        library.write([10])
        kinds_in(library)


@pytest.mark.gpu
def test_a_profile_of_many_buffers_reads_none_until_it_ends(monkeypatch):
    read, demangle = [], cupti.demangle
    monkeypatch.setattr(cupti, "demangle", lambda name: read.append(name) or demangle(name))
    with gpukit.profile() as profile:
        for _ in range(30_000):
            empty_launch()
        assert not read
    assert profile.table().Calls.tolist() == [30_000] and len(read) >= 30_000
