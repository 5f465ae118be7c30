"""The reference's result as a check, with as much room for rounding as the reference itself needs.

Most results are within the default tolerance. Only when one is not is the reference called again,
to measure that room: as it is, in float64, and on inputs that are rounded once more.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Protocol

from gpukit.check import tolerance
from gpukit.check.comparing import Differences
from gpukit.check.entry import Entry, Raised
from gpukit.check.harness.arguments import AS_GIVEN, Variation
from gpukit.check.harness.contender import CallResult
from gpukit.check.harness.parts import Parts
from gpukit.check.matching import (
    GIVE_RTOL,
    NARROWER,
    NARROWER_OR_ARGS,
    Inconclusive,
    Matcher,
    Misses,
    Views,
    may_be_narrower,
)
from gpukit.check.tolerance import Expected, Tolerances, is_small
from gpukit.device.arrays import View, view_of
from gpukit.device.buffers import Buffer, is_integer, saved
from gpukit.device.current import current

REPEATS = 3
NUDGES = (1, 2)
SHRINKS_TO = 0.05  # In float64, a difference that is only rounding shrinks below this share.


class Callee(Protocol):
    """What the check needs of a contender, be that in this process or in another."""

    entry: Entry

    def call(self, variation: Variation = AS_GIVEN) -> CallResult: ...

    def before_call(self, variation: Variation) -> CallResult: ...


class Excused(Inconclusive):
    """The result differs for a reason that has been shown to be no fault, so it is right."""


def attempt(callee: Callee, variation: Variation) -> CallResult | None:
    """Return None if the contender refuses these inputs, or they do not fit."""
    with suppress(Raised, MemoryError), warnings.catch_warnings(action="ignore"):
        return callee.call(variation)
    current().synchronize()  # After a device fault nobody can run, and this raises it.
    return None


class Answer(Matcher):
    def __init__(
        self,
        reference: Callee,
        outcome: CallResult,
        given: Tolerances,
        variation: Variation = AS_GIVEN,
    ) -> None:
        super().__init__(outcome.returned, given)
        self.reference = reference
        self.variation = variation
        self.signature = outcome.signature
        self.is_a_contender = False
        self.inputs: list[Buffer] = []  # The reference reads these, if it is in this process.
        self._exact: dict[str, Expected] = {}
        self._is_exact_near = False
        self._has_measured = not given.are_default
        self._state = {name: list(parts) for name, parts in outcome.state.items()}
        returned = [outcome.signature[name] for name in self.wanted]
        for parts in outcome.state.values():
            # A gradient that is also returned is compared there, wherever a rival has it from.
            mine = {
                n: p
                for n, p in parts.items()
                if not (_is_grad(n) and outcome.signature[n] in returned)
            }
            self.wanted |= {name: Expected(part, given) for name, part in mine.items()}
        if outcome.state or reference.entry.updates_in_place:
            self._note_updates(reference.before_call(variation))

    def _note_updates(self, before: CallResult) -> None:
        for name, part in (before.returned | before.left).items():
            want, view = self.wanted.get(name), view_of(part, name)
            if want and want.shape == view.shape and not _is_grad(name):
                update = want.compare(view)
                if name not in before.returned or is_small(update):
                    want.update = update
        # After a step it is the weights that count, since the gradients may have been cleared.
        for names in self._state.values():
            weights = (
                self.wanted.get(name.removesuffix(".grad")) for name in names if _is_grad(name)
            )
            if any(each and each.update and each.update.largest_gap for each in weights):
                for name in filter(_is_grad, names):
                    self.wanted.pop(name, None)

    def views_of(self, outcome: CallResult, with_state: bool = True) -> Views:
        parts = self.paired(outcome.returned)
        # A rival may have a module or an optimizer of its own among the arguments.
        spare = [each for name, each in outcome.state.items() if name and name not in self._state]
        for holder, names in self._state.items() if with_state else ():
            left = outcome.state.get(holder)
            if left is None and holder and spare:
                left = _renamed(spare.pop(0), names, holder)
            for name in (each for each in names if each in self.wanted):
                if name in (left or {}):
                    parts[name] = (left or {})[name]
                elif _is_grad(name):
                    raise Inconclusive(f"it leaves no `{name}`, as the reference does: return that")
                elif left is not None:
                    raise AssertionError(f"it leaves no `{name}`, as the reference does")
                elif not (update := self.wanted[name].update) or update.largest_gap:
                    raise AssertionError(
                        f"it leaves `{name}` as it was, which the reference changes"
                    )
        return {name: view_of(part, "result") for name, part in parts.items()}

    def judge(self, callee: Callee, outcome: CallResult, is_first: bool = True) -> float:
        """Return the error, or raise AssertionError. Of a later call only the result is judged."""
        changed = callee.entry.changes_the_module
        if changed and self.is_a_contender and not self.reference.entry.changes_the_module:
            raise AssertionError(
                f"it changes `{changed}`, which the reference leaves as it is. "
                "If that is meant, do it before the race, to a module of its own"
            )
        found = self.views_of(outcome, with_state=is_first)
        is_narrower = self.is_a_contender or may_be_narrower(self.paired(outcome.returned))
        error, misses = self.compare(found)
        if not misses:
            return error
        if not self.given.are_default:
            raise self.refusal(found, misses, "")
        found = {name: saved(view) for name, view in found.items()}  # Calls would overwrite them.
        if callee is not self.reference and self.measure_rounding():
            error, misses = self.compare(found)
            if not misses:
                return error
        doubt = NARROWER if callee.entry.alterable else NARROWER_OR_ARGS
        if self._exact and all(self._is_exact(name, view) for name, view in found.items()):
            raise Excused("it gives what the reference does in float64")
        is_finite = not any(each.not_finite for each in misses.values())
        if is_first and is_finite and callee is not self.reference:
            doubt = self._try_in_float64(callee, found, misses) or doubt
            self._allow_for_other_draws(outcome, misses)
        may_doubt = is_narrower or bool(outcome.state)
        raise self._ties(found, misses) or self.refusal(found, misses, doubt * may_doubt)

    def measure_rounding(self) -> bool:
        """Give each part a standard. Return False if that had been done already."""
        if self._has_measured:
            return False
        self._has_measured = True
        samples = {name: [want.view] for name, want in self.wanted.items()}
        undefined = set()  # An operator may return a part that it never writes, such as a seed.
        for variation, views in self._samples():
            for name, view in views.items():
                samples[name].append(saved(view))
                if variation == self.variation and not self.is_near({name: view}):
                    undefined.add(name)
        wide = self._in_float64()
        self._exact = {name: Expected(view, self.given) for name, view in wide.items()}
        # A raw kernel reads doubles as floats, and gives nonsense.
        self._is_exact_near = bool(wide) and self.is_near(wide)
        for name, want in self.wanted.items():
            exact = self._exact[name] if self._is_exact_near and name in wide else want
            self.standards[name] = tolerance.measured_standard(exact, samples[name])
            if name in undefined and is_integer(want.dtype):
                self.standards[name] = tolerance.Standard(want, tolerance.Error(1))
        return True

    def _samples(self) -> Iterator[tuple[Variation, Views]]:
        entry = self.reference.entry
        again = [self.variation] * REPEATS
        again += [self.variation._replace(nudge=seed) for seed in NUDGES if entry.alterable]
        for variation in again:
            with suppress(AssertionError):
                outcome = attempt(self.reference, variation)
                if outcome and self.is_near(views := self.views_of(outcome)):
                    yield variation, views

    def _in_float64(self) -> Views:
        """Dropout would draw another mask in float64."""
        entry = self.reference.entry
        if not entry.alterable or entry.uses_rng:
            return {}
        torch = "torch._dynamo" in sys.modules and sys.modules["torch"]
        with torch.compiler.set_stance("force_eager") if torch else nullcontext():
            outcome = attempt(self.reference, self.variation._replace(in_float64=True))
        with suppress(AssertionError):
            views = self.views_of(outcome) if outcome else {}
            if all(view.shape == self.wanted[name].shape for name, view in views.items()):
                return views
        return {}

    def is_near(self, found: Views) -> bool:
        """Say whether most of it is as near to the answer as rounding could leave it."""
        near = far = 0
        for name, view in found.items():
            off = self.wanted[name].compare(view)
            error = (
                off.off / max(view.size, 1)
                if is_integer(view.dtype)
                else tolerance.relative_error(off)
            )
            near += view.size * (error <= tolerance.MAX_ERROR)
            far += view.size * (not error <= tolerance.MAX_ERROR)
        return near >= far

    def _is_exact(self, name: str, found: View) -> bool:
        exact = self._exact[name]
        noise = tolerance.error_of(self.wanted[name].view, exact).typical / 100
        error = tolerance.error_of(found, exact, noise if math.isfinite(noise) else 0)
        return not error.typical if is_integer(found.dtype) else error.local <= 1

    def _try_in_float64(self, callee: Callee, found: Views, misses: Misses) -> str:
        """Raise Inconclusive if the difference vanishes in float64. If it stays, say so."""
        if not (self._is_exact_near and callee.entry.alterable):
            return ""
        try:
            outcome = attempt(callee, self.variation._replace(in_float64=True))
            wide = self.views_of(outcome) if outcome else {}
            errors = [
                [
                    tolerance.error_of(each[name], self._exact[name]).typical
                    for each in (wide, found)
                ]
                for name in misses
                if wide
            ]
        except AssertionError:
            return ""
        if not all(in_float64 <= SHRINKS_TO * as_given for in_float64, as_given in errors):
            return (
                "It differs in float64 too, so it is wrong unless it casts to a narrower type "
                f"itself. If it does, {GIVE_RTOL}"
            )
        if not errors:
            return ""
        gaps, squares = (
            sum(getattr(each, n) for each in misses.values()) for n in ("squared_gaps", "squares")
        )
        error = tolerance.relative_error(Differences(squared_gaps=gaps, squares=squares))
        how = f"it has a relative error of {error:.2g}, and agrees in float64"
        returned = {name: each for name, each in misses.items() if not self.wanted[name].update}
        if not returned or isinstance(self.refusal(found, returned, NARROWER), Inconclusive):
            raise Excused(how)
        raise Inconclusive(f"{how}: if that will do, {GIVE_RTOL}")

    def _allow_for_other_draws(self, outcome: CallResult, misses: Misses) -> None:
        """It draws the same numbers if a part that depends on them is the same in both."""
        other = self.reference.entry.uses_rng and attempt(
            self.reference, self.variation._replace(other_draws=True)
        )
        random = {
            n for n, mark in self.signature.items() if other and other.signature.get(n) != mark
        }
        is_shared = any(self.signature[name] in outcome.signature.values() for name in random)
        if random >= set(misses) and not is_shared:
            raise Inconclusive(
                "the result is random, and it may draw other numbers than the reference: "
                "check it with dropout and its like switched off"
            )

    def _ties(self, found: Views, misses: Misses) -> Inconclusive | None:
        """Indices may differ where values tie. That is certain if they pick equal inputs."""
        pairs = [(self.wanted[name], found[name]) for name in misses]
        if not (
            self.is_a_contender and all(is_integer(each.dtype) for pair in pairs for each in pair)
        ):
            return None
        inputs = [each.view for each in self.inputs]
        if all(tolerance.picks_equal_values(*pair, inputs) for pair in pairs):
            return Excused("its indices differ only among values that tie")
        has_values = any(not is_integer(each.dtype) for each in self.wanted.values())
        has_floats = any(not is_integer(each.dtype) for each in inputs)
        share = 0.5 if has_values else tolerance.MAX_FLIPPED * has_floats
        if any(each.off > share * found[name].size for name, each in misses.items()):
            return None
        return Inconclusive(
            f"{self.label(next(iter(misses)))}its integers differ as indices do where values "
            "nearly tie: return the values alone, or give a check of your own"
        )


def _is_grad(name: str) -> bool:
    return name.endswith(".grad")


def _renamed(state: Parts, names: list[str], holder: str) -> Parts:
    """Give the parts of a rival's own module or optimizer the names of the reference's."""
    renamed: Parts = {}
    for grads in (False, True):
        ours = [name for name in names if _is_grad(name) == grads]
        theirs = [part for name, part in state.items() if _is_grad(name) == grads]
        if len(ours) == len(theirs):
            renamed |= zip(ours, theirs, strict=True)
        elif not grads:
            raise Inconclusive(f"what it changes is unlike `{holder}`: leave both out of args")
    return renamed
