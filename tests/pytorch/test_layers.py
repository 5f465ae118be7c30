"""The layers against PyTorch's own, and under the tools of a training script."""

import copy
import gc
import weakref

import pytest

from tests.pytorch.helpers import DEVICE, leaves, ours, torch

rnn = torch.nn.utils.rnn


def pair(name, *arguments, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*arguments, device=DEVICE, dtype=torch.float64, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    mine = getattr(ours, name)(*arguments, **options).to(DEVICE).double()
    mine.load_state_dict(theirs.state_dict())
    assert repr(mine) == repr(theirs)
    return mine, theirs


def flat(result):
    if isinstance(result, rnn.PackedSequence):
        return [result.data]
    return [result] if torch.is_tensor(result) else [t for each in result for t in flat(each)]


def with_gradients(run, inputs):
    outputs = [each for each in flat(run()) if each.requires_grad]
    loss = sum(
        each.float().sin().sum() if each.itemsize < 4 else each.sin().sum() for each in outputs
    )
    return [*outputs, *torch.autograd.grad(loss, inputs)]


def assert_same(layers, call, inputs):
    found = [with_gradients(lambda m=m: call(m), [*inputs, *m.parameters()]) for m in layers]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"elementwise_affine": False, "eps": 1.0}]
)
@pytest.mark.parametrize("shape", [(5, 3, 4), (0, 3, 4), (3, 4)])
def test_layer_norm(options, shape):
    (x,) = leaves(shape[::-1])
    turned = tuple(reversed(range(len(shape))))
    assert_same(pair("LayerNorm", (3, 4), **options), lambda m: m(x.permute(turned)), [x])


@pytest.mark.parametrize("given", ["batch", "state", "one sequence", "packed", "sorted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"num_layers": 3, "bias": False, "dropout": 1.0},
    ],
)
def test_lstm(given, options):
    layers, first = pair("LSTM", 3, 4, **options), options.get("batch_first", False)
    count = options.get("num_layers", 1) * (1 + options.get("bidirectional", False))
    x, h, c = leaves((2, 5, 3) if first else (5, 2, 3), (count, 2, 4), (count, 2, 4))
    calls = {
        "batch": lambda m: m(x),
        "state": lambda m: m(x, (h, c))[1][1],
        "one sequence": lambda m: m(x[0], (h[:, 0].contiguous(), c[:, 0].contiguous())),
        "packed": lambda m: m(rnn.pack_padded_sequence(x, [2, 4], first, False), (h, c)),
        "sorted": lambda m: m(rnn.pack_padded_sequence(x, [5, 1], first)),
    }
    assert_same(layers, calls[given], [x] if given in ("batch", "sorted") else [x, h, c])


@pytest.mark.parametrize(
    ("batch", "hidden"),
    [(2, 4), *(pytest.param(*sizes, marks=pytest.mark.gpu) for sizes in [(3, 520), (300, 520)])],
)
def test_a_loop_that_comes_round_to_the_same_addresses_sees_its_new_values(batch, hidden):
    layers = pair("LSTM", 3, hidden, bidirectional=True)
    (x,) = leaves((3, batch, 3))
    for _ in range(6):
        assert_same(layers, lambda layer: layer(x), [x])
        with torch.no_grad():
            for each in (x, *layers[0].parameters(), *layers[1].parameters()):
                each.mul_(-0.9)


def test_the_lstm_starts_as_pytorchs_and_refuses_what_it_lacks():
    made = []
    for kind in (torch.nn.LSTM, ours.LSTM):
        torch.manual_seed(1)
        made.append(copy.deepcopy(kind(3, 4, 2, dropout=0.5)).to(DEVICE).eval())
    x = torch.randn(5, 2, 3, device=DEVICE)
    torch.testing.assert_close(made[1](x), made[0](x), atol=2e-3, rtol=0)  # cuDNN uses TF32
    made[1].reset_parameters()
    with pytest.raises(NotImplementedError, match="proj_size"):
        ours.LSTM(3, 4, proj_size=2)
    for arguments, words in [((x[..., 1:],), "last of 3"), ((x, (x, x)), r"shape \(2, 2, 4\)")]:
        with pytest.raises(ValueError, match=words):
            made[1](*arguments)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = ours.LSTM(3, 4, bidirectional=True), ours.LayerNorm(8)
        self.crf, self.linear = ours.CRF(4), torch.nn.Linear(8, 8)

    def forward(self, x, tags, mask):
        hidden = self.linear(self.norm(self.lstm(x)[0]))
        scores = ours.maxout(hidden.unflatten(2, (4, 2)))[0]
        return self.crf(ours.log_softmax(scores) + ours.softmax(scores, 0), tags, mask)


@pytest.fixture
def model():
    torch.manual_seed(0)
    mask = torch.arange(5)[:, None] < torch.tensor([5, 2])
    inputs = [each.to(DEVICE) for each in (torch.randn(5, 2, 3), torch.randint(4, (5, 2)), mask)]
    return Model().to(DEVICE), inputs


@pytest.mark.parametrize("mixed", [False, True])
def test_compiled_whole(model, mixed):
    (module, inputs), backend = model, "inductor" if DEVICE == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled, parameters = (
        torch.compile(module, fullgraph=True, backend=backend),
        [*module.parameters()],
    )
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
        for time in (5, 3):  # the second makes its shapes dynamic
            some = [each[:time] for each in inputs]
            found = [with_gradients(lambda m=m: m(*some), parameters) for m in (compiled, module)]  # noqa: B023
            torch.testing.assert_close(*found, atol=0.1 if mixed else 1e-4, rtol=0.1 * mixed)
        assert compiled(*some[:2], ~some[2]).isnan()


@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.float64])
def test_autocast_gives_pytorchs_dtypes(given):
    x, functional = torch.randn(5, 2, 4, device=DEVICE).to(given), torch.nn.functional
    weights = torch.float64 if given == torch.float64 else torch.float32
    with torch.autocast(DEVICE, torch.float16):
        for name in ("softmax", "log_softmax"):
            assert getattr(ours, name)(x, 1).dtype == getattr(functional, name)(x, 1).dtype
        mine, theirs = (each.to(weights) for each in pair("LayerNorm", 4))
        torch.testing.assert_close(mine(x), theirs(x), atol=1e-2, rtol=0)
        lstm = ours.LSTM(4, 4, device=DEVICE, dtype=weights)
        y, (h, c) = lstm(x)
    y.sum().backward()
    assert {y.dtype, h.dtype, c.dtype} == {given if given == torch.float64 else torch.float16}
    assert lstm.weight_hh_l0.grad.dtype == weights


def test_opcheck():
    x, w, ih, hh, bias, h, matrix = leaves((3, 2, 4), 4, (8, 4), (8, 2), 8, (2, 2), (4, 4))
    lengths = torch.tensor([3, 1], dtype=torch.int32, device=DEVICE)
    crf = (x, matrix, w, w, torch.ones(3, 2, dtype=torch.int32, device=DEVICE), lengths)
    on_cpu = [each.detach().cpu().requires_grad_(each.requires_grad) for each in crf]
    turned = x.detach().transpose(0, 1).requires_grad_()
    for name, arguments in {
        "softmax": (turned, [0, 2], True),
        "maxout": (turned,),
        "layer_norm": (turned, w, None, 1, 1e-5),
        "lstm": (x, ih, hh, bias, h, None, lengths, True),
        "crf_loss": crf,
        "cpu_crf_loss": tuple(on_cpu),
    }.items():
        torch.library.opcheck(getattr(torch.ops.gpukit, name).default, arguments)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "lstm", "h0", "crf", "maxout"])
def test_a_second_derivative_raises(name):
    x, ih, hh, bias, h = leaves((3, 2, 4), (8, 4), (8, 2), 8, (2, 2))
    tags, fixed = torch.ones(3, 2, device=DEVICE).long(), [t.detach() for t in (x, ih, hh, bias)]
    y, leaf = {
        "softmax": lambda: (ours.softmax(x), x),
        "layer_norm": lambda: (ours.layer_norm(x, 4), x),
        "lstm": lambda: (ours.lstm(x, ih, hh, bias)[0], x),
        "h0": lambda: (ours.lstm(*fixed, h)[0], h),
        "crf": lambda: (ours.CRF(4).to(DEVICE).requires_grad_(False)(x, tags), x),
        "maxout": lambda: (ours.maxout(x)[0] ** 2, x),
    }[name]()
    (gradient,) = torch.autograd.grad(y, leaf, torch.randn_like(y), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (y.sum() + gradient.square().sum()).backward()


def test_the_state_is_saved_as_tensors_and_goes_with_backward(model):
    (module, inputs), saved = model, []

    def note(tensor):
        saved.append(weakref.ref(held := tensor.detach()))
        return held

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = module(*inputs)
    assert (5, 2, 16) in [each().shape for each in saved]  # the gates
    expected = torch.autograd.grad(loss, module.parameters())
    gc.collect()
    assert not any(each() is not None for each in saved)
    again = torch.utils.checkpoint.checkpoint(module, *inputs, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(again, module.parameters()), expected)


@pytest.mark.parametrize("emulated", [True, False])
@pytest.mark.parametrize("score", [float("-inf"), float("nan"), float("inf")])
def test_a_path_has_its_length_whatever_the_scores(monkeypatch, score, emulated):
    device = DEVICE if emulated else "cpu"
    if not emulated:
        monkeypatch.setenv("GPUKIT_DEVICE", "cuda")
    crf, emissions = ours.CRF(3).to(device), torch.full((4, 2, 3), score, device=device)
    mask = (torch.arange(4)[:, None] < torch.tensor([4, 2])).to(device)
    paths = crf.decode(emissions, mask) + crf.decode(emissions)
    assert [len(path) for path in paths] == [4, 2, 4, 4] and {*sum(paths, [])} <= {0, 1, 2}  # noqa: RUF017


@pytest.mark.gpu
def test_a_training_step_inside_a_cuda_graph(model):
    (module, inputs), graph, side = model, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.autograd.grad(module(*inputs), module.parameters())
    with torch.cuda.graph(graph):
        found = torch.autograd.grad(module(*inputs), module.parameters())
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(found, torch.autograd.grad(module(*inputs), module.parameters()))


@pytest.mark.parametrize("bias", [True, False])
def test_all_weights(bias):
    mine, theirs = pair("LSTM", 3, 4, num_layers=2, bidirectional=True, bias=bias)
    torch.testing.assert_close(mine.all_weights, theirs.all_weights)


@pytest.mark.parametrize("layer", ["LSTM", "CRF"])
@pytest.mark.parametrize("transform", ["vmap", "grad"])
def test_the_lstm_and_the_crf_under_torch_func(layer, transform):
    mine = ours.LSTM(3, 3) if layer == "LSTM" else ours.CRF(3)
    mine.to(DEVICE).double()
    tags = torch.zeros(4, 2, dtype=torch.long, device=DEVICE)
    (x,) = leaves((5, 4, 2, 3))

    def loss(x):
        return mine(x)[0].square().sum() if layer == "LSTM" else mine(x, tags)

    if transform == "vmap":
        torch.testing.assert_close(torch.vmap(loss)(x), torch.stack([loss(each) for each in x]))
    else:
        (expected,) = torch.autograd.grad(loss(x[0]), x)
        torch.testing.assert_close(torch.func.grad(loss)(x[0].detach()), expected[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", ["LayerNorm", "LSTM", "softmax"])
def test_torchscript_is_refused_in_favour_of_export(layer):
    class Softmax(torch.nn.Module):
        def forward(self, x):
            return ours.softmax(x)

    made = {"LayerNorm": lambda: ours.LayerNorm(8), "LSTM": lambda: ours.LSTM(8, 8)}
    model, x = made.get(layer, Softmax)().to(DEVICE), torch.randn(3, 2, 8, device=DEVICE)
    for convert in (lambda: torch.jit.trace(model, x), lambda: torch.jit.script(model)):
        with pytest.raises(RuntimeError, match=r"use torch\.export"):
            convert()
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
