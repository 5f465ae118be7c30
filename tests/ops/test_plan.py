import math

import numpy as np
import pytest

from gpukit.device.interface import Limits
from gpukit.ops.planners import staging
from gpukit.ops.planners.direct import plan
from gpukit.ops.planners.layernorm import BackwardJob, WeightedJob
from gpukit.ops.planners.reduction import ReductionJob, Slices
from tests.helpers import PATHS

H100 = Limits(multiprocessors=132, cluster=16, shared_bytes=227 * 1024, cooperative=True)
T4 = Limits(multiprocessors=40, resident_threads=1024, shared_bytes=64 * 1024, cooperative=True)


def path_of(job):
    layout = "rows" if job.slices.inner == 1 else "columns"
    if chosen := plan(job):
        spread = (
            "part of a warp"
            if chosen.threads_per_slice * chosen.tile_width < 32
            else "several warps"
        )
        return [layout, "cluster" if chosen.cluster > 1 else spread, *["ragged"] * chosen.ragged]
    first, *others = staging.plan(job)
    if others:
        return [layout, "twice", *["ragged"] * (first.vector == 1)]
    return [layout, "staged", *["cluster"] * (first.cluster > 1)]


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("path", PATHS)
def test_the_shapes_that_other_tests_use_reach_the_paths_they_are_named_for(path, inputs):
    tiny = H100._replace(multiprocessors=1, threads=64, cluster=4, cooperative=False)
    assert ", ".join(path_of(ReductionJob(PATHS[path], 4, 16, inputs, tiny))) == path


def random_jobs(limits=H100):
    rng = np.random.default_rng(0)
    for _ in range(20_000):
        outer, length, inner = (int(2 ** rng.uniform(0, bits)) for bits in (22, 27, 16))
        slices = Slices(outer, length, inner if rng.random() < 0.5 else 1)
        itemsize, inputs = int(rng.choice([2, 4, 8])), int(rng.integers(1, 3))
        sizes = slices, itemsize, max(itemsize, int(rng.choice([2, 4, 16, 16]))), inputs, limits
        job = ReductionJob(*sizes)
        if slices.inner == 1 and outer % 2:  # layernorm
            job = (
                WeightedJob(*sizes, int(2 ** rng.integers(5, 11)))
                if inputs == 1
                else BackwardJob(*sizes)
            )
        if math.prod(slices) * itemsize <= 2**36:
            yield job


@pytest.mark.parametrize("limits", [H100, T4])
def test_any_job_gets_a_plan_that_covers_it_and_fits_the_device(limits):
    for job in random_jobs(limits):
        direct = plan(job)
        for chosen in [direct] if direct else staging.plan(job):
            assert chosen.threads % (chosen.threads_per_slice * chosen.tile_width) == 0
            assert chosen.threads <= (job.block_size or limits.threads) and chosen.threads % 32 == 0
            assert chosen.cluster <= min(limits.cluster, chosen.threads_per_slice)
            assert (
                chosen.cluster == 1
                or chosen.threads == chosen.threads_per_slice * chosen.tile_width
            )
            if direct:
                assert (direct.spread_parts or direct.cluster) * direct.span >= job.steps(
                    direct.vector
                )
                assert (direct.spread_parts - 1) * direct.span < job.steps(direct.vector)
                assert direct.spread_parts <= direct.resident_blocks * limits.multiprocessors
                assert (
                    direct.threads_per_slice * direct.items >= direct.span
                    and direct.items * job.inputs <= 64
                )
                assert direct.blocks < 2**31
                assert not direct.ragged or direct.threads_per_slice >= 2 * direct.vector
            elif chosen.which_pass != "MERGE":
                cut = staging.cut_of(job, chosen)
                assert cut.span > 0 and cut.windows * cut.parts < 2**31
                assert staging.shared_bytes(job, chosen) <= limits.shared_bytes - 16 * 1024


def test_reading_twice_needs_under_one_percent_more_memory():
    for job in random_jobs():
        if not (job.block_size or job.running_sums or plan(job)):
            first, *others = staging.plan(job)
            stats = first.parts * (2 // job.inputs) * max(job.itemsize, 4)
            assert not others or stats < 0.01 * job.slices.length * job.itemsize


@pytest.mark.parametrize(
    ("rows", "itemsize", "registers"),
    [((16_384, 4096), 2, 64), ((104, 7874), 4, 184), ((127, 5351), 2, 96)],
)
def test_weighted_rows_leave_the_registers_that_their_weights_take(rows, itemsize, registers):
    """These counts are the compiler's for sm_90, when it loads all the weights in one round."""
    chosen = plan(WeightedJob(Slices(*rows), itemsize, 16, 1, H100))
    assert H100.registers // (chosen.resident_blocks * chosen.threads) >= registers


@pytest.mark.parametrize(("rows", "itemsize"), [((4, 7874), 4), ((27, 5351), 2), ((4, 32_768), 2)])
def test_a_few_long_rows_are_spread_thin(rows, itemsize):
    chosen = plan(WeightedJob(Slices(*rows), itemsize, 16, 1, H100))
    assert chosen.cluster > 1 and chosen.items <= 6 and not chosen.ragged


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("length", [384, 768, 1536, 3072])
def test_backward_leaves_no_thread_short_on_the_widths_of_transformers(length, itemsize):
    chosen = plan(BackwardJob(Slices(100_000, length), itemsize, 16, 2, H100))
    assert chosen.items * chosen.vector == 24 == length / chosen.threads_per_slice


def test_the_planners_worked_example():
    chosen = plan(ReductionJob(Slices(4096, 131_072), 4, 16, 1, H100))
    assert (chosen.threads, chosen.cluster, chosen.items, chosen.resident_blocks) == (256, 8, 16, 2)


@pytest.mark.parametrize("slices", [(7, 2**20, 23), (3, 539_416, 11), (1, 5813, 5623)])
def test_columns_that_are_read_twice_are_taken_in_a_few_full_turns(slices):
    job = ReductionJob(Slices(*slices), 2, 16, 2, H100)
    first, _, second = staging.plan(job)
    assert all(each.turns <= 3 and staging.items_of(job, each) > 8 for each in (first, second))
