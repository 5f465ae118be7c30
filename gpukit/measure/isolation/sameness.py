"""Showing that two sides were given the same inputs, or refusing to compare them."""

from collections.abc import Sequence
from typing import NamedTuple

from gpukit.errors import UsageError


class Input(NamedTuple):
    """This describes an array as it was when a side's function had made it."""

    name: str
    layout: tuple[tuple[int, ...], str]  # These are its shape and its dtype.
    fingerprint: int
    is_written: bool


def require_same(
    names: tuple[str, str], one: Sequence[Input], other: Sequence[Input], results_agree: bool
) -> bool:
    """Refuse inputs that differ. Return False if there is no input by which to tell.

    A revision may keep an input in a form of its own, as it does with packed or transposed weights.
    So inputs may differ if the results agree, which they would not on other numbers.
    """
    written = {(each.name, each.layout) for each in (*one, *other) if each.is_written}
    mine, theirs = ([i for i in side if (i.name, i.layout) not in written] for side in (one, other))
    common = {each.fingerprint for each in mine} & {each.fingerprint for each in theirs}
    unmatched = [
        [each for each in side if each.fingerprint not in common] for side in (mine, theirs)
    ]
    for first in unmatched[0]:
        for second in unmatched[1]:
            is_counterpart = first.layout == second.layout or first.name == second.name
            if not results_agree and (is_counterpart or not common):
                raise UsageError(
                    f"{names[0]} and {names[1]} got different inputs: `{first.name}` differs. "
                    "Make them from the function's seed, or with a library's global generator, "
                    "before any code that differs between the two draws from that."
                )
    return bool(common)
