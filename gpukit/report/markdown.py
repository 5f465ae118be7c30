"""Markdown to paste into a pull request, in which every label stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from IPython.display import Markdown


def as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(as_text, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def differences(aspects: Mapping[str, tuple[str, str]]) -> Markdown:
    """Show the original beside this experiment, with a row of two texts for each aspect."""
    rows = ([aspect, theirs, ours] for aspect, (theirs, ours) in aspects.items())
    return Markdown(table(["What", "The original", "Here"], rows))
