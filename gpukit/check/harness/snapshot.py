"""The state that every call of a race starts from, and that the user's program gets back.

It has two parts: the values in arrays, and which object each name, key or attribute is bound to.
Putting both back in place keeps every tensor's identity, on which graphs and compiled code rely.
"""

import copy
import random
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gpukit.check.harness import pytorch
from gpukit.check.harness.arguments import Arguments, names_for
from gpukit.check.harness.bindings import Binding, Variables, bindings_in
from gpukit.check.harness.parts import parts_of, signature_of
from gpukit.check.trial import Trial
from gpukit.device.arrays import POISON, View, is_tensor, view_of
from gpukit.device.buffers import Buffer, buffers_of, fingerprints, saved
from gpukit.device.current import current
from gpukit.device.find_arrays import (
    VARIABLES,
    Found,
    search,
    walk,
)
from gpukit.device.ownership import running_torch
from gpukit.errors import DeviceError, OutOfMemoryError

# Copies may take this share of the GPU's free memory, and beyond that this share of the host's.
SHARE_OF_MEMORY = 0.5
SHARE_OF_HOST_MEMORY = 0.5
_CONTAINER = Path("/sys/fs/cgroup")


class NoRoomForCopies(OutOfMemoryError):
    """The arrays that a race can reach fit neither on the GPU nor on the host a second time."""


class Snapshot:
    def __init__(self) -> None:
        self.values: dict[Buffer, View] = {}
        self.fingerprints: dict[Buffer, int] = {}
        self.state: list[Buffer] = []  # These are gradients, or belong to a stateful object.
        self.bindings: dict[int, Binding] = {}
        self.generators: dict[int, Binding] = {}
        self._replaced: list[Binding] = []  # These held before a first call set something up.
        self._opaque: dict[int, tuple[Any, Any]] = {}  # Only its state_dict says what one holds.
        self.variables = Variables()
        self._versions: dict[Buffer, int] = {}
        self._room = SHARE_OF_MEMORY * current().free_bytes()
        self._cupy: dict[int, Any] = {}

    def set_cupys_generator_aside(self) -> None:
        """Its state cannot be read, so the race gets a new one, which is seeded for each call."""
        self._cupy = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
        self._replaced.append(Binding(self._cupy))
        self._cupy.clear()

    def add(self, found: Found, state: Sequence[Any] = ()) -> None:
        """Save what has not been saved yet. Whatever is in ``state`` goes back after each call."""
        torch = sys.modules.get("torch")
        generators = [random._inst, np.random.mtrand._rand, *found.generators]  # type: ignore[attr-defined]
        generators += [torch.default_generator] if torch else []
        generators += [torch.cuda.default_generators[0]] if torch and running_torch() else []
        self.generators |= {id(g): Binding(g) for g in generators if id(g) not in self.generators}

        stateful = [each for _, each in found.stateful if id(each) not in self.bindings]
        tensors = [each for _, each in found.arrays if is_tensor(each)]
        self.bindings = bindings_in(*tensors, *state, *stateful) | self.bindings
        gradients = [each.grad for each in tensors if each.is_leaf]
        self.state += buffers_of(walk((*stateful, *gradients)))
        for each in stateful:
            if not (torch and isinstance(each, torch.nn.Module | torch.optim.Optimizer)):
                self._opaque[id(each)] = each, copy.deepcopy(each.state_dict())
        self.variables.add(found.variables)

    def save(self, buffers: Iterable[Buffer]) -> None:
        """Copy what these arrays hold now, unless they have a copy. Refuse if there is no room."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self.values]
        copies = {}
        for buffer in new:
            if not buffer.view.on_host and buffer.view.nbytes <= self._room:
                with suppress(MemoryError):
                    copies[buffer] = saved(buffer.view)
                    self._room -= buffer.view.nbytes
        if for_the_host := [buffer for buffer in new if buffer not in copies]:
            _require_host_memory(sum(buffer.view.nbytes for buffer in for_the_host))
        copies |= {buffer: view_of(buffer.read(), buffer.name) for buffer in for_the_host}
        self.fingerprints.update(zip(new, fingerprints([each.view for each in new]), strict=True))
        self.values |= copies
        tensors = (each for each in new if is_tensor(each.array) and not each.array.is_inference())
        self._versions |= {each: each.array._version for each in tensors}

    def changed(self, among: Iterable[Buffer] | None = None) -> set[Buffer]:
        """Return the arrays that no longer equal their copies."""
        chosen = [*self.values] if among is None else [b for b in among if b in self.values]
        marks = zip(chosen, fingerprints([each.view for each in chosen]), strict=True)
        return {buffer for buffer, mark in marks if mark != self.fingerprints[buffer]}

    def rebound(self) -> list[Binding]:
        """Return the bindings that have changed, those of the user's plain variables included."""
        self.bindings = self.variables.take_state() | self.bindings
        return [binding for binding in self.bindings.values() if binding.changed()]

    @property
    def has_opaque_state(self) -> bool:
        return bool(self._opaque)

    def drew(self) -> bool:
        return bool(self._cupy) or any(each.changed() for each in self.generators.values())

    def adopt(self, binding: Binding) -> list[Buffer]:
        """Let calls start from what it holds now, and return its new arrays.

        The user still gets back what it held before.
        """
        if not isinstance(binding.holder, VARIABLES):  # Another variable may have a buffer's size.
            self._replaced.append(binding)
        arrays = buffers_of(("its state", each) for each in binding.new_arrays())
        self.bindings = bindings_in(binding.holder) | self.bindings
        self.bindings[id(binding.holder)] = Binding(binding.holder, binding.holder)
        self.state += arrays
        self.save(arrays)
        return arrays

    def mark_written(self, buffers: Iterable[Buffer]) -> None:
        """Tell PyTorch, since a contender may keep a packed form of a tensor by its version."""
        for buffer in buffers:
            if buffer in self._versions:
                sys.modules["torch"].autograd.graph.increment_version(buffer.array)

    def restore(self, arrays: Iterable[Buffer], bindings: Iterable[Binding] = ()) -> None:
        for binding in bindings:
            binding.restore()
        for buffer in arrays:
            buffer.write(self.values[buffer])
            # A tensor that PyTorch takes for unchanged may be needed by a graph, and stays so.
            if buffer in self._versions and buffer.array._version != self._versions[buffer]:
                self.mark_written([buffer])

    def restore_all(self, arrays: Iterable[Buffer], generators: bool = True) -> None:
        self.restore(arrays, [*self.bindings.values(), *[*self.generators.values()] * generators])
        for each in self._cupy.values() if generators else ():
            each.seed(0)
        for each, state in self._opaque.values():
            if signature_of(parts_of(each.state_dict())) != signature_of(parts_of(state)):
                each.load_state_dict(copy.deepcopy(state))

    def put_back(self, written: set[Buffer], spared: set[Buffer]) -> None:
        """Give the user everything back, but for the values in ``spared``."""
        current().synchronize()
        self.rebound()
        updated = written - spared
        self.restore((), self.variables.beside(list(updated), not updated.isdisjoint(self.state)))
        self.restore((), self.bindings.values())
        changed = {buffer for buffer in self.changed() if buffer not in spared}
        results = {buffer: saved(buffer.view) for buffer in spared if buffer.overlaps(changed)}
        self.restore_all(changed)
        self.restore((), reversed(self._replaced))
        for buffer, values in results.items():
            buffer.write(values)
        current().synchronize()


def _require_host_memory(nbytes: int) -> None:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container may have less than its machine.
        most, used = (int((_CONTAINER / f"memory.{n}").read_text()) for n in ("max", "current"))
        statistics = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))
        free = min(free, most - used + int(statistics["file"]))  # Cached files can be dropped.
    if nbytes > SHARE_OF_HOST_MEMORY * free:
        raise NoRoomForCopies(
            f"the check has no room to copy the arrays that the race can reach: {nbytes:,} bytes "
            f"do not fit on the GPU, and the host has {free:,} free"
        )


class RaceState:
    """On leaving its ``with`` block, however that happens, the user's program is as it was."""

    def __init__(self, trial: Trial) -> None:
        self.reset = trial.reset
        if self.reset:
            self.reset()
        current().synchronize()
        names = names_for(trial.args, next(iter(trial.contenders.values()), print))
        self.arguments = Arguments(trial.args, names)
        given = dict(zip(names, trial.args, strict=True))
        self.originals = buffers_of(walk(given))  # Each of these has a copy.
        users = buffers_of(search(given).arrays)  # A function among args may lead to more.
        found = search(dict(zip(names, self.arguments.values, strict=True)))
        self.private = [b for b in buffers_of(found.arrays) if not b.overlaps(users)]

        self.settings = pytorch.read_settings()
        self.snapshot = Snapshot()
        self.snapshot.add(found, self.arguments.values)
        self.snapshot.save(buffers_of(found.arrays))
        self.arguments.buffers = buffers_of(found.arrays)
        self.inputs, self.outputs = (self._declared(trial, name) for name in ("inputs", "outputs"))
        self.read_by_the_check = buffers_of(search(trial.check).arrays)

        self.dirty: set[Buffer] | None = set()  # These differ from the start. None is not known.
        self.written: set[Buffer] = set()  # Some contender has been seen to write these.
        self.unexplained: set[Buffer] = set()  # These changed during timing, by an unknown hand.
        self.disturbed = False  # One of those has been found since the samples were begun.
        self.last: Any = None  # If the last call was a timed one, this contender made it.
        self.any_switches = False
        self.results: list[str] = []  # These arguments stand for a result of None.
        self.filled: set[Buffer] = set()  # These outputs keep their results when the race ends.

    def _declared(self, trial: Trial, option: str) -> list[Buffer]:
        named = list(getattr(trial, option) or ())
        found = search({option: named})
        buffers = buffers_of((name, self.arguments.copy_of(each)) for name, each in found.arrays)
        self.snapshot.add(found, named)
        self.snapshot.save(buffers)
        return buffers

    def __enter__(self) -> "RaceState":
        self.snapshot.set_cupys_generator_aside()
        return self

    def __exit__(self, *_: Any) -> None:
        with suppress(DeviceError):  # After a device fault there is nothing to put back.
            self.snapshot.put_back((self.written | self.unexplained) - {*self.private}, self.filled)
        pytorch.apply_settings(self.settings)
        self.snapshot.values.clear()  # A traceback may keep this object for long.
        self.last = None

    def restore(self, poisoned: Iterable[Buffer] = (), generators: bool = True) -> None:
        """Go back to the start, and fill ``poisoned`` with NaN."""
        device = current()
        device.synchronize()
        dirty = self.snapshot.changed() if self.dirty is None else self.dirty
        self.snapshot.restore_all(dirty - self.filled, generators)
        self.dirty = self.last = None
        for buffer in poisoned:
            buffer.fill(POISON)
        if self.reset:
            device.synchronize()  # The user's function may use another stream.
            self.reset()
        device.synchronize()

    def find_new_changes(self) -> bool:
        """Say whether an array has changed that nobody was known to change. It is now restored."""
        known = self.written | self.unexplained
        new = {buffer for buffer in self.snapshot.changed() if not buffer.overlaps(known)}
        self.unexplained |= new
        self.disturbed |= bool(new)
        return bool(new)
