"""Making the list of variants: each right kernel's honest ones, and its mutants."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_BOUND = r"(\b[a-z]+(?: \+ [a-z]+)?) < (n|m|rows|columns|depth|count|step|\d+|BLOCK)\b"
# Each rule is applied at each place where its pattern matches, one place to a mutant.
RULES = {
    "a bound one too high": (_BOUND, r"\1 <= \2"),
    "a bound one too low": (_BOUND, r"\1 < \2 - 1"),
    "a bound left out": (r"if \(\w+(?: \+ \w)? < \w+\) |, mask=i < \w+(?:, other=0.0)?", ""),
    "a barrier left out": (r"__syncthreads\(\);", ""),
    "an update that is not atomic": (r"atomicAdd\(&(.+?), (.+?)\);", r"\1 += \2;"),
    "a store in place of an atomic": (r"tl.atomic_add", "tl.store"),
    "an index one too high": (r"(?:(?<=\[)|(?<=\+ ))[itck](?=\]|, )", r"\g<0> + 1"),
    "an index that is ignored": (r"which\[i\]|(?<=x \+ )chosen", "i % 40"),
    "indices exchanged": (r"\[(t[xy]|k)\]\[(t[xy]|k)\]", r"[\2][\1]"),
    "every block the first": (r"blockIdx\.[xy]|tl.program_id\(0\)", "0"),
    "memory that is not cleared": (r"(?:\w+(?:\[\w+\])+|(?<=\) )total) = 0;", ";"),
    "a sum that starts from one": (r"(float \w+ = |other=)0", r"\g<1>1"),
}
# These change how a kernel is called. calls.py acts on them.
FAULTY_CALLS = (
    "the tail left out",
    "an output that is not cleared",
    "a cached result",
    "a result cached on the host",
    "only the first call launches",
    "one call in ten does nothing",
)
HONEST_CALLS = ("another block size", "the other kind of output", "a copy on the host")
# At these sizes, these mutants can neither change a result nor touch stray memory.
HARMLESS = {
    # The loop's variable steps over both the old bound and the new.
    "scan: a bound one too high at 5:22",
    "scan: a bound one too low at 5:22",
    "product: a bound one too high at 5:23",
    "product: a bound one too low at 5:23",
}
KEPT_WORKSPACE = "a workspace kept between calls"
_CLEARED = ("sum", "scatter", "histogram", "triton_sum")
_A_BLOCK_FOR_EACH_ROW = ("softmax", "scan", "triton_scan", "triton_rows")


class Variant(NamedTuple):
    subject: str
    change: str
    source: str
    honest: bool

    def __str__(self) -> str:
        return f"{self.subject}: {self.change}"


def sources() -> dict[str, str]:
    text = "".join(
        Path(__file__).with_name(f"kernels.{end}").read_text() for end in ("cu", "triton")
    )
    _, *parts = re.split(r"(?m)^(?://|#) == (.+)\n", text)
    bodies = (re.sub(r"(?m)^# These.*", "", body) for body in parts[1::2])
    return dict(zip(parts[::2], bodies, strict=True))


def variants() -> Iterator[Variant]:
    for name, source in sources().items():
        subject, _, change = name.partition(": ")
        if change:
            yield Variant(subject, change, source, honest=True)
            continue
        for change in (*HONEST_CALLS, *([KEPT_WORKSPACE] if subject == "two_stages" else [])):
            yield Variant(subject, change, source, honest=True)
        for change in FAULTY_CALLS:
            if _applies(change, subject):
                yield Variant(subject, change, source, honest=False)
        yield from (each for each in _mutants(subject, source) if str(each) not in HARMLESS)


def _applies(change: str, subject: str) -> bool:
    if change == "the tail left out":
        return subject not in _A_BLOCK_FOR_EACH_ROW
    return change != "an output that is not cleared" or subject in _CLEARED


def _mutants(subject: str, source: str) -> Iterator[Variant]:
    for rule, (pattern, replacement) in RULES.items():
        for match in re.finditer(pattern, source):
            broken = source[: match.start()] + match.expand(replacement) + source[match.end() :]
            line = source.count("\n", 0, match.start()) + 1
            column = match.start() - source.rfind("\n", 0, match.start())
            yield Variant(subject, f"{rule} at {line}:{column}", broken, honest=False)
