import numpy as np
import pytest

from gpukit.measure import timer


class FakeTimer:
    """Made-up times: a contender says how long it took by calling `takes`."""

    def __init__(self):
        self.rng, self.noise, self.order, self._took = np.random.default_rng(0), 0.01, [], 3.0

    def takes(self, microseconds, result=None):
        self._took = microseconds
        return result

    def sample(self, work, patience, cold):
        self._took = 3.0
        work()
        self.order.append(self._took)
        return self._took * (1 + self.noise * self.rng.standard_normal())

    def memcpy(self, target, source, nbytes):
        self.takes(2.0)

    def conditions(self):
        return None


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTimer()
    monkeypatch.setattr(timer, "timer", lambda: fake)
    monkeypatch.setattr(timer, "eager_times", lambda work: (1.0, 2.0))
    return fake
