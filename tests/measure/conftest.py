import numpy as np
import pytest

from gpukit.device import timer
from gpukit.measure import baselines


class FakeTimer(timer.Timer):
    """Made-up times: a contender says how long it took by calling `takes`."""

    tick, idle, copy, reported = 0.001, 3.0, 2.0, None
    can_trace = False

    def __init__(self):
        self.rng, self.noise, self.order, self._took = np.random.default_rng(0), 0.01, [], 3.0

    def _made_of(self):
        """Its samples so far are no part of the code that names it."""

    def takes(self, microseconds, result=None):
        self._took = microseconds
        return result

    def sample(self, work, gate_seconds, cold, every_stream=True):
        self._took = self.idle
        work()
        self.order.append(self._took)
        return self._took * (1 + self.noise * self.rng.standard_normal())

    def eager_times(self, work, prepare):
        return 1.0, 2.0

    def conditions(self):
        return self.reported


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTimer()
    monkeypatch.setattr(timer, "timer", lambda: fake)
    copies, memcpy = baselines._copies, {"memcpy": lambda: fake.takes(fake.copy)}
    monkeypatch.setattr(baselines, "_copies", lambda nbytes: copies(nbytes) | memcpy)
    return fake
