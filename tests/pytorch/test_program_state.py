"""State beside dense weights: sparse tensors, counters, hooks, slots, iterators and modes."""

import collections
import dataclasses
import functools
import types

import pytest

import gpukit
from gpukit.errors import UsageError
from gpukit.measure.race import verify
from tests.measure.conftest import clock  # noqa: F401
from tests.pytorch.helpers import DEVICE, torch

nn = torch.nn
FORMS = pytest.mark.parametrize("with_args", [True, False], ids=["args", "closure"])


def results(args=(), with_args=True, inputs=(), **works):
    if not with_args:
        works, args = {name: functools.partial(f, *args) for name, f in works.items()}, ()
    race, _ = verify(gpukit.Trial(works, "a", args=args, inputs=inputs))
    print(race)
    return [race[name].result for name in works]


def step(model, optimizer, x, update=True):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    if update:
        optimizer.step()
    return loss.detach()


def training():
    torch.manual_seed(0)
    model = nn.Linear(6, 3).to(DEVICE)
    return model, torch.optim.Adam(model.parameters()), torch.randn(5, 6, device=DEVICE)


@FORMS
def test_sparse_gradients_and_momentum_are_put_back(with_args):
    def accumulate(model, optimizer, x, times=1):
        (times * model(x).square().sum()).backward()
        optimizer.step()

    def run(races):
        torch.manual_seed(0)
        model = nn.Embedding(10, 4, sparse=True).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        args = model, optimizer, torch.tensor([1, 2, 7], device=DEVICE)
        accumulate(*args)
        if races:
            works = {"a": accumulate, "b": accumulate, "c": functools.partial(accumulate, times=2)}
            *honest, faulty = results(args, with_args, **works)
            assert (honest == ["right", "right"] and faulty != "right") or not with_args
        accumulate(*args)
        return model.weight.tolist()

    assert run(races=True) == run(races=False)


class Trainer:
    def __init__(self):
        self.model, self.optimizer, self.x = training()
        self.steps, self.losses = 0, []

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = self.steps / 100
        self.losses.append(step(self.model, self.optimizer, self.x).item())
        return self.losses[-1]


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_object_goes_back_with_the_module_that_it_holds(is_declared):
    raced, other = Trainer(), Trainer()
    raced.step(), other.step()
    assert results(inputs=[raced] * is_declared, a=raced.step, b=raced.step) == ["right", "right"]
    for _ in range(3):
        raced.step(), other.step()
    assert raced.losses == other.losses and raced.steps == 4


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_position_goes_back_with_its_cache(is_declared):
    cache = types.SimpleNamespace(keys=torch.zeros(999, 4, device=DEVICE), position=2)
    x = torch.randn(4, device=DEVICE)

    def decode():
        cache.keys[cache.position] = x
        cache.position += 1
        return cache.keys[: cache.position] @ x

    found = results(inputs=[cache] * is_declared, a=decode, b=decode)
    assert found == 2 * ["right" if is_declared else "unchecked"]
    assert cache.position == 2 and not cache.keys.any()


@pytest.mark.parametrize("every", [2, 3, 4, 8, 16])
def test_gradient_accumulation_is_right_and_its_count_goes_back(clock, every):  # noqa: F811
    (model, optimizer, x), count, log = training(), {"calls": 1}, []

    def accumulate():
        count["calls"] += 1
        log.append("called")
        (loss := model(x).square().mean()).backward()
        if count["calls"] % every == 0:
            optimizer.step(), optimizer.zero_grad()
        return loss.detach()

    before = model.weight.tolist()
    race = gpukit.race({"a": accumulate, "b": accumulate}, check="a", budget=0)
    assert race["a"].result == race["b"].result == "right", race
    assert count == {"calls": 1} and model.weight.tolist() == before and log


@FORMS
def test_what_a_hook_collects_is_taken_out_again(with_args):
    (model, _, x), outputs = training(), []
    model.register_forward_hook(lambda _, __, y: outputs.append(y))
    forward = nn.Module.__call__
    assert results((model, x), with_args, a=forward, b=forward) == ["right", "right"]
    assert not outputs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("step_is_compiled", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_forward_that_was_replaced_runs_the_copy(is_compiled, step_is_compiled):
    model, optimizer, x = training()
    wrap = torch.compile(backend="eager") if is_compiled else torch.enable_grad()
    model.forward = wrap(model.forward)
    work = torch.compile(step, backend="eager") if step_is_compiled else step
    found = results((model, optimizer, x), a=step, b=work, c=functools.partial(work, update=False))
    assert found == ["right", "right", "wrong"] and model.weight.grad is None


def test_a_forward_that_reaches_the_original_by_a_global_is_unchecked():
    model, optimizer, x = training()
    model.forward = eval("lambda x: forward(x)", {"forward": model.forward})
    found = results((model, optimizer, x), a=step, b=functools.partial(step, update=False))
    assert found == ["unchecked", "unchecked"] and model.weight.grad is None


@FORMS
def test_a_parametrization_that_a_rival_removes_still_works(with_args):
    def folded(model, x):
        nn.utils.parametrize.remove_parametrizations(model, "weight")
        return model(x)

    model, _, x = training()
    before = nn.utils.parametrizations.weight_norm(model)(x).tolist()
    assert results((model, x), with_args, a=nn.Module.__call__, b=folded)[0] == "right"
    assert model(x).tolist() == before


@FORMS
def test_lazy_buffers_stay_lazy(with_args):
    model = nn.Sequential(nn.LazyLinear(4, device=DEVICE), nn.LazyBatchNorm1d(device=DEVICE))
    forward = nn.Module.__call__
    assert results((model, training()[2]), with_args, a=forward, b=forward) == ["right", "right"]
    assert model[1].has_uninitialized_params()


def test_a_mode_that_a_contender_sets_reaches_neither_rivals_nor_the_user():
    def careless(*args):
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)
        raise RuntimeError

    assert results(training(), a=step, b=careless, c=step) == ["right", "failed", "right"]
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "source", [list, lambda data: (each for each in data), torch.utils.data.DataLoader]
)
def test_an_iterator_among_args_is_never_used_up(source):
    batches = iter(source(list(torch.arange(9.0))))
    held = {"x": torch.randn(4, device=DEVICE), "batches": batches}
    assert results((held,), a=lambda held: 2 * held["x"]) == ["right"]
    with pytest.raises(UsageError, match="Take a batch"):
        results((batches,), a=next)
    assert next(batches) == 0


class Slotted:
    __slots__ = ("h", "unset")

    def __init__(self, h):
        self.h = h


@dataclasses.dataclass(slots=True)
class SlottedData:
    h: object


class Attributes(dict):
    def __init__(self, h):
        super().__init__(h=h)
        self.__dict__ = self


@FORMS
@pytest.mark.parametrize("kind", [Slotted, SlottedData, Attributes])
def test_state_goes_back_wherever_an_object_keeps_it(with_args, kind):
    def advance(state, x):
        state.h = state.h + x
        return state.h

    state = kind(h := torch.ones(4, device=DEVICE))
    assert results((state, torch.randn_like(h)), with_args, a=advance, b=advance) == ["right"] * 2
    assert state.h is h and h.tolist() == [1] * 4 and not hasattr(state, "unset")


def test_every_call_finds_an_ordered_dict_in_its_first_order():
    def oldest(cache):
        cache.move_to_end(key := next(iter(cache)))
        return 2 * cache[key]

    cache = collections.OrderedDict((key, torch.randn(4, device=DEVICE)) for key in "abcde")
    assert results((cache,), a=oldest, b=oldest) == ["right", "right"]


def test_the_copy_keeps_hooks_on_gradients():
    def by_hand(model, optimizer, x, mask):
        with torch.no_grad():
            dy = 2 * (y := model(x)) / y.numel()
            model.weight.grad, model.bias.grad = dy.T @ x * mask, dy.sum(0)
        optimizer.step()
        return y.square().mean()

    model, _, x = training()
    args = model, torch.optim.SGD(model.parameters(), 1), x
    mask = (torch.rand_like(model.weight) > 0.5).float()
    model.weight.register_hook(lambda grad: grad * mask)
    masked, unmasked = (functools.partial(by_hand, mask=each) for each in (mask, 1))
    assert results(args, a=step, b=masked, c=unmasked) == ["right", "right", "wrong"]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, _, self.x = training()
        self.delta = nn.Parameter(torch.randn_like(self.base.weight))

    def forward(self, x):
        return self.base(x) + x @ self.delta.T


@FORMS
def test_a_layer_that_a_rival_replaces_is_there_for_every_call(with_args):
    def plain(model, x):
        assert isinstance(model[0], Adapted)
        return model(x)

    def unmerged(model, x):
        model[0] = getattr(model[0], "base", model[0])
        return model(x)

    model = nn.Sequential(Adapted())
    assert results((model, model[0].x), with_args, a=plain, b=unmerged) == ["right", "wrong"]


def test_weights_that_are_merged_and_taken_apart_again_are_unchanged():
    def merged(model, x, undone=True):
        model.base.weight.data += model.delta.data
        y = model.base(x)
        model.base.weight.data -= undone * model.delta.data
        return y

    model, left = Adapted(), functools.partial(merged, undone=False)
    found = results((model, model.x), a=Adapted.forward, b=merged, c=left)
    assert found == ["right", "right", "wrong"]


def test_a_subclass_of_tensor_is_copied_as_one():
    class Image(torch.Tensor):
        pass

    def double(image):
        assert type(image) is Image
        return image.mul_(2)

    image = torch.ones(4, device=DEVICE).as_subclass(Image)
    assert results((image,), a=double, b=double) == ["right"] * 2 and image.tolist() == [1] * 4


def test_what_cannot_be_copied_is_refused_with_a_remedy():
    config = type("Config", (dict,), {"__getattr__": dict.__getitem__})(scale=2)
    with pytest.raises(UsageError, match="out of args"):
        results((config,), a=lambda config: config.scale)


def test_an_optimizer_that_steps_inside_backward_steps_the_copy():
    model, _, x = training()
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())

    def backward(model, optimizers, x):
        model(x).square().sum().backward()
        return model(x).detach()

    before = model(x).tolist()
    args = model, list(optimizers.values()), x
    assert results(args, a=backward, b=backward, c=lambda *_: model(x)) == [
        "right",
        "right",
        "wrong",
    ]
    assert model(x).tolist() == before


@pytest.mark.parametrize("how", ["in place", "by data", "by key"])
def test_a_step_on_plain_tensors_that_returns_its_loss_must_update_them(how):
    def descend(weights, x, rate=1e-5):
        loss = (x @ weights["w"]).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights["w"])
        new = (weights["w"] - rate * gradient).detach()
        if how == "in place":
            weights["w"].detach().copy_(new)
        elif how == "by data":
            weights["w"].data = new
        else:
            weights["w"] = new.requires_grad_()
        return loss.detach()

    w, x = torch.randn(6, 3, device=DEVICE, requires_grad=True), torch.randn(5, 6, device=DEVICE)
    works = {"a": descend, "b": descend, "c": functools.partial(descend, rate=0)}
    assert results(({"w": w}, x), **works) == ["right", "right", "unchecked"]


def test_an_update_that_is_also_returned_may_be_made_out_of_place():
    works = {"a": lambda x, y: x.add_(y).clone(), "b": lambda x, y: x + y}
    assert results(tuple(torch.randn(2, 50, device=DEVICE).unbind()), **works) == ["right"] * 2


def grows(x, scratch):
    return scratch.resize_(4 * len(x)).copy_(x.repeat(4)).square().sum()


def frees(x, weight):
    y = x * weight
    weight.untyped_storage().resize_(0)
    return y


def moves(x, weight):
    kept, storage = weight.clone(), weight.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    other = torch.ones_like(weight)  # This takes the old address.
    storage.resize_(nbytes)
    return x * weight.copy_(kept) * other


@FORMS
@pytest.mark.parametrize("work", [grows, frees, moves])
def test_a_call_may_resize_a_tensor_s_storage(work, with_args):
    x, other = (torch.randn(300_000, device=DEVICE) for _ in range(2))
    before = other.clone()
    works = {"a": work, "b": work, "c": lambda x, other: work(2 * x, other)}
    assert results((x, other), with_args, **works) == ["right", "right", "wrong"]
    assert other.untyped_storage().nbytes() and torch.equal(other, before)


@FORMS
def test_a_new_data_parallel_model_with_a_static_graph_trains_on(with_args, monkeypatch):
    def run(races):
        model, optimizer, x = training()
        model = nn.parallel.DistributedDataParallel(model, static_graph=True)
        if races:
            assert results((model, optimizer, x), with_args, a=step, b=step) == ["right"] * 2
        return [step(model, optimizer, x).item() for _ in range(3)]

    distributed = torch.distributed
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert run(races=True) == run(races=False)
    finally:
        distributed.destroy_process_group()
