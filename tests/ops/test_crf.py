import itertools

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.current import current
from gpukit.device.watch import watching
from gpukit.ops.planners.crf import arrange, plan
from tests.helpers import normal

VARIANTS = ["tuned", "per_step", "host", "host_double_copy", "per_sequence_double_copy"]
every_variant = pytest.mark.parametrize("variant", VARIANTS[:3])


def problem(time, batch, count, dtype="float32", seed=0):
    shapes = [(time, batch, count), (count, count), count, count]
    emissions, *rest = (normal(shape, dtype, seed + n) for n, shape in enumerate(shapes))
    return [emissions, np.random.default_rng(seed).integers(0, count, (time, batch)), *rest]


def everything(ops, arguments, dloss=None, **options):
    loss, state = ops.crf_loss(*arguments, **options)
    return [
        loss,
        *ops.crf_backward(state, dloss),
        *ops.crf_decode(arguments[0], *arguments[2:], **options),
    ]


def check(arguments, variant="tuned", slack=1, **options):
    dtype = arguments[0].dtype
    dloss = normal(arguments[0].shape[1], dtype, seed=9)
    found = everything(gpukit, arguments, dloss, variant=variant, **options)
    expected = everything(reference, arguments, dloss, **options)
    assert [a.dtype for a in found] == [*[dtype] * 5, np.int32, dtype]
    tolerance = slack * (2e-5 if dtype == np.float32 else 1e-11)
    for got, want in zip(found, expected, strict=True):
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, strict=False)
    return found


@pytest.mark.parametrize("variant", [None, *VARIANTS])
def test_against_every_path(variant):
    emissions, tags, transitions, start, end = arguments = problem(4, 1, 3, "float64")

    def score(path):
        steps = sum(transitions[a, b] for a, b in itertools.pairwise(path))
        return start[path[0]] + emissions[range(4), 0, path].sum() + steps + end[path[-1]]

    scores = {path: score(path) for path in itertools.product(range(3), repeat=4)}
    found = (
        everything(gpukit, arguments, variant=variant)
        if variant
        else everything(reference, arguments)
    )
    assert found[0][0] == pytest.approx(
        np.logaddexp.reduce(list(scores.values())) - score(tags[:, 0])
    )
    assert tuple(found[5][:, 0]) == max(scores, key=scores.get)
    assert found[6][0] == pytest.approx(max(scores.values()))


def test_gradients_match_finite_differences():
    arguments, dloss, lengths = problem(4, 3, 5, "float64"), normal(3, "float64"), [4, 1, 3]
    gradients = gpukit.crf_backward(gpukit.crf_loss(*arguments, lengths=lengths).state, dloss)
    for n, gradient in zip([0, 2, 3, 4], gradients, strict=True):
        step = normal(gradient.shape, "float64", 7)
        ahead, behind = (
            gpukit.crf_loss(
                *arguments[:n], arguments[n] + h * step, *arguments[n + 1 :], lengths=lengths
            ).loss
            for h in (1e-6, -1e-6)
        )
        assert (gradient * step).sum() == pytest.approx((ahead - behind) @ dloss / 2e-6, rel=1e-6)


def test_against_pytorch_crf():
    torch, torchcrf = pytest.importorskip("torch"), pytest.importorskip("torchcrf")
    emissions, tags, *weights = arguments = problem(6, 3, 5, "float64")
    names, lengths = ["transitions", "start_transitions", "end_transitions"], np.array([6, 1, 4])
    peer = torchcrf.CRF(5).double()
    peer.load_state_dict(dict(zip(names, map(torch.tensor, weights), strict=True)))
    leaf, mask = (
        torch.tensor(emissions, requires_grad=True),
        torch.tensor(np.arange(6)[:, None] < lengths),
    )
    loss = -peer(leaf, torch.tensor(tags), mask, reduction="none")
    gradients = torch.autograd.grad(loss.sum(), [leaf, *(getattr(peer, name) for name in names)])
    found = everything(gpukit, arguments, lengths=lengths)
    for got, want in zip(found, [loss.detach(), *gradients], strict=False):
        np.testing.assert_allclose(got, want.numpy(), atol=1e-10)
    assert [list(path[path >= 0]) for path in found[5].T] == peer.decode(leaf, mask)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [1, 5, 46, 128, 300])
@every_variant
@pytest.mark.paths
def test_ragged_batches(variant, count, dtype):
    check(problem(5, 4, count, dtype), variant, lengths=[5, 1, 0, 3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_discussions_crf_is_right_as_far_as_it_takes_its_scores(dtype):
    for count in (1, 5, 46):
        arguments = problem(30, 4, count, dtype)
        check(arguments, "per_sequence", lengths=[30, 1, 0, 3])
        arguments[0] *= 60  # Most exponentials underflow.
        arguments[2:] = [np.clip(10 * scores, -15, 15) for scores in arguments[2:]]
        check(arguments, "per_sequence", lengths=[30, 1, 0, 3])
    for score in (-np.inf, 16, np.nan):
        arguments[2][1, 2] = score
        with pytest.raises(ValueError, match="within ±15"):
            gpukit.crf_loss(*arguments, variant="per_sequence")


def test_the_discussions_crf_agrees_with_numpys_on_what_cannot_be_used():
    emissions, tags, *chain = problem(4, 5, 3)
    tags[1, 0], emissions[2, 1, 1], emissions[:, 4, 0] = 7, np.nan, -np.inf
    arguments = [gpukit.to_device(array) for array in (emissions, tags, *chain)]
    lengths = gpukit.to_device(np.int32([4, 2, 9, -1, 4]))
    ours, theirs = (
        everything(gpukit, arguments, lengths=lengths, variant=variant)
        for variant in ("host", "per_sequence")
    )
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.get(), other.get(), atol=1e-5)


def test_both_places_for_the_transitions_are_reached_and_the_most_tags_work():
    limits = current().limits
    assert plan(128, 4, 4, limits).on_chip and not plan(1024, 4, 8, limits).on_chip
    arguments = problem(2, 1, 1024)[:3]
    if current().emulated:  # which takes most of a minute over the million pairs' gradients
        found, expected = (ops.crf_loss(*arguments).loss for ops in (gpukit, reference))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    else:
        check(arguments)


@every_variant
@pytest.mark.parametrize("shape", [(1, 2, 5), (0, 2, 5), (3, 0, 5), (30, 20, 5)])
@pytest.mark.paths
def test_one_step_none_and_many_sequences(variant, shape):
    check(problem(*shape), variant)


@pytest.mark.parametrize("variant", ["tuned", "host"])
def test_five_thousand_steps(variant):
    emissions, tags, *rest = problem(5000, 1, 5)
    check([emissions, tags, *rest], variant, slack=10)
    emissions[np.arange(5000), 0, tags[:, 0]] = 400  # the given path is all but certain
    assert abs(gpukit.crf_loss(emissions, tags, *rest, variant=variant).loss[0]) < 0.02


@every_variant
@pytest.mark.parametrize("count", [5, 46, 300])
@pytest.mark.parametrize("forbidden", [-np.inf, -10_000])
def test_forbidden_steps_and_extreme_emissions(variant, count, forbidden):
    rng = np.random.default_rng(0)
    _, tags, transitions, start, end = problem(8, 3, count)
    emissions = rng.uniform(-500, 500, (8, 3, count)).astype("float32")
    banned = rng.random((count, count)) < 0.6
    banned[tags[:-1, :2], tags[1:, :2]] = False
    banned[:, [tag for tag in range(count) if tag not in tags[:, :2]][:1]] = True
    tags[3:5, 2] = np.argwhere(banned)[0]
    transitions[banned] = forbidden
    loss, *gradients, path, _ = check([emissions, tags, transitions, start, end], variant, slack=10)
    assert not banned[path[:-1], path[1:]].any() and all(np.isfinite(g).all() for g in gradients)
    assert np.isfinite(loss[:2]).all() and (loss[2] == np.inf) == (forbidden == -np.inf)


@every_variant
def test_when_no_path_is_allowed(variant):
    emissions, tags, transitions, *_ = problem(3, 2, 5)
    transitions[:] = -np.inf
    loss, *gradients, path, scores = everything(
        gpukit, [emissions, tags, transitions], lengths=[3, 1], variant=variant
    )
    assert (loss[0], scores[0], path[:, 0].tolist()) == (np.inf, -np.inf, [-1] * 3)
    assert np.isfinite(loss[1]) and all(np.isfinite(g).all() for g in gradients)


@every_variant
def test_the_padding_has_no_effect_and_backward_can_be_repeated(variant):
    arguments, options = problem(3, 3, 5), {"lengths": [3, 1, 0], "variant": variant}
    clean, padding = everything(gpukit, arguments, **options), np.arange(3)[:, None] >= [3, 1, 0]
    arguments[0][padding], arguments[1][padding] = np.nan, -100
    loss, state = gpukit.crf_loss(*arguments, **options)
    gpukit.crf_backward(state)
    again = [loss, *gpukit.crf_backward(state), *everything(gpukit, arguments, **options)[5:]]
    assert [a.tobytes() for a in again] == [a.tobytes() for a in clean]
    assert loss[2] == 0 and not again[1][padding].any() and (again[5][padding] == -1).all()


@every_variant
def test_tags_and_lengths_out_of_range_and_nan(variant):
    emissions, tags, *rest = problem(3, 6, 5)
    expected = reference.crf_loss(emissions, tags, *rest).loss
    tags[2, 0], tags[0, 1], emissions[1, 4, 2] = 5, -(2**31), np.nan
    with pytest.raises(ValueError, match=r"^tags must lie"):
        gpukit.crf_loss(emissions, tags, *rest, variant=variant)
    with pytest.raises(ValueError, match=r"^lengths must lie"):
        gpukit.crf_decode(emissions, *rest, lengths=[4] * 6, variant=variant)
    tags, lengths = (gpukit.to_device(np.int32(a)) for a in (tags, [3, 3, -1, 2**31 - 1, 3, 3]))
    found = everything(gpukit, [emissions, tags, *rest], lengths=lengths, variant=variant)
    loss, demissions, *_, path, scores = (array.get() for array in found)
    assert np.isnan(loss[:5]).all() and loss[5] == pytest.approx(expected[5])
    assert np.isnan(demissions[:, :4]).all() and np.isfinite(demissions[:, 5]).all()
    assert np.isnan(scores[2:5]).all() and (path[:, 2:5] == -1).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_batch_first_device_arrays(variant):
    emissions, tags, transitions, *_ = problem(3, 4, 5)
    flipped = [gpukit.to_device(a.T).transpose() for a in (emissions, np.int32(tags), transitions)]
    pairs = zip(
        everything(gpukit, flipped, variant=variant),
        everything(reference, [emissions, tags, transitions]),
        strict=True,
    )
    for got, want in pairs:
        np.testing.assert_allclose(got.get(), want, atol=1e-5)


def test_launches_do_not_grow_with_length_nor_memory_with_the_square_of_the_tags():
    def watched(time, variant="tuned"):
        emissions, tags, *rest = problem(time, 4, 46)
        arguments = [gpukit.to_device(a) for a in (emissions, np.int32(tags), *rest)]
        with watching() as watch:
            everything(gpukit, arguments, variant=variant)
        return watch

    short, long = watched(2), watched(12)
    assert len(short.launches) == len(long.launches) == 5
    assert len(watched(12, "per_step").launches) == 3 * 12 + 2
    partials = min(11, 4 * current().limits.multiprocessors) * 46 * 46 * 4
    assert long.peak - partials < 7 * 12 * 4 * 46 * 4


def test_no_transfers_raises_at_the_line_that_copies():
    emissions, tags, transitions, *_ = problem(3, 4, 5)
    there = [gpukit.to_device(a) for a in (emissions, np.int32(tags), transitions)]
    with gpukit.no_transfers():
        loss = everything(gpukit, there)[0]
        for copies in [
            lambda: gpukit.crf_loss(*there, variant="host"),
            lambda: gpukit.crf_loss(*there, lengths=[1] * 4),
            lambda: gpukit.softmax(emissions),
            lambda: there[0].set(emissions),
            lambda: loss.get(),
        ]:
            with pytest.raises(gpukit.TransferError, match="bytes") as caught:
                copies()
            assert "<lambda>" in [entry.name for entry in caught.traceback]
    assert loss.get().shape == (4,)


def test_bad_arguments_are_named():
    arguments = problem(3, 2, 5)
    for n, name in enumerate(["emissions", "tags", "transitions", "start", "end"]):
        for spoiled, error in [
            (arguments[n][None], ValueError),
            (arguments[n].astype("float16"), TypeError),
        ]:
            with pytest.raises(error, match=f"^{name} "):
                gpukit.crf_loss(*arguments[:n], spoiled, *arguments[n + 1 :])
    with pytest.raises(ValueError, match="1 to 1024 tags"):
        gpukit.crf_decode(np.zeros((1, 1, 1025)), np.zeros((1025, 1025)))
    with pytest.raises(ValueError, match=r"^dloss "):
        gpukit.crf_backward(gpukit.crf_loss(*arguments).state, np.ones(3, "float32"))


@pytest.mark.paths
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
def test_any_integers_on_the_device(dtype):
    emissions, transitions = gpukit.random((3, 4, 5)), gpukit.random((5, 5))
    tags, lengths = np.ones((3, 4), dtype), np.array([3, 2, 3, 3], dtype)
    expected = reference.crf_loss(
        emissions.get(), np.int32(tags), transitions.get(), lengths=lengths
    )
    tags[0, 2] = lengths[3] = min(2**32 + 1, np.iinfo(dtype).max)  # which would wrap round to 1
    on_device = gpukit.to_device(tags.T).transpose(), gpukit.to_device(lengths)
    loss = gpukit.crf_loss(emissions, on_device[0], transitions, lengths=on_device[1]).loss.get()
    np.testing.assert_allclose(loss, [*expected.loss[:2], np.nan, np.nan], rtol=1e-5)


@pytest.mark.parametrize("variant", ["tuned", "per_step"])
@pytest.mark.parametrize(
    ("cluster", "count", "dtype", "shared_bytes"),
    [(2, 21, "float32", 0), (16, 50, "float64", 2**15), (4, 131, "float32", 2**15)],
)
@pytest.mark.paths
def test_a_cluster_shares_the_transitions(
    monkeypatch, variant, cluster, count, dtype, shared_bytes
):
    if cluster > current().limits.cluster:
        pytest.skip("this GPU has no such cluster")
    limits = current().limits._replace(threads=64, shared_bytes=shared_bytes)
    chosen = arrange(count, 4, np.dtype(dtype).itemsize, cluster, limits)
    assert (chosen.on_chip, chosen.shared_bytes > 0) == (count > 21, count == 131)
    monkeypatch.setattr("gpukit.ops.crf.plan", lambda *_: chosen)
    check(problem(5, 4, count, dtype), variant, lengths=[5, 0, 1, 4])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "count"), [(3, 150), (200, 250), (9, 611), (2, 1024)])
def test_many_tags(batch, count):
    check(problem(4, batch, count), slack=2)


def launch_every_kernel():
    for dtype, count in [("float32", 46), ("float32", 1000), ("float64", 1024)]:
        scores, matrix = gpukit.empty((2, 3, count), dtype), gpukit.empty((count, count), dtype)
        gpukit.crf_decode(scores, matrix)
        gpukit.crf_backward(gpukit.crf_loss(scores, gpukit.empty((2, 3), "int64"), matrix).state)
