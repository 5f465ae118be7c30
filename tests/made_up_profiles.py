"""A cell for a notebook: the emulator can be profiled, and each kernel takes a made-up 1 µs."""

import contextlib as _contextlib
import time as _time
from unittest import mock as _mock

from gpukit.device import emulator as _emulator, interface as _interface


@_contextlib.contextmanager
def _tracing(_device, calls=True):
    trace = _interface.Trace(_time.monotonic_ns)
    real_launch = _emulator.EmulatedFunction.launch

    def launch(*arguments):
        call, now = len(trace.activities), trace.now()
        trace.called_at[call] = now
        trace.activities.append(_interface.Raw("kernel", "made up", now, now + 1000, 0, 0, call))
        real_launch(*arguments)

    with _mock.patch.object(_emulator.EmulatedFunction, "launch", launch):
        yield trace


_emulator.Emulator.tracing = _tracing
