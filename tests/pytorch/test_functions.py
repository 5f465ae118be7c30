import pytest

from gpukit import digests
from gpukit.device.kernel import Builtin
from tests.pytorch.helpers import DEVICE, leaves, ours, torch


@pytest.mark.parametrize(
    ("name", "shapes", "call"),
    [
        ("softmax", [(3, 4, 2)], lambda f, x: f(x, 1)),
        ("log_softmax", [(3, 4)], lambda f, x: f(x.T, dim=0)),
        ("layer_norm", [(2, 3, 4), (3, 4), (3, 4)], lambda f, x, w, b: f(x, (3, 4), w, b)),
        ("layer_norm", [(2, 4)], lambda f, x: f(x, [4])),
    ],
)
def test_values_are_pytorchs_and_gradcheck_passes(name, shapes, call):
    inputs, function = leaves(*shapes), getattr(ours, name)
    torch.testing.assert_close(
        call(function, *inputs), call(getattr(torch.nn.functional, name), *inputs)
    )
    assert torch.autograd.gradcheck(lambda *tensors: call(function, *tensors), inputs)


def test_maxout():
    (x,) = leaves((4, 5, 3))
    assert ours.maxout(x)[1].tolist() == x.argmax(-1).tolist()
    assert torch.autograd.gradcheck(lambda x: ours.maxout(x)[0], [x])


def test_lstm():
    inputs = leaves((3, 2, 2), (12, 2), (12, 3), (12,), (2, 3), (2, 3))
    assert torch.autograd.gradcheck(lambda *t: ours.lstm(*t, lengths=[3, 1], reverse=True), inputs)
    y = ours.lstm(*inputs[:4])[0]
    with torch.no_grad():
        inputs[2] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_an_lstm_is_not_replayed_once_its_kernel_is_edited(monkeypatch):
    from gpukit.torch import rnn

    inputs = leaves((2, 1, 5), (4, 5), (4, 1), (4,))
    noted, note, digest = [], rnn._Needs, digests.of_file
    monkeypatch.setattr(rnn, "_Needs", lambda *each: noted.append(1) or note(*each))
    monkeypatch.setattr(Builtin, "edit_check_interval", 0)
    for _ in range(3):
        ours.lstm(*inputs)
    assert len(noted) == 1
    monkeypatch.setattr(digests, "of_file", lambda p: digest(p) + "edit" * (p.name == "cell.cuh"))
    ours.lstm(*inputs)
    assert len(noted) == 2


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("on_the_host", [False, True])
def test_the_crf_takes_pytorch_crfs_checkpoint_and_gives_its_results(
    monkeypatch, on_the_host, batch_first, reduction
):
    if on_the_host:
        monkeypatch.setenv("GPUKIT_DEVICE", "cuda")
    device = "cpu" if on_the_host else DEVICE
    peer = pytest.importorskip("torchcrf").CRF(4, batch_first).to(device)
    crf = ours.CRF(4, batch_first=batch_first).to(device)
    crf.load_state_dict(peer.state_dict())
    mask = torch.arange(5)[:, None] < torch.tensor([5, 1, 3])
    given = [torch.randn(5, 3, 4), torch.randint(4, (5, 3)), mask]
    emissions, tags, mask = (t.transpose(0, int(batch_first)).to(device) for t in given)
    emissions.requires_grad_()
    for masks in ([mask], []):
        results = []
        for module in (crf, peer):
            found = module(emissions, tags, *masks, reduction=reduction)
            results.append(
                [found, *torch.autograd.grad(found.sum(), [emissions, *module.parameters()])]
            )
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert crf.decode(emissions, *masks) == peer.decode(emissions, *masks)
    assert repr(crf) == repr(peer)


def test_the_crfs_gradcheck_and_its_refusals():
    crf, (emissions,) = ours.CRF(3).to(DEVICE).double(), leaves((4, 2, 3))
    tags = torch.randint(3, (4, 2), device=DEVICE)
    assert torch.autograd.gradcheck(lambda scores: crf(scores, tags, reduction="none"), [emissions])
    holed = torch.tensor([[1, 1], [0, 1], [1, 1], [0, 0]], device=DEVICE)
    for call, words in [
        (lambda: crf(emissions, tags, holed), "stay off"),
        (lambda: crf(emissions, tags, 0 * holed), "first step"),
        (lambda: crf(emissions, tags[1:]), "tags must have shape"),
        (lambda: crf(emissions[..., 1:], tags), "emissions"),
        (lambda: crf(emissions, tags, reduction="max"), "reduction"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_cpu_tensors_are_not_copied_quietly(monkeypatch):
    monkeypatch.setenv("GPUKIT_DEVICE", "cuda")
    with pytest.raises(ValueError, match="on the GPU"):
        ours.softmax(torch.ones(3))


@pytest.mark.gpu
def test_it_runs_on_pytorchs_stream_so_that_a_graph_captures_it():
    x, graph = torch.zeros(4, 8, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    ours.softmax(x)
    with torch.cuda.graph(graph):
        y = ours.softmax(x + 1)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, (x + 1).softmax(-1))


FUNCTIONS = {
    "softmax": lambda f, x, w: f.softmax(x * w, 0),
    "layer_norm": lambda f, x, w: f.layer_norm(x, (4,), w),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("way", ["traced", "pre_dispatch", "negated", "vmap", "grad", "per sample"])
def test_tracers_transforms_and_lazy_tensors_get_pytorchs_values(name, way):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other, w = (each.detach() for each in leaves((3, 4), (5, 3, 4), (4,)))

    def results(library):
        def f(x, w):
            return FUNCTIONS[name](library, x, w)

        gradients = torch.func.grad(lambda x, w: f(x, w).square().sum(), (0, 1))
        if way in ("traced", "pre_dispatch"):
            return make_fx(f, pre_dispatch=way == "pre_dispatch")(x, w)(other[0], w)
        if way == "negated":
            lazy = torch.complex(x, x).conj().imag, x._neg_view()
            return [(library.softmax(each, 1), f(each, w._neg_view())) for each in lazy]
        if way == "vmap":
            return torch.vmap(f, (1, None))(other, w), torch.vmap(f, (None, 0))(x, other[0])
        return gradients(x, w) if way == "grad" else torch.vmap(gradients, (0, None))(other, w)

    torch.testing.assert_close(results(ours), results(torch.nn.functional))


def test_halves_may_have_weights_in_float32():
    x, w, b = (each.detach().float() for each in leaves((3, 64), (64,), (64,)))
    expected = torch.nn.functional.layer_norm(x.bfloat16().float(), (64,), w, b).bfloat16()
    torch.testing.assert_close(ours.layer_norm(x.bfloat16(), (64,), w, b), expected)
