"""The ring design for layernorm backward, as benchmarks/layernorm_ring.py launches it."""

import layernorm_ring
import numpy as np
import pytest
import race_layernorm
from layernorm_ring import Ring, RingJob, phase_of

import gpukit
from gpukit import reference
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.measure.race import verify
from gpukit.ops.planners.reduction import Slices
from tests.helpers import assert_close, normal

# Each kernel takes a second to compile, so the tests share these.
TEAMS = Ring(items=2, warps=3, teams=2, cluster=1, stages=3)
CLUSTER = Ring(items=2, warps=2, teams=2, cluster=3, stages=4)
LOCKSTEP = Ring(items=1, warps=2, teams=3, cluster=1, stages=3, lockstep=True)
MANY_STRIPS = Ring(items=1, warps=7, teams=1, cluster=5, stages=3)


def placed(array, offset):
    """On the device, `offset` elements into an allocation that ends where the array does."""
    flat = np.concatenate([np.full(offset, np.nan, array.dtype), array.ravel()])
    return gpukit.to_device(flat)[offset:]


def gradients(ring, dy, x, weight=None, eps=1e-5, offsets=(0, 0, 0)):
    limits = current().limits
    if ring.cluster > limits.cluster:
        pytest.skip("needs clusters")
    ring = ring._replace(lockstep=ring.lockstep or not limits.since_hopper)
    given = [dy, x] if weight is None else [dy, x, weight]
    arrays = [placed(array, offset) for array, offset in zip(given, offsets, strict=False)]
    pointers = [*(array.ptr for array in arrays), 0][:3]
    dy_phase, x_phase = (phase_of(pointer, x.dtype) for pointer in pointers[:2])
    job = RingJob(Slices(*x.shape), x.dtype, limits, weight is not None, x_phase, dy_phase)
    results = [gpukit.empty(shape, x.dtype) for shape in (x.shape, x.shape[1], x.shape[1])]
    layernorm_ring.prepare(job, ring)(*pointers, *(result.ptr for result in results), eps)
    return [result.get() for result in results]


def check(ring, x, weighted=True, **options):
    dy = normal(x.shape, x.dtype, seed=3)
    weight = normal(x.shape[1], x.dtype, seed=1) if weighted else None
    found = gradients(ring, dy, x, weight, **options)
    for got, want in zip(found, reference.layernorm_backward(dy, x, weight), strict=True):
        assert_close(got, np.asarray(want), x.dtype.name, slack=2)


def sloping(shape, dtype):
    """The strips of such a row have different means."""
    return normal(shape, dtype) + np.linspace(-3, 3, shape[1]).astype(dtype)


@pytest.mark.parametrize(
    ("ring", "dtype", "shapes"),
    [
        (TEAMS, "bfloat16", [(41, 1536), (7, 1160), (1, 8)]),
        (TEAMS, "float16", [(99, 1529), (13, 1030), (5, 515), (70, 3)]),
        (TEAMS, "float32", [(43, 765), (3, 258)]),
        (CLUSTER, "float32", [(37, 1536), (2, 300)]),
        (CLUSTER, "float64", [(21, 701)]),
        (LOCKSTEP, "float16", [(47, 512), (4, 264)]),
        (MANY_STRIPS, "bfloat16", [(19, 8700)]),
    ],
)
@pytest.mark.paths
def test_shapes(ring, dtype, shapes):
    for shape in shapes:
        check(ring, sloping(shape, dtype))


@pytest.mark.parametrize(
    ("dtype", "length", "weighted", "offsets"),
    [("bfloat16", 1027, True, (7, 2, 1)), ("float32", 768, False, (0, 3))],
)
@pytest.mark.paths
def test_arrays_that_start_off_a_boundary(dtype, length, weighted, offsets):
    check(TEAMS, sloping((51, length), dtype), weighted, offsets=offsets)


@pytest.mark.parametrize(
    ("ring", "dtype", "length", "offset"),
    [
        (TEAMS, "float32", 765, 50_000),
        (CLUSTER, "float32", 1500, 50_000),
        (TEAMS, "float16", 1529, 300),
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
    [(777.7, "float32", 765, 1e-5), (777.7, "bfloat16", 1160, 1e-5), (3, "float16", 1030, 1e-12)],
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
    x, dy = np.float16([[0, 0.01, 0.03, 0.02]]), np.float16([[6e4, -6e4, 6e4, -6e4]])
    assert np.isinf(gradients(TEAMS, dy, x, np.ones(4, "float16"))[0]).any()


def test_nan_and_squares_that_overflow_spoil_only_their_own_rows():
    x, dy = normal((5, 765)), normal((5, 765), seed=1)
    x[1, [0, -1]], dy[1, [0, -1]] = np.nan, np.inf
    x[3, -3:] = 1e20, -1e20, 3e20
    dx, _, _ = gradients(TEAMS, dy, x, np.ones(765, "float32"))
    assert np.isnan(dx[1::2]).all() and np.isfinite(dx[::2]).all()


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("ring", "dtype", "length"),
    [(TEAMS, "float32", 765), (CLUSTER, "float32", 1500), (LOCKSTEP, "float16", 512)],
)
def test_the_bits_are_the_same_in_whatever_order_threads_run(monkeypatch, ring, dtype, length):
    x, dy = normal((45, length), dtype), normal((45, length), dtype, seed=1)
    results = set()
    for order in range(3):
        monkeypatch.setattr(current(), "order", order)
        results.add(b"".join(part.tobytes() for part in gradients(ring, dy, x, x[0])))
    assert len(results) == 1


@pytest.mark.parametrize("length", [768, 1600, 4544, 14_848, 18_432, 50_257])
def test_an_h100_has_launches_to_try(length):
    limits = Limits(132, cluster=16, shared_bytes=227 * 1024)
    job = RingJob(Slices(4096, length), np.dtype("bfloat16"), limits)
    held = [r.cluster * r.warps * r.items * 32 * 8 for r in layernorm_ring.plausible(job)]
    assert held and length <= min(held) and max(held) < 1.4 * length


@pytest.mark.slow
@pytest.mark.emulator
def test_the_script_checks_its_candidates_in_both_directions(tiny, monkeypatch, capsys):
    layers = [("a model", "norm", (9, 512), "float16", ["backward"])]
    layers.append(("another", "norm", (70, 16), "float16", ["forward"]))
    monkeypatch.setattr(race_layernorm.models, "TUNING", layers)
    for name in ("direct_plans", "staged_plans"):  # One of each kind is enough.
        every = getattr(race_layernorm.plans, name)
        monkeypatch.setattr(race_layernorm.plans, name, lambda job, f=every: [next(f(job))])
    monkeypatch.setattr(race_layernorm, "measure", lambda trial, **_: verify(trial))
    assert race_layernorm.main([]) == 0
    assert "another 70 x 16 float16 forward" in capsys.readouterr().out


def launch_every_kernel():
    limits = current().limits
    for dtype, length, phase in [
        ("bfloat16", 1152, 0),
        ("float16", 18_433, 1),
        ("float32", 768, 0),
    ]:
        job = RingJob(Slices(4096, length), np.dtype(dtype), limits, x_phase=phase)
        for ring in list(layernorm_ring.plausible(job))[:1]:
            layernorm_ring.prepare(job, ring)
