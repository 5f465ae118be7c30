import numpy as np
import pytest

from gpukit.device.seam import Limits
from gpukit.ops.plan import Job, Slices, plan, steps_of
from tests.helpers import PATHS

H100 = Limits(multiprocessors=132, cluster=16)
T4 = Limits(multiprocessors=40, resident_threads=1024)


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("path", PATHS)
def test_the_shapes_that_other_tests_use_reach_the_paths_they_are_named_for(path, inputs):
    slices = PATHS[path]
    chosen = plan(Job(slices, 4, 16, inputs), Limits(multiprocessors=1, threads=64, cluster=4))
    spread = "part of a warp" if chosen.team * chosen.lanes < 32 else "several warps"
    how = "twice" if chosen.twice else "cluster" if chosen.cluster > 1 else spread
    layout = "rows" if slices.inner == 1 else "columns"
    assert ", ".join([layout, how, *["ragged"] * chosen.ragged]) == path


@pytest.mark.parametrize("limits", [H100, T4])
def test_any_job_gets_a_plan_that_covers_it_and_fits_the_device(limits):
    rng = np.random.default_rng(0)
    for _ in range(20_000):
        outer, length, inner = (int(2 ** rng.uniform(0, bits)) for bits in (22, 27, 16))
        slices = Slices(outer, length, inner if rng.random() < 0.5 else 1)
        itemsize, inputs = int(rng.choice([2, 4, 8])), int(rng.integers(1, 3))
        if np.prod(slices, dtype=float) * itemsize > 2**36:
            continue
        block_size = int(2 ** rng.integers(5, 11)) if slices.inner == 1 and outer % 4 == 0 else None
        job = Job(slices, itemsize, max(itemsize, int(rng.choice([2, 16, 16]))), inputs, block_size)
        chosen = plan(job, limits)
        assert chosen.parts * chosen.span >= steps_of(job, chosen.vector)
        assert chosen.twice or chosen.team * chosen.items >= chosen.span
        assert chosen.threads % (chosen.team * chosen.lanes) == 0
        assert chosen.threads <= (block_size or limits.threads) and chosen.threads % 32 == 0
        assert chosen.cluster <= min(limits.cluster, chosen.team) and chosen.blocks < 2**31
        assert chosen.items * inputs <= 24
        assert not chosen.ragged or chosen.team >= 2 * chosen.vector - 2
        if chosen.parts > 1:
            assert chosen.threads == chosen.team * chosen.lanes
        if chosen.twice and not block_size and inputs == 1:
            columns = chosen.lanes * chosen.vector if slices.inner > 1 else 1
            workspace = chosen.blocks * columns * 2 * max(itemsize, 4)
            assert workspace < 0.01 * np.prod(slices, dtype=float) * itemsize
