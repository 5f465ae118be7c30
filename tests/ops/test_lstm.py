import itertools

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.watch import watching
from gpukit.ops.planners.lstm import Layer, arrange, plan
from tests.helpers import DTYPES, normal

VARIANTS = ["tuned", "checkpoint", "saved_state", "recompute"]
NORMS = {"float64": 1e-10, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


def problem(time, batch, inputs, hidden, dtype="float32", seed=0):
    """The arguments of lstm, and the gradients of its three results."""
    state, scale = (batch, hidden), max(hidden, 1) ** -0.5
    shapes = [(time, batch, inputs), (4 * hidden, inputs), (4 * hidden, hidden), (4 * hidden,)]
    shapes += [state, state, (time, *state), state, state]
    arrays = [normal(s, dtype, seed + n, scale if n in (1, 2) else 1) for n, s in enumerate(shapes)]
    return arrays[:6], arrays[6:]


def both_ways(ops, arguments, gradients, **options):
    *results, state = ops.lstm(*arguments, **options)
    return [*results, *ops.lstm_backward(gradients[0], state, *gradients[1:])]


def assert_agree(found, expected, dtype):
    for name, got, want in zip(
        ["y", "h", "c", "dx", "dw_ih", "dw_hh", "dbias", "dh0", "dc0"], found, expected, strict=True
    ):
        assert (got.dtype, got.shape) == (dtype, want.shape), name
        assert np.linalg.norm(got.astype(float) - want) <= NORMS[dtype] * np.linalg.norm(want), name


def check(sizes, dtype="float32", seed=0, variant="tuned", checkpoint_every=None, **options):
    arguments, gradients = problem(*sizes, dtype, seed)
    ours = {"variant": variant, "checkpoint_every": checkpoint_every}
    found = both_ways(gpukit, arguments, gradients, **options, **ours)
    assert_agree(found, both_ways(reference, arguments, gradients, **options), dtype)


def force(monkeypatch, blocks, spread, threads, **limits):
    """Force two groups of this size, and return their plans."""
    own, made = current().limits, []
    if blocks > own.cluster and not spread:
        pytest.skip("this GPU has no such cluster")

    def plan(layer, batch):
        made.append(arrange(layer._replace(limits=own._replace(**limits)), blocks, spread, threads))
        return made[-1]

    monkeypatch.setattr("gpukit.ops.lstm.plan", plan)
    monkeypatch.setattr(current(), "limits", own._replace(multiprocessors=2 * blocks))
    return made


@pytest.fixture(params=["block", "cluster", "spread", "steps"])
def engine(request, monkeypatch):
    """Forces one of the ways in which `tuned` runs the recurrence."""
    if request.param == "steps":
        return monkeypatch.setattr("gpukit.ops.lstm.plan", lambda *_: None)
    force(monkeypatch, 1 if request.param == "block" else 4, request.param == "spread", 64)


def test_the_reference_gradients_match_finite_differences():
    arguments, gradients = problem(4, 3, 2, 5, "float64")
    options = {"lengths": [4, 2, 0], "reverse": True}

    def loss(arguments):
        results = reference.lstm(*arguments, **options)[:3]
        return sum(
            (result * weight).sum() for result, weight in zip(results, gradients, strict=True)
        )

    for n, gradient in enumerate(both_ways(reference, arguments, gradients, **options)[3:]):
        step = normal(gradient.shape, "float64", 99)
        ahead, behind = (
            [*arguments[:n], arguments[n] + h * step, *arguments[n + 1 :]] for h in (1e-6, -1e-6)
        )
        assert (gradient * step).sum() == pytest.approx(
            (loss(ahead) - loss(behind)) / 2e-6, rel=1e-6
        )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_against_pytorchs_float64_lstm(dtype):
    torch = pytest.importorskip("torch")
    arguments, gradients = problem(20, 3, 10, 24, dtype)
    x, w_ih, w_hh, bias, h0, c0 = leaves = [
        torch.tensor(a.astype(float), requires_grad=True) for a in arguments
    ]
    weights = {
        "weight_ih_l0": w_ih,
        "weight_hh_l0": w_hh,
        "bias_ih_l0": bias,
        "bias_hh_l0": 0 * bias,
    }
    module = torch.nn.LSTM(10, 24).double()
    y, (h, c) = torch.func.functional_call(module, weights, (x, (h0[None], c0[None])))
    results = [y, h[0], c[0]]
    derived = torch.autograd.grad(
        results, leaves, [torch.tensor(g.astype(float)) for g in gradients]
    )
    expected = [tensor.detach().numpy() for tensor in (*results, *derived)]
    assert_agree(both_ways(gpukit, arguments, gradients), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.paths
def test_every_engine(engine, dtype):
    check((5, 3, 7, 22), dtype)
    check((5, 3, 7, 22), dtype, lengths=[5, 2, 0], reverse=True)


@pytest.mark.parametrize(
    ("blocks", "spread", "threads", "batch", "hidden", "dtype"),
    [(1, False, 256, 15, 3, "float32"), (2, False, 64, 9, 40, "float16"),
     (4, False, 64, 37, 30, "float32"), (16, False, 128, 5, 70, "bfloat16"),
     (2, False, 64, 3, 44, "float64"), (4, False, 64, 3, 100, "float32"),
     (3, True, 128, 45, 20, "float16"), (7, True, 32, 5, 141, "bfloat16"),
     (5, True, 64, 19, 36, "float32"), (3, True, 64, 3, 52, "float64")],
)  # fmt: skip
@pytest.mark.paths
def test_teams_of_the_persistent_kernels(
    monkeypatch, blocks, spread, threads, batch, hidden, dtype
):
    plans = force(monkeypatch, blocks, spread, threads)
    check((4, batch, 2, hidden), dtype)
    in_shared_memory = plans[0].rounds * plans[0].fragments > plans[0].in_registers
    assert in_shared_memory == (hidden in (44, 100, 141, 52))


@pytest.mark.parametrize(("hidden", "dtype"), [(100, "float32"), (141, "float16")])
@pytest.mark.paths
def test_weights_that_overflow_the_chip(monkeypatch, hidden, dtype):
    plans = force(monkeypatch, 7, True, 32, multiprocessors=7, shared_bytes=8000)
    check((4, 5, 2, hidden), dtype)
    assert all(each.in_global for each in plans)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_team_takes_several_waves_of_sequences(monkeypatch, steps, spread):
    force(monkeypatch, 4, spread, 64)
    check((steps, 61, 2, 22), lengths=np.arange(61) % (steps + 1))


def test_halves_without_tensor_cores(monkeypatch):
    force(monkeypatch, 3, True, 64, tensor_cores=False)
    check((4, 5, 2, 22), "float16")


H100 = Limits(132, cluster=16, shared_bytes=227 * 1024, tensor_cores=True, cooperative=True)


@pytest.mark.parametrize("backward", [False, True])
def test_the_planner_keeps_weights_on_chip_where_they_fit(backward):
    def chosen(batch, hidden, itemsize, limits=H100):
        return plan(Layer(hidden, itemsize, backward, limits), batch)

    assert chosen(16, 128, 8).blocks > 1 and chosen(64, 512, 4)
    assert chosen(8, 1024, 2).cooperative and chosen(8, 1024, 2).tensor_cores
    assert chosen(1024, 2048, 2) is chosen(8, 1024, 2, H100._replace(cooperative=False)) is None
    assert chosen(16, 64, 4, Limits(multiprocessors=40)).blocks == 1
    for hidden in (64, 200, 640, 1500):
        assert len({chosen(batch, hidden, 2) for batch in range(1, 1025)} - {None}) <= 4
    for hidden, itemsize in itertools.product(range(32, 2049, 37), (2, 4, 8)):
        assert len({chosen(batch, hidden, itemsize) for batch in range(1, 65)}) <= 3


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_sizes_that_fill_the_chip(seed):
    rng = np.random.default_rng(seed)
    batch, hidden = int(2 ** rng.uniform(0, 7)), int(2 ** rng.uniform(7, 11))
    lengths = rng.integers(0, 7, batch) if seed % 3 else None
    check((6, batch, 9, hidden), DTYPES[seed % 4], seed, lengths=lengths, reverse=seed % 2 == 0)


@pytest.mark.gpu
def test_a_team_that_is_spread_can_be_captured():
    arrays = [gpukit.random(s, "float16") for s in [(5, 4, 8), (4096, 8), (4096, 1024), (4096,)]]
    graph = gpukit.Graph(lambda: gpukit.lstm(*arrays).y)
    for _ in range(2):
        np.testing.assert_array_equal(graph().get(), gpukit.lstm(*arrays).y.get())


@pytest.mark.paths
def test_wide_steps(tiny, monkeypatch):
    monkeypatch.setattr("gpukit.ops.lstm.plan", lambda *_: None)
    for dtype in ("float16", "float64"):
        check((3, 40, 2, 28), dtype, lengths=np.arange(40) % 4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.paths
def test_the_other_variants(variant, dtype, reverse):
    check((7, 3, 4, 6), dtype, variant=variant, reverse=reverse)
    check((7, 3, 4, 6), dtype, variant=variant, reverse=reverse, lengths=[7, 4, 0])


@pytest.mark.parametrize(("variant", "products"), [("recompute", 428), ("saved_state", 278)])
def test_the_discussions_variants_make_the_products_that_it_counted(monkeypatch, variant, products):
    """Its tables have 42,800 and 27,800, for 100 iterations of 100 steps."""
    made = []
    monkeypatch.setattr(current(), "gemm", lambda *call: made.append(call))
    both_ways(gpukit, *problem(100, 1, 2, 2), variant=variant)
    assert len(made) == products


@pytest.mark.parametrize("reverse", [False, True])
def test_a_last_group_of_steps_that_is_short(reverse):
    check((7, 3, 4, 5), variant="saved_state", reverse=reverse, lengths=[7, 2, 5])


@pytest.mark.parametrize("every", [1, 3, 50])
def test_checkpoints_on_every_engine(engine, every):
    check(
        (7, 3, 7, 22), variant="checkpoint", checkpoint_every=every, lengths=[7, 4, 1], reverse=True
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes(seed):
    rng = np.random.default_rng(seed)
    sizes = [int(2 ** rng.uniform(0, bits)) for bits in (3.5, 4, 5, 6)]
    lengths = rng.integers(0, sizes[0] + 1, sizes[1]) if seed % 3 else None
    check(sizes, DTYPES[seed % 4], seed, lengths=lengths, reverse=seed % 2 == 0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty_sizes(sizes, variant):
    check(sizes, variant=variant)


@pytest.mark.parametrize("reverse", [False, True])
def test_each_sequence_runs_as_if_alone_whatever_is_in_the_padding(engine, reverse):
    (x, *weights, h0, c0), (dy, dh, dc) = problem(3, 3, 7, 22)
    padding = np.arange(3)[:, None] >= [3, 1, 0]
    x[padding] = dy[padding] = np.nan
    y, h, c, state = gpukit.lstm(x, *weights, h0, c0, lengths=[3, 1, 0], reverse=reverse)
    first, again = (gpukit.lstm_backward(dy, state, dh, dc) for _ in range(2))
    assert not y[padding].any() and not first.dx[padding].any()
    assert all(np.isfinite(a).all() and (a == b).all() for a, b in zip(first, again, strict=True))
    for found, given in [(h, h0), (c, c0), (first.dh0, dh), (first.dc0, dc)]:
        np.testing.assert_array_equal(found[2], given[2])
    alone = reference.lstm(x[:1, 1:2], *weights, h0[1:2], c0[1:2])
    np.testing.assert_allclose(
        [y[0, 1], h[1], c[1]], [alone.y[0, 0], alone.h[0], alone.c[0]], atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_saturated_gates_stay_finite(engine, dtype):
    arguments, gradients = problem(5, 3, 7, 22, dtype)
    arguments[3] = (200 * np.sign(arguments[3])).astype(dtype)
    assert all(np.isfinite(array).all() for array in both_ways(gpukit, arguments, gradients))


def test_a_length_out_of_range(engine):
    arguments, gradients = problem(3, 3, 7, 22)
    for bad in ([3, 4, 1], [-1, 0, 0], [2**32, 0, 0]):
        with pytest.raises(ValueError, match=r"^lengths must lie"):
            gpukit.lstm(*arguments, lengths=bad)
    lengths = gpukit.to_device(np.int32([-1, 2, 2**31 - 1]))
    y, h, _, dx, *_ = (a.get() for a in both_ways(gpukit, arguments, gradients, lengths=lengths))
    for array in (y, h[None], dx):
        assert np.isnan(array[:, [0, 2]]).all() and np.isfinite(array[:, 1]).all()


def test_strided_and_misaligned_device_arrays_again_and_again(engine):
    """On a GPU, the third round replays a graph that the second captured."""
    for seed in range(4):
        arguments, gradients = problem(5, 3, 7, 22, seed=seed)
        shifted = [
            gpukit.to_device(np.append(np.float32(0), a))[1:].reshape(a.shape)
            for a in arguments + gradients
        ]
        shifted[1] = gpukit.to_device(arguments[1].T).transpose((1, 0))
        found = [array.get() for array in both_ways(gpukit, shifted[:6], shifted[6:])]
        assert_agree(found, both_ways(reference, arguments, gradients), "float32")
        del shifted


def test_what_the_state_holds_is_what_it_says():
    arguments = [gpukit.to_device(a) for a in problem(1000, 2, 1, 4)[0]]
    held, peak = {}, {}
    for variant in ("tuned", "checkpoint"):
        with watching() as watch:
            y, h, c, state = gpukit.lstm(*arguments, variant=variant)
            held[variant] = watch.allocated - y.nbytes - h.nbytes - c.nbytes
            assert held[variant] == state.nbytes
            gpukit.lstm_backward(y, state)
        peak[variant] = watch.peak
    assert held["tuned"] == pytest.approx(6 * y.nbytes, rel=0.01)
    assert held["checkpoint"] < held["tuned"] / 20 and peak["checkpoint"] < peak["tuned"] / 4


def test_bad_arguments_are_named():
    arguments, (dy, *_) = problem(3, 2, 4, 5)
    state = gpukit.lstm(*arguments).state
    for n, name in enumerate(["x", "w_ih", "w_hh", "bias", "h0", "c0"]):
        for spoiled, error in [
            (arguments[n][None], ValueError),
            (arguments[n].astype(int), TypeError),
        ]:
            with watching() as watch, pytest.raises(error, match=f"^{name} "):
                gpukit.lstm(*arguments[:n], spoiled, *arguments[n + 1 :])
            assert not watch.peak
    for call, error, name in [
        (lambda: gpukit.lstm(*arguments, lengths=[1]), ValueError, "lengths"),
        (lambda: gpukit.lstm(*arguments, lengths=[1.5, 2]), TypeError, "lengths"),
        (lambda: gpukit.lstm(*arguments, checkpoint_every=2), ValueError, "checkpoint_every"),
        (lambda: gpukit.lstm_backward(dy[1:], state), ValueError, "dy"),
        (lambda: gpukit.lstm_backward(dy, None), TypeError, "state"),
        (lambda: gpukit.lstm_backward(dy, state, variant="recompute"), ValueError, "variant"),
    ]:
        with pytest.raises(error, match=f"^{name} "):
            call()


def launch_every_kernel():
    for dtype, hidden in [("float16", 32), ("bfloat16", 700), ("float64", 128), ("float32", 2048)]:
        x, weight = gpukit.empty((2, 16, hidden), dtype), gpukit.empty((4 * hidden, hidden), dtype)
        bias = gpukit.empty(4 * hidden, dtype)
        for variant in ("tuned", "saved_state"):
            y, _, _, state = gpukit.lstm(x, weight, weight, bias, variant=variant)
            gpukit.lstm_backward(y, state)
