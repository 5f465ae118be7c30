"""After a race, a program goes on exactly as it would have without one."""

import functools
import itertools
import random
import threading
import time
import warnings

import numpy as np
import pytest

import gpukit
from gpukit.check.harness import bindings
from gpukit.device.copies import private_copy
from gpukit.measure.race import verify
from tests.measure.conftest import clock  # noqa: F401
from tests.pytorch.helpers import DEVICE, torch

nn = torch.nn
ENDINGS = ("passes", "is wrong", "raises", "is interrupted", "has no check")


def bits(*things):
    leaves = torch.utils._pytree.tree_leaves(
        [getattr(t, "state_dict", lambda t=t: t)() for t in things]
    )
    tensors = (each for each in leaves if torch.is_tensor(each))
    return [each.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for each in tensors]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(60))
def test_the_next_three_steps_have_the_same_bits(clock, number):  # noqa: F811
    pytest.importorskip("expecttest")
    from pytorch_tables import train_step, training

    chooser = random.Random(number)
    ending, with_args = ENDINGS[number % 5], chooser.random() < 0.5
    steps_before, last_call = chooser.randrange(3), chooser.randrange(12)
    calls = itertools.count()

    def rival(*args):
        loss = train_step(*args)
        if ending in ("raises", "is interrupted") and next(calls) == last_call:
            raise ZeroDivisionError if ending == "raises" else KeyboardInterrupt
        return loss + (ending == "is wrong") * (1 + loss.abs())

    def run(races):
        args = training(number, DEVICE)
        for _ in range(steps_before):
            train_step(*args)
        if races:
            works = {"a": train_step, "b": rival}
            works = (
                works if with_args else {n: functools.partial(f, *args) for n, f in works.items()}
            )
            check = None if ending == "has no check" else "a"
            try:
                race = gpukit.race(works, args=args * with_args, check=check, budget=0)
                # An error on altered inputs only shows that the contender has looked at them.
                expected = {"is wrong": ["wrong"], "raises": ["failed", *["right"] * with_args]}
                assert race["b"].result in expected.get(ending, ["right", "unchecked"]), race
                assert ending != "is interrupted"
            except KeyboardInterrupt:
                assert ending == "is interrupted"
        return bits([train_step(*args) for _ in range(3)], *args[:2]), random.getstate()

    with torch.backends.cudnn.flags(enabled=False):  # Its results and its dropout do not repeat.
        assert run(races=True) == run(races=False)


def checked(check="a", **works):
    race, _ = verify(gpukit.Trial(works, check))
    return [race[name].result for name in works]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, device=DEVICE))
        self.mean, self.calls = torch.zeros(8, device=DEVICE), 0

    def forward(self, x):
        self.mean, self.calls = 0.9 * self.mean + 0.1 * x, self.calls + 1
        self.weight.data = self.weight.data * 2
        (self.weight * x).sum().backward()
        return self.mean, self.weight.grad


def test_gradients_and_reassigned_tensors_are_put_back():
    model, x = Running(), torch.randn(8, device=DEVICE)
    model(x)
    before = bits(model, model.mean, model.weight.grad)
    held = model.mean, model.weight.grad, model.weight.data_ptr()
    assert checked(a=lambda: model(x), b=lambda: model(x)) == ["right", "right"]
    assert bits(model, model.mean, model.weight.grad) == before and model.calls == 1
    assert held[0] is model.mean and held[1] is model.weight.grad
    assert held[2] == model.weight.data_ptr()


def test_so_are_plain_variables_and_the_leaves_of_a_graph():
    x = torch.randn(8, device=DEVICE, requires_grad=True)
    y, mean, state = x.sin(), x.detach() * 0, {"keys": x.detach(), "length": 1}
    first = mean

    def work():
        nonlocal mean
        mean = mean + y.detach()
        state.update(keys=torch.cat([state["keys"], mean]), length=state["length"] + 1)
        y.sum().backward(retain_graph=True)
        return state["keys"]

    assert checked(a=work, b=work) == ["right", "right"]
    assert mean is first and state["length"] == 1 and len(state["keys"]) == 8 and x.grad is None


def test_anything_with_a_state_dict_goes_back_through_it():
    store = {"count": 0}

    class Counter:
        state_dict = staticmethod(lambda: dict(store))
        load_state_dict = staticmethod(store.update)

    def work():
        store["count"] += 1
        return store["count"]

    race, _ = verify(gpukit.Trial({"a": work}, gpukit.matches(1), inputs=[Counter()]))
    assert race["a"].result == "right" and store == {"count": 0}


def test_a_table_that_is_returned_but_not_found_is_intact():
    table = functools.cache(lambda: torch.arange(8.0, device=DEVICE))
    x = torch.randn(8, device=DEVICE)
    assert checked(a=lambda: (x * 2, table()), b=lambda: (x + x, table())) == ["right", "right"]
    assert table().tolist() == list(range(8))


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("with_args", [False, True])
def test_a_mapped_file_is_never_written(tmp_path, mode, with_args):
    np.arange(1, 65, dtype="float32").tofile(path := tmp_path / "x")
    content = path.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        x = torch.from_numpy(np.memmap(path, "float32", mode))

    def work(x=x):
        assert path.read_bytes() == content
        return x.mul_(2) if with_args else x[::2]

    race, _ = verify(gpukit.Trial({"a": work, "b": work}, "a", args=(x,) * with_args))
    assert race["b"].result == "right" and path.read_bytes() == content


data = np.zeros(64)


def test_an_array_that_is_only_named_like_an_attribute_is_left_alone():
    x = torch.randn(8, device=DEVICE)

    def work():
        threading.Thread(target=globals()["data"].fill, args=[7]).run()
        return 2 * x.data

    assert checked(a=work) == ["right"] and (data == 7).all()


@pytest.mark.parametrize("with_args", [False, True])
def test_every_step_starts_from_the_state_that_the_first_set_up(clock, with_args):  # noqa: F811
    model, seen = nn.Linear(4, 4).to(DEVICE), []
    args = model, torch.optim.Adam(model.parameters()), torch.ones(4, device=DEVICE)

    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()
        state = optimizer.state[model.weight]
        seen.append((id(state["exp_avg"]), int(state["step"])))
        return model.weight.grad.sum()

    work = step if with_args else functools.partial(step, *args)
    gpukit.race({"a": work, "b": work}, args=args * with_args, check="a", budget=0)
    assert [count for _, count in seen[:4]] == [1, 2, 3, 4] and len(seen) > 50
    assert len(set(seen[3:])) == 1 and not args[1].state and model.weight.grad is None


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("with_args", [False, True])
@pytest.mark.parametrize("with_schedule", [False, True])
def test_a_gradient_scaler_is_not_left_in_the_middle_of_a_step(
    clock,  # noqa: F811
    steps_before,
    with_args,
    with_schedule,
):
    def step(model, optimizer, scaler, schedule, x):
        optimizer.zero_grad()
        scaler.scale(loss := model(x).square().sum()).backward()
        scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()
        if schedule:
            schedule.step()
        return loss

    def run(races):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4).to(DEVICE), torch.randn(4, device=DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = with_schedule and torch.optim.lr_scheduler.StepLR(optimizer, 1)
        args = model, optimizer, torch.amp.GradScaler(DEVICE), schedule, x
        for _ in range(steps_before):
            step(*args)
        if races:
            work = step if with_args else functools.partial(step, *args)
            race = gpukit.race({"a": work, "b": work}, args=args * with_args, check="a", budget=0)
            assert race["a"].result == race["b"].result == "right", race
            assert steps_before or args[2]._scale is None
        return bits([step(*args) for _ in range(3)], model, optimizer), args[2].state_dict()

    assert run(races=True) == run(races=False)


class Decoder(nn.Module):
    """Its cache and its length must agree, and one of them lies in another container."""

    def __init__(self, length):
        super().__init__()
        self.keys, self.length = [], length

    def forward(self, x):
        self.keys.append(2 * x)
        self.length += 1
        return torch.stack(self.keys).view(int(self.length), 4)


@pytest.mark.parametrize("with_args", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_cache_that_grows_beside_its_length(with_args, in_place):
    model = Decoder(torch.zeros((), device=DEVICE) if in_place else 0)
    args = model, torch.randn(4, device=DEVICE)
    work = Decoder.forward if with_args else functools.partial(Decoder.forward, *args)
    race, _ = verify(gpukit.Trial({"a": work, "b": work}, "a", args=args * with_args))
    assert race["a"].result == race["b"].result == "right", race
    assert model.keys == [] and model.length == 0


@pytest.mark.parametrize("with_args", [False, True])
def test_a_table_is_not_kept_without_the_flag_that_says_it_was_made(with_args):
    def forward(model, x):
        if not model.is_ready:
            model.tables.append(torch.ones_like(x))
            model.is_ready = True
        return x * sum(model.tables)

    model, x = nn.Module(), torch.randn(4, device=DEVICE)
    model.tables, model.is_ready = [], False
    works = {"a": lambda model, x: x.clone(), "b": lambda model, x: forward(model, x)}
    works = works if with_args else {n: functools.partial(f, model, x) for n, f in works.items()}
    race, _ = verify(gpukit.Trial(works, "a", args=(model, x) * with_args))
    assert race["b"].result == "right" and race["b"].error == 0 and not model.tables


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("way", ["appended", "joined"])
def test_a_plain_cache_that_begins_empty_is_empty_for_every_call(clock, names, way):  # noqa: F811
    x, cache, tables, lengths, made = torch.randn(4, device=DEVICE), [], {}, [], []

    steps = 0

    def work():
        nonlocal steps
        steps += 1
        if not tables:
            tables["ones"] = torch.ones_like(x)
            made.append(1)
        lengths.append(sum(map(len, cache)))
        cache.append(x * tables["ones"])
        if way == "joined":
            cache[:] = [torch.cat(cache)]
        return torch.cat(cache).view(4 * steps)

    race = gpukit.race(dict.fromkeys(names, work), check=gpukit.matches(x.clone()), budget=0)
    assert {race[name].result for name in names} == {"right"}, race
    assert cache == [] and not any(lengths[-20:]) and made == [1] and "ones" in tables
    assert steps == 0


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_list_that_another_thread_fills_is_left_alone(monkeypatch, is_replaced):
    monkeypatch.setattr(bindings, "MIN_IDLE_SECONDS", 0.5)  # A busy host may hold the thread up.
    batches, done = [np.zeros(1)], threading.Event()

    def load():
        while not done.wait(0.001):
            following = batches[-1] + 1
            batches[0 if is_replaced else len(batches) :] = [following]
            loaded.append(int(following[0]))

    def work():
        time.sleep(0.01)  # The thread then gets a turn in every call.
        return x * bool(batches)

    x, loaded = torch.randn(8, device=DEVICE), []
    (thread := threading.Thread(target=load)).start()
    try:
        found = checked(a=work, b=work)
    finally:
        done.set()
        thread.join()
    assert found == ["right", "right"] and loaded == list(range(1, len(loaded) + 1))
    assert batches[-1][0] == len(loaded) > 2


def test_a_copy_keeps_sharing_strides_gradients_and_compilation():
    flat, host = torch.randn(40, device=DEVICE), np.arange(6.0)
    model = type("Mine", (nn.Linear,), {"forward": lambda self, x: self.weight @ x + self.bias})
    model = model(4, 4).to(DEVICE)
    model.weight.data, model.bias.grad = flat[8:24].view(4, 4).T, flat[:4]
    graphs = []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    given = flat, model, scheduler, host, torch.from_numpy(host)[1:], threading.Lock()
    before = bits(flat, given[4])
    flat2, model2, scheduler2, host2, tensor2, lock = private_copy(given).value

    flat2.fill_(1), host2.fill(2)
    scheduler2.optimizer.step(), scheduler2.step()
    assert model2.weight.stride() == (1, 4) and (tensor2 == 2).all() and lock is given[-1]
    assert torch.allclose(model2(flat2[:4]), 4 + model.bias - 1) and graphs
    assert bits(flat, given[4]) == before and optimizer.param_groups[0]["lr"] == 1


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_module_is_copied_with_its_optimizer():
    model = torch.jit.script(nn.Linear(4, 4).to(DEVICE))
    copy, optimizer = private_copy((model, torch.optim.SGD(model.parameters()))).value
    assert optimizer.param_groups[0]["params"][0].data_ptr() == copy.weight.data_ptr()
    assert copy.weight.data_ptr() != model.weight.data_ptr()


@pytest.mark.gpu
def test_another_threads_tensors_are_not_damaged():
    done, damaged = threading.Event(), []

    def allocate():
        while not done.is_set():
            made = [torch.full((2**size,), 7.0, device="cuda") for size in range(8, 22)]
            damaged.extend(bool((each != 7).any()) for each in made)

    x = torch.randn(2**18, device="cuda")
    (thread := threading.Thread(target=allocate)).start()
    try:
        found = [checked(a=lambda: x * 2, b=lambda: x + x) for _ in range(5)]
    finally:
        done.set()
        thread.join()
    assert found == [["right", "right"]] * 5 and damaged and not any(damaged)


@pytest.mark.gpu
def test_work_in_place_is_timed_on_the_values_that_it_began_with():
    x, unsorted = torch.randn(2**16, device="cuda"), []

    def sort():
        unsorted.append(bool(x[0] > x.min()))
        x.copy_(x.sort().values)

    gpukit.bench(sort, budget=0)
    assert all(unsorted) and x[0] > x.min()


@pytest.mark.gpu
def test_cupys_arrays_and_generator():
    cupy = pytest.importorskip("cupy")
    pool = cupy.full(4096, 7, "float32")
    y, spare = (cupy.ndarray(1000, "float32", memptr=pool.data + at) for at in (0, 4000))
    x = cupy.arange(1000, dtype="float32") / 3
    cupy.random.seed(1)
    expected = cupy.random.rand(4).tolist()
    cupy.random.seed(1)

    def work(x, y, spare):
        return cupy.add(cupy.add(x, cupy.random.rand(1000, dtype="float32"), out=spare), x, out=y)

    closure = functools.partial(work, x, y, spare)
    assert checked(a=closure, b=closure) == ["right", "right"]
    race = gpukit.race({"a": work, "b": work}, args=(x, y, spare), check="a", budget=0)
    assert race["b"].result == "right" and cupy.random.rand(4).tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int4"])
@pytest.mark.parametrize("with_args", [False, True])
def test_jaxs_arrays(dtype, with_args, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.linspace(0, 2, 64)
    works = {
        n: lambda x=x, by=by: (by * x).astype(dtype) for n, by in zip("abc", (2, 2, 3), strict=True)
    }
    race = gpukit.race(works, check="a", args=(x,) * with_args, budget=0, counters=False)
    assert [race[name].result for name in works] == ["right", "right", "wrong"]
