import numpy as np
import pytest

from gpukit.measure import baselines, race, timer


class FakeTimer:
    """Made-up times: a contender says how long it took by calling `takes`."""

    tick, idle, copy, reported = 0.001, 3.0, 2.0, None

    def __init__(self):
        self.rng, self.noise, self.order, self._took = np.random.default_rng(0), 0.01, [], 3.0

    def takes(self, microseconds, result=None):
        self._took = microseconds
        return result

    def sample(self, work, patience, cold, every_stream=True):
        self._took = self.idle
        work()
        self.order.append(self._took)
        return self._took * (1 + self.noise * self.rng.standard_normal())

    def conditions(self):
        return self.reported

    def joules(self):
        return None

    def unpin_cache(self):
        pass


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTimer()
    monkeypatch.setattr(timer, "timer", lambda: fake)
    monkeypatch.setattr(timer, "eager_times", lambda work, prepare: (1.0, 2.0))
    monkeypatch.setattr(race, "record_all_kernels", lambda *_, **__: None)
    copies, memcpy = baselines._copies, {"memcpy": lambda: fake.takes(fake.copy)}
    monkeypatch.setattr(baselines, "_copies", lambda nbytes: copies(nbytes) | memcpy)
    return fake
