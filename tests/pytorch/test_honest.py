"""Honest PyTorch code gets its answer: a seeded part of benchmarks/honest.py, and hard inputs."""

import dataclasses
import functools
import itertools
import random
import sys
from types import SimpleNamespace

import pytest

import gpukit
from gpukit.errors import UsageError
from gpukit.measure.race import verify
from tests.pytorch.helpers import DEVICE, torch

honest = pytest.importorskip("honest")
everyday_races = pytest.importorskip("everyday_races")
nn, F = torch.nn, torch.nn.functional
FORMS = pytest.mark.parametrize("with_args", [True, False], ids=["args", "closure"])


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def results(with_args, args, **works):
    if not with_args:
        works, args = {name: functools.partial(f, *args) for name, f in works.items()}, ()
    race, _ = verify(gpukit.Trial(works, next(iter(works)), args=args))
    print(race)
    return [race[name].result for name in works]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", everyday_races.ON_THE_CPU)
def test_an_everyday_race_is_right_and_its_fault_is_not(name):
    *works, args = everyday_races.RACES[name](DEVICE)
    named = dict(zip("abc", works, strict=True))
    reference, rival, faulty = results(True, args, **named)
    assert (reference, rival) == ("right", "right") and faulty in ("wrong", "unchecked")
    assert {*results(False, args, a=works[0], b=works[1])} <= {"right", "unchecked"}


@pytest.mark.parametrize("seed", range(4))
def test_pytorchs_tables_are_not_wrong_against_themselves(seed):
    pytest.importorskip("expecttest")
    from pytorch_tables import entries

    # The host's free memory cannot be poisoned, so there `empty` really gives other values.
    defined = [each for each in entries() if "empty" not in each[0]]
    found = {
        (name, backward, form): honest.table_entry(make, backward, form, timed=False)
        for name, make in random.Random(seed).sample(defined, 15)
        for backward in (False, True)
        for form in honest.FORMS
        if not (form == "twin" and name in honest.TRULY_DIFFERENT)
    }
    raced = {key: outcome for key, outcome in found.items() if outcome}
    assert {key: each for key, each in raced.items() if each[0] in ("wrong", "failed")} == {}
    assert sum(result == "right" for result, _ in raced.values()) > 0.6 * len(raced) > 20


@dataclasses.dataclass(slots=True)
class Output:
    y: object
    mask: object = None
    mode: str = "fast"


class Cache:
    def __init__(self, *keys):
        self.layers = [SimpleNamespace(keys=each) for each in keys]


HOLDERS = {
    "with None": lambda y: (y, None),
    "a dataclass": Output,
    "a cache": lambda y: (y.sum(), Cache(y + 1, y)),
    "uneven lists": lambda y: [row[: n + 1].tolist() for n, row in enumerate(y)],
    "uneven tensors": lambda y: [row[: n + 1] for n, row in enumerate(y)],
    "sparse": lambda y: y.relu().to_sparse(),
    "compressed": lambda y: y.relu().to_sparse_csr(),
    "jagged": lambda y: torch.nested.nested_tensor([y[:3], y[3:]], layout=torch.jagged),
    "bfloat16 on the host": lambda y: y.bfloat16().cpu(),
    "fp8": lambda y: y.to(torch.float8_e4m3fn),
    "fp8 on the host": lambda y: y.to(torch.float8_e5m2).cpu(),
    "a number": lambda y: y.abs().sum().item(),
}


@FORMS
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_is_compared_part_by_part_whatever_holds_it(holder, with_args):
    hold = HOLDERS[holder]
    works = {"a": lambda x: hold(2 * x), "b": lambda x: hold(x + x), "c": lambda x: hold(3 * x)}
    assert results(with_args, (randn(8, 16),), **works) == ["right", "right", "wrong"]


@FORMS
def test_views_and_inputs_that_are_passed_on(with_args):
    for work in (lambda x: x.transpose(0, 1), lambda x: (F.layer_norm(x, (16,)), x)):
        assert results(with_args, (randn(8, 16),), a=work, b=work) == ["right", "right"]


@FORMS
def test_the_same_random_numbers_are_right_and_others_are_not_wrong(with_args):
    works = {
        "a": lambda x: F.dropout(x, 0.5),
        "b": lambda x: F.dropout(x, 0.5),
        "c": lambda x: 2 * x * (torch.rand(x.shape[::-1], device=DEVICE).T < 0.5),
    }
    assert results(with_args, (randn(8, 16),), **works) == ["right", "right", "unchecked"]


@FORMS
def test_a_gradient_that_accumulates_and_a_sum_through_item(with_args):
    def gradient(x, dy):
        x.sin().backward(dy)
        return x.grad

    x = randn(4096, requires_grad=True)
    x.grad = torch.ones_like(x)
    assert results(with_args, (x, randn(4096)), a=gradient, b=gradient) == ["right", "right"]
    sums = {"a": lambda x: x.exp().sum().item(), "b": lambda x: x.exp().cumsum(0)[-1].item()}
    assert results(with_args, (x.detach(),), **sums) == ["right", "right"]


def test_graphs_that_were_made_in_the_set_up():
    x, dy = randn(8, 64, requires_grad=True), randn(8, 64)
    fused = F.layer_norm(x, (64,))
    composed = (x - x.mean(1, True)) * (x.var(1, False, keepdim=True) + 1e-5).rsqrt()
    works = {
        "a": lambda dy: torch.autograd.grad(fused, x, dy, retain_graph=True),
        "b": lambda dy: torch.autograd.grad(composed, x, dy, retain_graph=True),
    }
    for with_args in (True, False):
        assert results(with_args, (dy,), **works) == ["right", "right"]
    with pytest.raises(UsageError, match="`y` was computed from `x`"):
        results(True, (fused, x), a=lambda y, x: y)


@FORMS
def test_a_scale_beside_fp8_values_is_held_to_its_own_precision(with_args):
    def quantised(x, off=1):
        scale = x.abs().max() / 448
        return (x / scale).to(torch.float8_e4m3fn), scale * off

    works = {"a": quantised, "b": functools.partial(quantised, off=1.07)}
    assert results(with_args, (randn(64, 64),), **works) == ["right", "wrong"]


@FORMS
def test_indices_among_ties_are_right_and_other_indices_are_wrong(with_args):
    works = {
        "a": lambda x: x.argsort(dim=1, descending=True, stable=True)[:, :8],
        "b": lambda x: x.argsort(dim=1, stable=True).flip(1)[:, :8],
        "c": lambda x: x.argsort(dim=1, descending=True, stable=True)[:, 8:16],
    }
    assert results(with_args, (randn(16, 64).round(),), **works) == ["right", "right", "wrong"]


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "LBFGS"])
def test_a_step_that_is_skipped_is_wrong_however_small_it_is(optimizer):
    def step(model, optimizer, x, update=True):
        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return optimizer.step(closure) if update else closure()

    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 4)).to(DEVICE)
    args = model, getattr(torch.optim, optimizer)(model.parameters(), lr=1e-4), randn(32, 16)
    works = {"a": step, "b": step, "c": functools.partial(step, update=False)}
    assert results(True, args, **works) == ["right", "right", "wrong"]


def test_gradients_of_attention_with_a_few_small_rows_missing():
    def gradients(backend, q, k, v, dy, fault=lambda *_: None):
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        fault(*(found := torch.autograd.grad(y, (q, k, v), dy)))
        return found

    args = [randn(1, 4, 512, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)]
    math, flash = (functools.partial(gradients, name) for name in ("MATH", "FLASH_ATTENTION"))
    faults = {
        "rows": lambda dq, dk, dv: dk[..., -4:, :].zero_(),
        "scale": lambda dq, dk, dv: dq.mul_(1.03),
        "column": lambda dq, dk, dv: dv[..., -1].zero_(),
    }
    for reference, rival in ((math, flash), (flash, math)):
        faulty = {name: functools.partial(rival, fault=each) for name, each in faults.items()}
        _, honest_rival, *rest = results(True, args, a=reference, b=rival, **faulty)
        assert honest_rival == "right" and "right" not in rest
        assert results(False, args, a=reference, b=rival)[1] != "wrong"


def test_rounding_in_a_narrower_type_needs_args_or_a_tolerance():
    def product(a, b, narrow=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow):
            return (a @ b).to(a.dtype)

    args, narrow = (randn(64, 256), randn(256, 64)), functools.partial(product, narrow=True)
    assert results(True, args, a=product, b=narrow) == ["right", "right"]
    assert results(False, args, a=product, b=narrow) == ["right", "unchecked"]
    trial = gpukit.Trial({"a": product, "b": narrow}, gpukit.matches("a", rtol=1e-4), args=args)
    assert verify(trial)[0]["b"].result == "wrong"


def test_a_rival_may_have_its_own_module_among_the_arguments():
    def run(model, x):
        model(x).square().sum().backward()

    make = lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(DEVICE)  # noqa: E731
    models = [make() for _ in range(3)]
    models[1].load_state_dict(models[0].state_dict())
    works = {name: lambda ms, x, n=n: run(ms[n], x) for n, name in enumerate("abc")}
    assert results(True, (models, randn(16, 8)), **works) == ["right", "right", "wrong"]


def test_a_rival_that_changes_the_module_is_wrong_if_the_reference_does_not():
    def meddles(model, x):
        y = model(x)
        model.bias.data += 1
        return y

    args = nn.Linear(8, 8).to(DEVICE), randn(4, 8)
    assert results(True, args, a=lambda model, x: model(x), b=meddles) == ["right", "wrong"]


def test_a_bias_before_a_norm_has_a_gradient_of_noise_alone():
    def gradients(layout, narrow, net, optimizer, x):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow):
            loss = net(x.contiguous(memory_format=layout)).square().mean()
        loss.backward()
        found = [each.grad.clone() for each in net.parameters()]
        optimizer.step()
        return found

    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
    net = nn.Sequential(*layers).to(DEVICE)
    args = net, torch.optim.Adam(net.parameters()), randn(8, 3, 16, 16)
    for narrow in (True, False):
        works = {
            "a": functools.partial(gradients, torch.contiguous_format, narrow),
            "b": functools.partial(gradients, torch.channels_last, True),
        }
        assert results(True, args, **works) == ["right", "right"]
        assert results(False, args, **works)[1] in ("right", "unchecked")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_function_that_ran_eagerly_is_said_to_have():
    def inner(x):
        return x.sin() + 1

    def ran_eagerly(n):
        works = {
            "eager": inner,
            "compiled": compiled,
            "in part": lambda x: 0 * other(x) + compiled(x),
        }
        race, _ = verify(gpukit.Trial(works, "eager", args=(randn(n),)))
        assert {race[name].result for name in works} == {"right"}
        return [name for name in works if "ran it eagerly" in str(race[name])]

    compiled, other = (
        torch.compile(each, backend="eager", dynamic=False) for each in (inner, lambda x: x.sum())
    )
    with torch._dynamo.config.patch(cache_size_limit=2):
        assert ran_eagerly(4) == []
        compiled(randn(5)), compiled(randn(6))  # It has given up before the race.
        assert ran_eagerly(7) == ["compiled", "in part"] and ran_eagerly(4) == []
    with torch.compiler.set_stance("force_eager"):
        assert ran_eagerly(4) == ["compiled", "in part"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_ran_compiled_is_not_said_to_have_run_eagerly_and_no_profile_hook_is_set():
    def broken(model, x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.sin()

    def watched(model, x):
        hooks.append(sys.getprofile())
        return compiled(model, x)

    def with_a_new_graph(model, x):  # Each call is compiled again, until Dynamo would give up.
        return scaled(model(x), next(numbers)).sin()

    hooks, numbers = [], map(str, itertools.count())
    compiled = torch.compile(broken, backend="eager")
    scaled = torch.compile(lambda y, text: y * bool(text), backend="eager")
    works = {"eager": broken, "compiled": watched, "again": with_a_new_graph}
    with torch._dynamo.config.patch(cache_size_limit=100):
        race, _ = verify(gpukit.Trial(works, "eager", args=(nn.Linear(4, 4).to(DEVICE), randn(4))))
    assert [race[name].ran_eagerly for name in works] == [False] * 3
    assert set(hooks) == {sys.getprofile()}
    assert torch._dynamo.eval_frame.set_guard_complete_hook(None) is None
