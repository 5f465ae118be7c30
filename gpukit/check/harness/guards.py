"""Calling a contender in dirty memory, and watching what lies before and behind its arrays.

Memory that belongs to nobody is poisoned before the call, so that reading it spoils the result.
The parts of it that lie next to an array must be unchanged afterwards. Each array that is there
before the call gets a poison of its own, or an overrun that copies one margin to another would not
show. If an output is a slice of a larger array, the elements next to it are watched likewise. They
are poisoned only if that array is our own copy.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit.check.harness.parts import buffers_in, parts_of
from gpukit.device.arrays import POISON, View, is_tensor
from gpukit.device.buffers import Buffer
from gpukit.device.copies import allocation_of
from gpukit.device.current import current
from gpukit.device.interface import AddressRange, Allocation
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.watch import Watch, watching

WATCHED_BYTES = 512  # This much is watched on each side of an array.
MAX_GUARDED = 64  # The outputs come first, and then the arrays that the search found first.


class Watched(NamedTuple):
    reach: Sequence[Buffer]
    outputs: Sequence[Buffer]
    private: Sequence[Buffer]
    allocations: Sequence[Allocation]  # The private arrays lie in these.


class _Guard(NamedTuple):
    """The bytes of ``memory``, which lies next to ``array``, must still be ``expected``."""

    array: Buffer
    memory: Buffer
    expected: np.ndarray
    is_of_a_result: bool = False  # The array is new, so no variable names it.


def call_guarded(work: Callable[[], Any], watched: Watched, order: int) -> tuple[Any, Watch, str]:
    """Return the result, what gpukit did in the call, and a sentence on any stray write."""
    device = current()
    arrays = dict.fromkeys([*watched.outputs, *watched.reach])
    lasting = [each for each in arrays if not each.view.on_host]
    # A tensor's copy loses its margin if its storage is resized.
    storages = {allocation_of(each.array) for each in lasting if is_tensor(each.array)}
    private = [a for a in watched.allocations if (a.low, a.high + a.behind) in storages]
    originals: list[tuple[Buffer, np.ndarray]] = []
    try:
        with device.dirty_memory([each.array for each in lasting], order) as ledger:
            allocations = [*private, *ledger.allocations]
            guards = _guards_of_lasting(lasting, watched, allocations)
            for guard in guards:
                originals.append((guard.memory, guard.memory.read()))
                guard.memory.write(guard.expected)
            device.synchronize()
            # A GPU that fell idle now could turn to another process, and lose this poison.
            _spoil_shared_memory()
            with watching(ledger) as watch:
                result = work()
            device.synchronize()
            returned = [each for each in buffers_in(parts_of(result)) if not each.view.on_host]
            ledger.update()
            taken = [*ledger.claimed, *(guard.memory.span for guard in guards)]
            guards += [
                _Guard(
                    buffer,
                    _memory(low, high),
                    np.full(high - low, POISON, np.uint8),
                    is_of_a_result=buffer not in watched.outputs,
                )
                for buffer in [*watched.outputs, *returned][:MAX_GUARDED]
                for low, high in _without(_common(_beside(buffer), ledger.poisoned), taken)
            ]
            strays = [(guard, text) for guard in guards if (text := _stray_write(guard))]
            if strays:
                ledger.update()  # Another thread may have been given that memory meanwhile.
        texts = (text for guard, text in strays if not _common([guard.memory.span], ledger.claimed))
        return result, watch, next(texts, "")
    finally:
        device.synchronize()
        for memory, values in originals:
            memory.write(values)


def beside_views(arrays: Sequence[Buffer]) -> list[_Guard]:
    """Read the user's own elements next to each slice, before a first call can write them."""
    on_device = [each for each in arrays if not each.view.on_host]
    taken = [each.span for each in on_device]
    return [
        _Guard(buffer, memory := _memory(low, high), memory.read())
        for buffer in on_device[:MAX_GUARDED]
        for low, high in _without(_common(_beside(buffer), [allocation_of(buffer.array)]), taken)
    ]


def undo_strays(guards: Sequence[_Guard], outputs: Sequence[Buffer]) -> str:
    """Put back what was written next to an output, and return a sentence on that."""
    strays = [(g, text) for g in guards if g.array.overlaps(outputs) and (text := _stray_write(g))]
    for guard, _ in strays:
        guard.memory.write(guard.expected)
    return strays[0][1] if strays else ""


def _spoil_shared_memory() -> None:
    device = current()
    if not device.emulated:  # The emulator does so for every block.
        limits = device.limits
        geometry = geometry_of(limits.multiprocessors, 1024, limits.shared_bytes)
        builtin("measure/spoil_shared.cu", "spoil_shared").launch(geometry, geometry.shared // 4)


def _guards_of_lasting(
    lasting: list[Buffer], watched: Watched, allocations: list[Allocation]
) -> list[_Guard]:
    taken = [buffer.span for buffer in lasting]
    guards = []
    for number, buffer in enumerate(lasting[:MAX_GUARDED]):
        home = next((each for each in allocations if each.low <= buffer.low < each.high), None)
        if home is None:
            continue
        margins = [(home.low - home.before, home.low), (home.high, home.high + home.behind)]
        # The rest of an input's allocation may be read by right, as a stencil's border is.
        is_ours = buffer in watched.outputs and buffer.lies_within(watched.private)
        unused = [*margins, (home.low, home.high)] if is_ours else margins
        for low, high in _without(_common(_beside(buffer), unused), taken):
            # Every element reads as NaN or as a small negative integer, whatever its type.
            in_element = (np.arange(low, high) - buffer.low) % min(buffer.view.dtype.itemsize, 8)
            planted = np.where(in_element, POISON, POISON - 1 - number).astype(np.uint8)
            guards.append(_Guard(buffer, _memory(low, high), planted))
            taken.append((low, high))
    return guards


def _stray_write(guard: _Guard) -> str:
    (changed,) = np.nonzero(guard.memory.read() != guard.expected)
    if not changed.size:
        return ""
    array = guard.array
    addresses = guard.memory.low + changed
    elements = np.unique((addresses - array.low) // array.view.dtype.itemsize).size
    side = "before" if addresses[0] < array.low else "behind"
    name = array.name if guard.is_of_a_result else f"`{array.name}`"
    count = "an element" if elements == 1 else f"{elements} elements"
    return f"it writes outside its output: {count} {side} {name} changed"


def _memory(low: int, high: int) -> Buffer:
    """The driver's copies refuse bytes past an allocation's end. Strides make a kernel do them."""
    strides = None if current().emulated else (1,)
    return Buffer(View(low, (high - low,), np.dtype("uint8"), strides, None), "a guard")


def _beside(buffer: Buffer) -> list[AddressRange]:
    return [(buffer.low - WATCHED_BYTES, buffer.low), (buffer.high, buffer.high + WATCHED_BYTES)]


def _common(spans: Iterable[AddressRange], others: Sequence[AddressRange]) -> list[AddressRange]:
    pairs = ((max(a, c), min(b, d)) for a, b in spans for c, d in others)
    return [(low, high) for low, high in pairs if low < high]


def _without(spans: list[AddressRange], holes: Iterable[AddressRange]) -> list[AddressRange]:
    for start, end in holes:
        cut = [((low, min(high, start)), (max(low, end), high)) for low, high in spans]
        spans = [(low, high) for both in cut for low, high in both if low < high]
    return spans
