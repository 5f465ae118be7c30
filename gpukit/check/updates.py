"""Comparing the plain arguments that the reference updates beside its result.

A fused Adam may return the right weights, and forget to store its moments. But the reference may
also merely spoil an input that nobody needs again, so a rival that differs is unchecked, not wrong.
"""

from collections.abc import Sequence
from contextlib import suppress

from gpukit.check.entry import Raised
from gpukit.check.harness.arguments import Arguments
from gpukit.check.harness.contender import Contender
from gpukit.check.harness.parts import parts_of, signature_of
from gpukit.check.tolerance import Expected, Tolerances

Updates = dict[str, Expected]  # This has arguments by name, as one call leaves them.


def compare_updates(reference: Contender, rivals: Sequence[Contender], given: Tolerances) -> None:
    may_update = reference.args and (reference.rebinds or reference.writes)
    updates = _updates_of(reference, given) if rivals and may_update else {}
    for rival in rivals if updates else ():
        with rival.entry.dropping_out_on_error():
            rival.call()
            if names := _differing(rival.state.arguments, updates):
                rival.entry.leave_unchecked(
                    "other_state",
                    f"it does not update `{names[0]}` as the reference does: "
                    "return that if it counts, or else name it in inputs=",
                )


def _updates_of(reference: Contender, given: Tolerances) -> Updates:
    """State is changed further by a second call, which leaves scratch space as the first did."""
    state = reference.state
    with suppress(Raised), reference.turn():
        if not (changed := _changed_by_a_call(reference, given)):
            return {}
        # An index that moved on could take the second call out of bounds.
        integers = (each for each in reference.writes if not each.holds_floats)
        state.snapshot.restore(integers, state.snapshot.generators.values())
        reference.run()
        return {name: changed[name] for name in _differing(state.arguments, changed)}
    return {}


def _changed_by_a_call(reference: Contender, given: Tolerances) -> Updates:
    """Leave out what is compared as a result or a module's state, or is named in ``inputs``."""
    state, snapshot = reference.state, reference.state.snapshot
    left_out = [*reference.returns.values(), *state.outputs, *state.inputs, *snapshot.state]
    before = {
        name: snapshot.values[each]
        for name, each in state.arguments.floats().items()
        if each in snapshot.values and not each.overlaps(left_out)
    }
    returned = signature_of(parts_of(reference.run())).values()
    changed = {}
    for name, buffer in state.arguments.floats().items():
        if name in before and buffer.view.shape == before[name].shape:
            old, new = signature_of({"old": before[name], "new": buffer.view}).values()
            if new not in (old, *returned):
                changed[name] = Expected(buffer.view, given)
                changed[name].update = changed[name].compare(before[name])
    return changed


def _differing(arguments: Arguments, updates: Updates) -> list[str]:
    now = {name: each.view for name, each in arguments.floats().items()}
    return [
        name
        for name, want in updates.items()
        if name not in now or now[name].shape != want.shape or want.compare(now[name]).off
    ]
