from datetime import UTC, datetime

import numpy as np
import pytest

from gpukit.results.record import Case, Machine, Record
from gpukit.results.timing import Timing


@pytest.fixture
def made_up():
    """A record of made-up samples. Each value is a case's microseconds, or a status."""
    rng = np.random.default_rng(0)

    def timing(value):
        if isinstance(value, str):
            return Timing(status=value)
        return Timing(
            status="timed",
            checked=True,
            samples=list(value * (1 + 0.003 * rng.standard_normal(24))),
        )

    def record(times, gpu="A GPU"):
        cases = [
            Case(sweep="sizes", parameters={"n": n}, timings={"kernel": timing(value)})
            for n, value in times.items()
        ]
        machine, created = Machine(gpu=gpu), datetime(2026, 1, 1, tzinfo=UTC)
        return Record(
            notebook="made", created=created, machine=machine, parameters={}, seed=0, cases=cases
        )

    return record
