"""Warming contenders up, and finding which of the lasting arrays that they return are outputs.

An output is poisoned before each checked call, since it may still hold an earlier answer.
"""

from collections.abc import Sequence

from gpukit.check.entry import Raised
from gpukit.check.expected import Tolerances
from gpukit.check.harness.contender import Contender
from gpukit.check.matching import Matcher
from gpukit.device.arrays import POISON
from gpukit.device.buffers import Buffer, is_integer, names_of
from gpukit.device.current import current


def warm_up(contenders: Sequence[Contender], answer_is_fixed: bool) -> None:
    outputs: set[Buffer] = set()
    for each in contenders:
        with each.entry.dropping_out_on_error():
            each.warm_up(answer_is_fixed)
            outputs |= {b for b in _candidates(each) if b not in outputs and _fills(each, b)}
    for each in contenders:
        returned = list(each.returns.values())
        each.outputs += [buffer for buffer in returned if buffer in outputs]
        each.reach += each.outputs
        each.state.written |= outputs
        each.entry.updates_in_place = bool(each.updates)
        is_written = any(buffer.overlaps([*each.writes, *each.outputs]) for buffer in returned)
        if each.returns_nothing_else and each.returns_no_view and not is_written:
            rivals = [buffer for other in contenders if other is not each for buffer in other.reach]
            each.entry.unwritten = names_of(returned)
            is_tried = _candidates(each) == returned and not each.args
            each.entry.is_idle = is_tried and not any(b.overlaps(rivals) for b in returned)


def _candidates(contender: Contender) -> list[Buffer]:
    """Return what may be poisoned to see if it is written. Poison must reach no other state."""
    state, returned = contender.state, list(contender.returns.values())
    harmless = [*returned, *state.outputs, *state.private]
    if any(not each.overlaps(harmless) for each in contender.writes):
        return []
    if contender.rebinds and not contender.args:
        return []
    # Beside a part that was computed, one that is unchanged is an input that is passed on.
    changed = [buffer for buffer in returned if buffer.overlaps(contender.writes)]
    others = [*state.inputs, *state.outputs, *state.snapshot.state]
    return [
        buffer
        for buffer in changed or returned * contender.returns_nothing_else
        if (buffer.lies_within(state.private) or not buffer.view.on_host)
        and not buffer.overlaps(others)
    ]


def _fills(contender: Contender, buffer: Buffer) -> bool:
    state = contender.state
    state.restore()
    state.snapshot.save([buffer])
    contender.run()
    require_the_same = Matcher(buffer.view, Tolerances())
    try:
        if buffer.overlaps(contender.writes):  # Most work in place shows itself without poison.
            contender.run()
            require_the_same(buffer.view)
        state.restore()
        buffer.fill(0 if is_integer(buffer.view.dtype) else POISON)  # Integers may be indices.
        current().synchronize()
        contender.run()
        require_the_same(buffer.view)
    except (AssertionError, Raised):
        current().synchronize()  # After a device fault nobody can run, and this raises it.
        return False
    return True
