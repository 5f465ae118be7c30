"""The ring design for layernorm backward, in launches that are small enough for the emulator."""

import numpy as np
import pytest
import race_layernorm

import gpukit
from gpukit import reference
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.watch import watching
from gpukit.measure.race import verify
from gpukit.ops.planners.layernorm import ring_launcher
from gpukit.ops.planners.reduction import Slices
from gpukit.ops.planners.ring import Ring, RingJob, plan
from tests.helpers import assert_close, normal

# Each kernel takes a second to compile, so the tests share these.
TEAMS = Ring(items=2, warps=3, teams=2, cluster=1)
CLUSTER = Ring(items=2, warps=2, teams=2, cluster=4)
MANY_STRIPS = Ring(items=2, warps=3, teams=1, cluster=16)
H100 = Limits(132, cluster=16, shared_bytes=227 * 1024)


def gradients(ring, dy, x, weight=None, eps=1e-5):
    limits = current().limits
    if not limits.since_hopper or ring.cluster > limits.cluster:
        pytest.skip("needs Hopper's barriers and clusters")
    arrays = [gpukit.to_device(array) for array in (dy, x, weight) if array is not None]
    job = RingJob(Slices(*x.shape), x.dtype, limits, weight is not None)
    results = [gpukit.empty(shape, x.dtype) for shape in (x.shape, x.shape[1], x.shape[1])]
    pointers = [*(array.ptr for array in arrays), 0][:3]
    ring_launcher(job, ring)(*pointers, *(result.ptr for result in results), eps)
    return [result.get() for result in results]


def check(ring, x, weighted=True):
    dy = normal(x.shape, x.dtype, seed=3)
    weight = normal(x.shape[1], x.dtype, seed=1) if weighted else None
    found = gradients(ring, dy, x, weight)
    for got, want in zip(found, reference.layernorm_backward(dy, x, weight), strict=True):
        assert_close(got, np.asarray(want), x.dtype.name, slack=2)


def sloping(shape, dtype):
    """The strips of such a row have different means."""
    return normal(shape, dtype) + np.linspace(-3, 3, shape[1]).astype(dtype)


@pytest.mark.parametrize(
    ("ring", "dtype", "shapes"),
    [
        (TEAMS, "bfloat16", [(41, 1536), (7, 1160), (1, 8)]),
        (TEAMS, "float16", [(99, 1528), (5, 520)]),
        (TEAMS, "float32", [(43, 764), (3, 260)]),
        (CLUSTER, "float32", [(37, 2048), (2, 300)]),
        (CLUSTER, "float64", [(21, 702)]),
        (MANY_STRIPS, "float32", [(9, 12_000)]),
    ],
)
@pytest.mark.paths
def test_shapes(ring, dtype, shapes):
    for shape in shapes:
        check(ring, sloping(shape, dtype))


@pytest.mark.parametrize("ring", [TEAMS, CLUSTER])
@pytest.mark.paths
def test_so_many_turns_that_each_slot_and_mailbox_is_used_again(ring, monkeypatch):
    monkeypatch.setattr("gpukit.ops.planners.ring.resident_groups", lambda *_: 2)
    check(ring, sloping((45, 764), "float32"))


@pytest.mark.paths
def test_without_a_weight():
    check(TEAMS, sloping((51, 768), "float32"), weighted=False)


@pytest.mark.parametrize(
    ("length", "offset", "takes_it"), [(640, 0, True), (640, 1, False), (656, 0, False)]
)
def test_the_ring_takes_only_rows_that_are_aligned(length, offset, takes_it):
    x, dy = (normal((30, length), "float16", seed) for seed in range(2))
    shifted = gpukit.to_device(np.r_[np.zeros(offset, "float16"), x.ravel()])[offset:]
    with watching() as watch:
        dx = gpukit.layernorm_backward(gpukit.to_device(dy), shifted.reshape(x.shape)).dx
    ran = any("ring_backward" in source.label for source, *_ in watch.launches)
    assert ran == (takes_it and current().limits.since_hopper)
    assert_close(dx.get(), reference.layernorm_backward(dy, x).dx, "float16", slack=2)


@pytest.mark.parametrize(
    ("ring", "dtype", "length", "offset"),
    [
        (TEAMS, "float32", 764, 50_000),
        (CLUSTER, "float32", 1500, 50_000),
        (TEAMS, "float16", 1528, 300),
        (TEAMS, "bfloat16", 1160, 30),
    ],
)
def test_offsets_and_outliers(ring, dtype, length, offset):
    check(ring, normal((5, length), dtype) + np.array(offset, dtype))
    outliers = normal((40, length), dtype)
    outliers[:, 0] = 3e4  # A strip's first, middle and last elements decide its origin.
    outliers[::2, 512] = -2e4
    outliers[:2, [128, 255, 256, 511]] = 1e4
    check(ring, outliers)


@pytest.mark.parametrize(
    ("value", "dtype", "length", "eps"),
    [(777.7, "float32", 764, 1e-5), (777.7, "bfloat16", 1160, 1e-5), (3, "float16", 1032, 1e-12)],
)
def test_a_constant_row_adds_nothing_to_dweight_and_stays_finite(value, dtype, length, eps):
    x, dy = np.full((3, length), value, dtype), normal((3, length), dtype)
    ones = np.ones(length, dtype)
    dx, dweight, _ = gradients(TEAMS, dy, x, ones, eps)
    largest = 65504 if dtype == "float16" else np.inf
    expected = reference.layernorm_backward(dy, x, ones, eps=eps).dx.clip(-largest, largest)
    assert_close(dx, expected, dtype, slack=2)
    assert not dweight.any()


def test_an_overflow_in_an_ordinary_row_is_not_hidden():
    x, dy = np.float16([[0, 0.01, 0.03, 0.02] * 2]), np.float16([[6e4, -6e4] * 4])
    assert np.isinf(gradients(TEAMS, dy, x, np.ones(8, "float16"))[0]).any()


def test_nan_and_squares_that_overflow_spoil_only_their_own_rows():
    x, dy = normal((5, 764)), normal((5, 764), seed=1)
    x[1, [0, -1]], dy[1, [0, -1]] = np.nan, np.inf
    x[3, -3:] = 1e20, -1e20, 3e20
    dx, _, _ = gradients(TEAMS, dy, x, np.ones(764, "float32"))
    assert np.isnan(dx[1::2]).all() and np.isfinite(dx[::2]).all()


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("ring", "dtype", "length"),
    [(TEAMS, "float32", 764), (CLUSTER, "float32", 1500)],
)
def test_the_bits_are_the_same_in_whatever_order_threads_run(monkeypatch, ring, dtype, length):
    x, dy = normal((45, length), dtype), normal((45, length), dtype, seed=1)
    results = set()
    for order in range(3):
        monkeypatch.setattr(current(), "order", order)
        results.add(b"".join(part.tobytes() for part in gradients(ring, dy, x, x[0])))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_on_an_h100_a_launch_holds_its_row_with_few_idle_lanes(dtype):
    for length in range(448, 40_000, 64):
        job = RingJob(Slices(4096, length), np.dtype(dtype), H100)
        ring = plan(job)
        assert job.vectors <= ring.cluster * ring.warps * ring.items * 32 < 1.5 * job.vectors
    assert plan(job._replace(limits=H100._replace(cluster=1))) is None
    assert plan(job._replace(rows=Slices(8, 2**20))) is None


@pytest.mark.slow
@pytest.mark.emulator
def test_the_script_checks_its_candidates_in_both_directions(tiny, monkeypatch, capsys):
    layers = [("a model", "norm", (9, 512), "float16", ["backward"])]
    layers.append(("another", "norm", (70, 16), "float16", ["forward"]))
    monkeypatch.setattr(race_layernorm.atlas, "TUNING", layers)
    for name in ("direct_plans", "staged_plans"):  # One of each kind is enough.
        every = getattr(race_layernorm.plans, name)
        monkeypatch.setattr(race_layernorm.plans, name, lambda job, f=every: [next(f(job))])
    monkeypatch.setattr(race_layernorm, "measure", lambda trial, **_: verify(trial))
    assert race_layernorm.main([]) == 0
    assert "another 70 x 16 float16 forward" in capsys.readouterr().out


def launch_every_kernel():
    for dtype, length in [("bfloat16", 1152), ("float16", 18_432), ("float32", 768)]:
        job = RingJob(Slices(4096, length), np.dtype(dtype), current().limits)
        if ring := plan(job):
            ring_launcher(job, ring)
