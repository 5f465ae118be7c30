"""Warming contenders up, which shows what each changes, sets up once, and returns.

Some of the lasting arrays that they return are outputs. An output is poisoned before each checked
call, since it may still hold an earlier answer.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpukit.check.entry import Raised, WrongResult
from gpukit.check.harness import guards, pytorch
from gpukit.check.harness.arguments import Variation
from gpukit.check.harness.bindings import Binding, grown_among
from gpukit.check.harness.contender import Contender
from gpukit.check.harness.parts import Signature, buffers_in, parts_of, signature_of
from gpukit.check.matching import Matcher
from gpukit.check.tolerance import Expected, Tolerances
from gpukit.device.arrays import POISON, view_of
from gpukit.device.buffers import Buffer, buffers_of, is_integer, names_of
from gpukit.device.current import current


def warm_up(contenders: Sequence[Contender], answer_is_fixed: bool) -> None:
    outputs: set[Buffer] = set()
    for each in contenders:
        with each.entry.dropping_out_on_error():
            _first_call(each, answer_is_fixed)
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


def _first_call(contender: Contender, answer_is_fixed: bool) -> None:
    """Make a first call, which is not judged, and learn what it changes and returns."""
    state = contender.state
    state.restore()
    neighbours = guards.beside_views([b for b in contender.reach if b not in state.private])
    before = _signatures_of_state(contender)
    result = contender.run()
    state.dirty = state.snapshot.changed()  # A rival's first call may have made more arrays.
    _note_changed_state(contender, before)
    contender.writes = set(state.dirty)
    contender.reach += contender.writes.difference(contender.reach)
    contender.entry.switched = pytorch.switched_since(state.settings)
    state.any_switches |= bool(contender.entry.switched)
    if result is None and contender.args and not state.results:
        contender.writes = contender.writes or _written_on_other_inputs(contender)
        state.results = state.arguments.names_over([*contender.writes, *state.outputs])
        result = contender.result_in_args()
    with suppress(Raised):
        state.snapshot.variables.sort_out(lambda: _call_again(contender))
    rebound = state.snapshot.rebound()
    contender.rebinds = bool(rebound) or state.snapshot.has_opaque_state
    _doubt_if_it_trains_the_original(contender, rebound)
    _keep_what_it_set_up(contender, rebound, result, answer_is_fixed)
    state.written |= {*contender.writes, *contender.outputs}
    _note_what_it_returns(contender, result)
    if stray := guards.undo_strays(neighbours, [*contender.returns.values(), *contender.outputs]):
        raise WrongResult("stray_write", stray)


def _signatures_of_state(contender: Contender) -> dict[str, Signature]:
    return {name: signature_of(each) for name, each in contender.state_in_args(every=True).items()}


def _note_changed_state(contender: Contender, before: dict[str, Signature]) -> None:
    after = _signatures_of_state(contender)
    contender.stateful = [name for name in after if after[name] != before[name]]
    holders = list(contender.state.arguments.stateful)
    if len(holders) == 1 and holders[0] in contender.stateful:
        was, now, parts = (each[holders[0]] for each in (before, after, contender.state_in_args()))
        changed = (n for n in now if now[n] != was.get(n) and not n.endswith(".grad"))
        moved = (name for name in changed if not _is_only_rounded(contender, parts[name]))
        contender.entry.changes_the_module = next(moved, "")


def _is_only_rounded(contender: Contender, part: Any) -> bool:
    """A weight that is merged with an adapter and taken apart again has other last bits."""
    saved = [contender.state.snapshot.values.get(each) for each in buffers_in({"": part})]
    return any(
        was and not Expected(was, Tolerances()).compare(view_of(part, "")).off for was in saved
    )


def _written_on_other_inputs(contender: Contender) -> set[Buffer]:
    """An output that holds the answer from an earlier call does not show that it is written."""
    state = contender.state
    written: set[Buffer] = set()
    of_floats = [each for each in ("scaled", "reversed") if each in contender.entry.alterable]
    for alteration in () if contender.stateful or state.outputs else of_floats:
        with suppress(Raised), contender.turn():
            state.snapshot.mark_written(state.arguments.alter(Variation(alteration)))
            _, written = contender.run_watching(state.private)
        state.restore()
        _call_again(contender)
        if written:
            break
    return written


def _doubt_if_it_trains_the_original(contender: Contender, rebound: list[Binding]) -> None:
    """The optimizer's copy would get no gradients, and a step that is left out would pass."""
    if not (contender.args and contender.state.arguments.stateful):
        return
    tensors = buffers_of(("", each.holder) for each in rebound)
    changed = {*tensors, *contender.writes.intersection(contender.state.snapshot.state)}
    if own := [buffer for buffer in contender.state.originals if buffer in changed]:
        contender.entry.doubt = (
            "changes_input",
            (
                f"it changes your own {names_of(own)}, and not the copy that it is given: "
                "reach them only through its arguments, or leave out args="
            ),
        )


def _call_again(contender: Contender) -> None:
    """Carry on from the last call, with nothing put back."""
    contender.state.dirty = None
    contender.run()


def _keep_what_it_set_up(
    contender: Contender, rebound: list[Binding], result: Any, is_fixed: bool
) -> None:
    """A new optimizer's state, or a module's table, is made once and is no part of a step.

    It is told from state, such as a cache that grows, by a second call that carries on from
    the first and leaves the same arrays in the same places. A third must do so too with all
    else put back, as it will be for later calls, and if the answer is fixed must still give it.
    """
    snapshot = contender.state.snapshot
    if not (grown := {each: each.contents() for each in grown_among(rebound)}):
        return

    def settled() -> list[Binding]:
        unsettled = {
            id(binding.owner)
            for binding, contents in grown.items()
            if list(map(id, contents)) != list(map(id, binding.contents()))
        }
        return [binding for binding in grown if id(binding.owner) not in unsettled]

    first = signature_of(parts_of(result))
    with suppress(Raised):  # These calls are gpukit's own idea, so an error is not the user's.
        _call_again(contender)
        if not (kept := settled()):
            return
        others = [each for each in snapshot.rebound() if each not in kept]
        snapshot.restore(contender.writes, [*others, *snapshot.generators.values()])
        third = signature_of(parts_of(contender.run()))
        if set(kept) <= set(settled()) and (third == first or not is_fixed):
            for binding in kept:
                arrays = snapshot.adopt(binding)
                contender.writes.update(arrays)
                contender.reach += arrays


def _note_what_it_returns(contender: Contender, result: Any) -> None:
    state = contender.state
    state.restore()
    known = list(state.snapshot.values)
    held = [*contender.save_what_it_reaches(), *state.arguments.arrays.items()]
    contender.entry.keeps = names_of(each for each in contender.reach if not each.overlaps(known))
    parts = parts_of(result)
    for name, part in parts.items():
        for buffer in buffers_in({name: part}):
            if holder := next((each for each in contender.reach if each.overlaps([buffer])), None):
                buffer.name = holder.name  # Messages use the name of the user's variable.
                contender.returns[name] = buffer
    contender.returns_nothing_else = bool(parts) and len(contender.returns) == len(parts)
    contender.returns_no_view = {*map(id, parts.values())} <= {id(each) for _, each in held}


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
