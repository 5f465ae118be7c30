"""Sentences with semantic roles, from the English Universal Proposition Bank or files like it.

Its labels are the work of the PropBank and Universal Dependencies English Web Treebank annotators,
merged by the Universal Propositions project, and licensed under CDLA-Sharing-1.0.
"""

import bz2
import gzip
import lzma
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from conllu.exceptions import ParseException
from conllu.parser import parse_id_value, parse_line

from gpukit import files

with warnings.catch_warnings(action="ignore"):  # In a notebook, its progress bar asks for widgets.
    import pooch

NO_ROLE = "_"
_URL = (
    "https://raw.githubusercontent.com/UniversalPropositions/UP-1.0/"
    "b955f2aa8295834fcd0256c131de641116a8443a/UP_English-EWT/"
)
_SHA256 = {
    "dev": "70588297850e6ce287d220dc1c24f4511268eb7c9000b9aa93ab9d2a56224c6a",
    "test": "f511b4b39cf9525945fbb89660757b401d339d2deee805a36c3b4fc9ea2cd8b7",
}
_OPENERS: dict[str, Any] = {".conllu": open, ".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_SENSE = 10  # A predicate's sense is in this column. A column of roles for each predicate follows.


class Example(NamedTuple):
    """One sentence with one of its predicates."""

    words: list[str]
    predicate: int
    lemma: str
    roles: list[str]


class Corpus(NamedTuple):
    train: list[Example]
    test: list[Example]
    description: str
    generated: bool = False


def load(folder: str = "") -> Corpus:
    """Train on the files with ``dev`` in their name, and test on those with ``test``.

    With no folder, the published files are fetched once. If that fails, sentences are generated.
    """
    if folder:
        train, test = (_read_split(Path(folder), split) for split in ("dev", "test"))
        return Corpus(train, test, f"the files in {Path(folder).resolve().name}")
    try:
        train, test = (read(_fetch(split)) for split in ("dev", "test"))
    except OSError:
        return generated()
    return Corpus(train, test, "the English Universal Proposition Bank")


def _fetch(split: str) -> Path:
    name = f"en_ewt-up-{split}.conllu"
    return Path(pooch.retrieve(_URL + name, _SHA256[split], name, files.cache_folder("corpus")))


def _read_split(folder: Path, split: str) -> list[Example]:
    paths = [
        path
        for path in sorted(folder.glob(f"*{split}*.conllu*"))
        if path.suffix in _OPENERS and not path.name.startswith(".")
    ]
    # A file that is there both plain and compressed counts once.
    distinct = {path.name.partition(".conllu")[0]: path for path in paths}
    examples = [example for path in distinct.values() for example in read(path)]
    if not examples:
        raise ValueError(f"{folder} has no *{split}*.conllu file with a predicate in it")
    return examples


def read(path: Path) -> list[Example]:
    examples: list[Example] = []
    sentence: list[tuple[int, list[str]]] = []
    for number, line in _lines(path):
        if not line:
            examples += _examples(path, sentence)
            sentence = []
        elif not line.startswith("#") and (cells := _token(path, number, line, len(sentence) + 1)):
            sentence.append((number, cells))
    return examples + _examples(path, sentence)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with _OPENERS[path.suffix](path, "rb") as file:
            for number, raw in enumerate(file, start=1):
                yield number, raw.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{path}, line {number}: not UTF-8 text") from None
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}, line {number + 1}: cannot be read: {error}") from None


def _token(path: Path, number: int, line: str, expected: int) -> list[str] | None:
    """Return a line's cells, or None for a range such as 3-4 or an empty node such as 8.1."""
    fields = ["id", *map(str, range(line.count("\t")))]
    try:
        identity, *cells = parse_line(
            line, fields, {"id": lambda row, _: parse_id_value(row[0])}
        ).values()
    except ParseException as error:
        raise ValueError(f"{path}, line {number}: {error}") from None
    if isinstance(identity, tuple):
        return None
    if identity != expected:
        raise ValueError(f"{path}, line {number}: expected word {expected}, found {identity}")
    if len(cells) + 1 < _SENSE:
        raise ValueError(f"{path}, line {number}: expected at least {_SENSE} columns between tabs")
    return ["", *cells]


def _examples(path: Path, sentence: list[tuple[int, list[str]]]) -> list[Example]:
    rows = [cells for _, cells in sentence]
    predicates = [
        n for n, cells in enumerate(rows) if cells[_SENSE : _SENSE + 1] not in ([], [NO_ROLE])
    ]
    columns = _SENSE + 1 + len(predicates)
    for number, cells in sentence if predicates else ():
        if len(cells) != columns:
            raise ValueError(
                f"{path}, line {number}: {len(cells)} columns, but a sentence with "
                f"{len(predicates)} predicates needs {columns}"
            )
    words = [cells[1] for cells in rows]
    return [
        Example(words, position, rows[position][2], [cells[column] for cells in rows])
        for column, position in enumerate(predicates, start=_SENSE + 1)
    ]


def generated(count: int = 5000) -> Corpus:
    """Make random words and roles, in sentences as long as real ones. They serve only to time."""
    rng = np.random.default_rng(0)

    def example() -> Example:
        length = int(np.clip(rng.gamma(2.8, 7.5), 2, 80))
        words = [f"w{n % 5000}" for n in rng.zipf(1.3, length)]
        roles = [f"r{n}" if n < 45 else NO_ROLE for n in rng.integers(0, 300, length)]
        predicate = int(rng.integers(length))
        return Example(words, predicate, words[predicate], roles)

    train, test = ([example() for _ in range(count)] for _ in range(2))
    return Corpus(train, test, "generated sentences, since the corpus could not be fetched", True)
