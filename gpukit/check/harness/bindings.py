"""Which object each name, key or attribute is bound to, and putting that back after a call."""

import pickle
import random
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import is_array, is_tensor
from gpukit.device.buffers import Buffer, buffers_of, has_plain_memory
from gpukit.device.find_arrays import (
    VARIABLES,
    Global,
    is_data,
    is_generator,
    is_stateful,
    slots_of,
    walk,
)

# Another thread's variable is known by changing while no call runs, in at least this long.
MIN_IDLE_SECONDS = 0.02
_UNSET = object()
# DistributedDataParallel's flag must agree with its reducer in C++, which cannot be put back.
_NEVER_PUT_BACK = "_static_graph_delay_allreduce_enqueued"


class Binding:
    """What one container, variable, tensor, object or generator holds, without what is in that."""

    def __init__(self, holder: Any, owner: Any = None) -> None:
        self.holder = holder
        self.owner = owner  # This is the module, optimizer or variable that it is a part of.
        self.held = self._read()
        self.key = self._key(self.held)
        if _is_sparse(holder):  # It has no fixed memory, whose values could be saved.
            self.held[-1] = holder.detach().clone()

    def changed(self) -> bool:
        """This runs before every sample, and most of a module's bindings are empty containers."""
        if not self.held:
            return len(self.holder) > 0
        return bool(self._key(self._read()) != self.key)

    def has_counted(self) -> bool:
        """Say whether a number in it has been replaced by another, and nothing has been added."""
        now = self._read()
        pairs = zip(self.held, now, strict=True) if len(now) == len(self.held) else ()
        return any(was is not each and type(was) in (int, float) for was, each in pairs)

    def has_replaced_a_layer(self) -> bool:
        kept = _ids(self._read())
        lost = (each for each in self.held if id(each) not in kept)
        return any(is_stateful(each) or type(each).__name__ == "Parameter" for each in lost)

    def new_arrays(self) -> list[Any]:
        """Return the arrays in whatever it has gained."""
        held = [] if is_array(self.holder) else self._read()
        values = held[1::2] if isinstance(self.holder, dict) else held
        gained = [each for each in values if id(each) not in self.key]
        return [each for _, each in walk(gained, until=is_array) if is_array(each)]

    def contents(self) -> list[Any]:
        """Return what it holds now, with the arrays deeper down."""
        return [*self._read(), *self.new_arrays()]

    def _read(self) -> list[Any]:
        holder = self.holder
        if isinstance(holder, dict):
            items = holder.items() if isinstance(holder, OrderedDict) else dict.items(holder)
            return [each for pair in list(items) for each in pair]
        if isinstance(holder, list | set | deque):
            return list(holder)
        if isinstance(holder, VARIABLES):
            return [holder.cell_contents]
        if is_tensor(holder):
            grad = holder.grad if holder.is_leaf or holder.retains_grad else None
            return [type(holder), grad, holder.requires_grad, holder.is_leaf, holder.data]
        if isinstance(holder, type):
            return [each for pair in vars(holder).items() for each in pair]
        if isinstance(holder, np.random.Generator):
            return [holder.bit_generator.state]
        if is_generator(holder):
            return [holder.getstate() if isinstance(holder, random.Random) else holder.get_state()]
        slots = (getattr(holder, slot.__name__, _UNSET) for slot in slots_of(holder))
        return [type(holder), *slots]  # A lazy module changes its class.

    def _key(self, held: list[Any]) -> list[Any]:
        if isinstance(self.holder, dict):
            return list(map(id, held))
        if is_generator(self.holder):
            return [held[0].numpy().tobytes() if is_tensor(held[0]) else pickle.dumps(held[0])]
        if is_tensor(self.holder):
            data = held[-1]
            has_strides = has_plain_memory(data)
            layout = [data.data_ptr(), data.shape, data.stride(), data.dtype] if has_strides else []
            version = _is_sparse(data) and not data.is_inference() and self.holder._version
            return [*map(id, held[:-1]), *layout, version]
        return list(map(id, held))

    def restore(self) -> None:
        if not self.changed():
            return
        holder, held = self.holder, self.held
        if isinstance(holder, dict):
            pairs = dict(zip(held[::2], held[1::2], strict=True))
            if _NEVER_PUT_BACK in pairs:
                pairs[_NEVER_PUT_BACK] = holder[_NEVER_PUT_BACK]
            holder.clear()
            holder.update(pairs)
        elif isinstance(holder, list | set | deque):
            holder.clear()
            holder.update(held) if isinstance(holder, set) else holder.extend(held)
        elif isinstance(holder, VARIABLES):
            holder.cell_contents = held[0]
        elif is_tensor(holder):
            kind, grad, requires_grad, is_leaf, data = held
            if is_leaf and not (holder.is_leaf or holder._is_view()):
                holder.detach_()
            holder.data = data.clone() if _is_sparse(data) else data
            holder.__class__ = kind
            if holder.is_leaf:
                holder.requires_grad = requires_grad
            holder.grad = grad
            self.key = self._key(self._read())  # Resizing may have moved the storage.
        elif isinstance(holder, type):
            for name, value in zip(held[::2], held[1::2], strict=True):
                if vars(holder).get(name) is not value:
                    setattr(holder, name, value)
            self.key = self._key(self._read())  # Their order may have changed.
        elif isinstance(holder, np.random.Generator):
            holder.bit_generator.state = held[0]
        elif is_generator(holder):
            (holder.setstate if isinstance(holder, random.Random) else holder.set_state)(held[0])
        else:
            object.__setattr__(holder, "__class__", held[0])
            for slot, value in zip(slots_of(holder), held[1:], strict=True):
                slot.__set__(holder, value)
                if value is _UNSET:
                    slot.__delete__(holder)


def _is_sparse(thing: Any) -> bool:
    return is_tensor(thing) and "sparse" in str(thing.layout)


def grown_among(rebound: list[Binding]) -> list[Binding]:
    """Return those that have gained arrays, unless the call then let go of them.

    A gradient scaler, for one, fills a dict during a step and ends the step with a new dict. A
    call that replaces a layer or a weight has set nothing up: it has changed its rivals' model.
    """
    grown = [each for each in rebound if each.new_arrays()]
    if any(each.has_replaced_a_layer() for each in grown):
        return []
    kept = {id(thing) for _, thing in walk([each.owner for each in grown])}
    return [each for each in grown if id(each.holder) in kept]


def bindings_in(*owners: Any) -> dict[int, Binding]:
    found = {
        id(each): Binding(each, owner)
        for owner in owners
        for _, each in walk(owner, until=lambda e, owner=owner: e is not owner and is_stateful(e))  # type: ignore[misc]
        if (is_tensor(each) or is_data(each)) and not _is_unchanging(each)
    }
    # PyTorch keeps a module's parametrizations in a class of its own, which a copy shares.
    classes = {type(each.holder) for each in found.values()}
    own = (each for each in classes if each.__module__ == "torch.nn.utils.parametrize")
    return found | {id(each): Binding(each) for each in own}


def _is_unchanging(holder: Any) -> bool:
    is_globals = isinstance(holder, dict) and "__builtins__" in holder
    return is_globals or isinstance(holder, tuple) or (is_array(holder) and not is_tensor(holder))


class _Variable(NamedTuple):
    root: Any
    arrays: list[Any]  # It held these at the start.
    bindings: dict[int, Binding]


class Variables:
    """A closure's variables that are neither arrays nor modules, such as a list or a counter.

    One is put back between calls only if it is state: calls replace its arrays, or keep adding to
    them. A log of the calls is the user's to read afterwards.
    """

    def __init__(self) -> None:
        self._undecided: dict[Any, _Variable] = {}
        self._state: dict[int, Binding] = {}
        self._of_other_threads: set[Any] = set()

    def add(self, roots: Iterable[Any]) -> None:
        for root in roots:
            key = (id(root.namespace), root.name) if isinstance(root, Global) else id(root)
            if key not in self._undecided and key not in self._of_other_threads:
                with suppress(ValueError):  # The variable has no value yet.
                    self._undecided[key] = _Variable(root, _arrays_in(root), bindings_in(root))

    def sort_out(self, call_again: Callable[[], Any]) -> None:
        """After a first call, tell state from what is set up once, which is left to the user.

        State is changed by a second call too. A counter goes back only with such state, which it
        may describe: alone, it may be what makes one call in ten go wrong.
        """
        after_one = {key: _arrays_in(each.root) for key, each in self._undecided.items()}
        changed = [
            k for k, now in after_one.items() if _ids(now) != _ids(self._undecided[k].arrays)
        ]
        if not changed:
            return
        counters = {
            key: Binding(each.root)
            for key, each in self._undecided.items()
            if isinstance(each.root, VARIABLES) and each.bindings[id(each.root)].changed()
            if key not in changed
        }
        began = time.perf_counter()
        call_again()
        after_two = {key: _arrays_in(self._undecided[key].root) for key in changed}
        time.sleep(max(time.perf_counter() - began, MIN_IDLE_SECONDS))
        state = []
        for key in changed:
            root, at_first, _ = self._undecided[key]
            if _ids(_arrays_in(root)) != _ids(after_two[key]):
                self._of_other_threads.add(key)
                del self._undecided[key]
            elif _ids(after_two[key]) != _ids(after_one[key]):
                state.append(key)
            elif _ids(at_first) < _ids(after_one[key]):
                del self._undecided[key]  # The next search finds it as it is now.
        if state:
            self._count_as_state([*state, *(key for key in counters if counters[key].changed())])

    def take_state(self) -> dict[int, Binding]:
        """Return the bindings of those that have turned out to be state since the last time."""
        variables = self._undecided.items()
        self._count_as_state(
            [key for key, v in variables if v.arrays and _ids(v.arrays) - _ids(_arrays_in(v.root))]
        )
        found, self._state = self._state, {}
        return found

    def beside(self, updated: list[Buffer], has_stepped: bool) -> list[Binding]:
        """Return the changed bindings that must agree with arrays which get their values back.

        They are those of an object that holds such an array, as a trainer or a cache does. Beside
        a module or an optimizer that ``has_stepped``, any counter may be the count of its steps.
        """
        found = []
        for root, _, bindings in self._undecided.values():
            changed = [b for b in bindings.values() if not is_tensor(b.holder) and b.changed()]
            is_holder = changed and any(b.overlaps(updated) for b in buffers_of(walk(root)))
            found += [each for each in changed if is_holder or (has_stepped and each.has_counted())]
        now = [Binding(each.holder) for each in found]
        time.sleep(MIN_IDLE_SECONDS * bool(found))
        return [each for each, idle in zip(found, now, strict=True) if not idle.changed()]

    def _count_as_state(self, keys: list[Any]) -> None:
        for key in keys:
            self._state = self._undecided.pop(key).bindings | self._state


def _arrays_in(root: Any) -> list[Any]:
    return [each for _, each in walk(root, until=is_stateful) if is_array(each)]


def _ids(things: Iterable[Any]) -> set[int]:
    return set(map(id, things))
