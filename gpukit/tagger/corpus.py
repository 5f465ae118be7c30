"""Sentences with semantic roles, from the English Universal Proposition Bank or files like it.

Its labels are the work of the PropBank and Universal Dependencies English Web Treebank annotators,
merged by the Universal Propositions project, and licensed under CDLA-Sharing-1.0.
"""

import bz2
import gzip
import lzma
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from conllu.exceptions import ParseException
from conllu.parser import parse_id_value, parse_line

from gpukit import files

with warnings.catch_warnings(action="ignore"):  # In a notebook, its progress bar asks for widgets.
    import pooch

NO_ROLE = "_"
_NAME = "en_ewt-up-dev.conllu"
_URL = (
    "https://raw.githubusercontent.com/UniversalPropositions/UP-1.0/"
    f"b955f2aa8295834fcd0256c131de641116a8443a/UP_English-EWT/{_NAME}"
)
_SHA256 = "70588297850e6ce287d220dc1c24f4511268eb7c9000b9aa93ab9d2a56224c6a"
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
    description: str


def load(folder: str = "") -> Corpus:
    """Read the folder's files that have ``dev`` in their name.

    With no folder, the published file is fetched once. If that fails, sentences are generated.
    """
    if folder:
        return Corpus(_read_folder(Path(folder)), f"the files in {Path(folder).resolve().name}")
    try:
        path = pooch.retrieve(_URL, _SHA256, _NAME, files.cache_folder("corpus"))
    except OSError:
        return generated()
    return Corpus(read(Path(path)), "the English Universal Proposition Bank")


def _read_folder(folder: Path) -> list[Example]:
    paths = [
        path
        for path in sorted(folder.glob("*dev*.conllu*"))
        if path.suffix in _OPENERS and not path.name.startswith(".")
    ]
    # A file that is there both plain and compressed counts once.
    distinct = {path.name.partition(".conllu")[0]: path for path in paths}
    examples = [example for path in distinct.values() for example in read(path)]
    if not examples:
        raise ValueError(f"{folder} has no *dev*.conllu file with a predicate in it")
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

    examples = [example() for _ in range(count)]
    return Corpus(examples, "generated sentences, since the corpus could not be fetched")


# A model gets examples as padded arrays of the discussion's eight features.

# The features are the word, five words round the predicate, the predicate, and a mark on the five.
FEATURES = 8
UNKNOWN, BEYOND, UNMARKED, MARKED = range(4)  # These are the first rows of the table of embeddings.
STEP_MULTIPLE = 8  # Batches are padded to few distinct lengths, so that few graphs serve them all.


class Batch(NamedTuple):
    features: np.ndarray  # Its shape is (time, batch, FEATURES).
    tags: np.ndarray
    lengths: np.ndarray


class Vocabulary:
    """What occurs once in training counts as unknown, so that the model meets such words."""

    def __init__(self, examples: Sequence[Example]) -> None:
        sentences = dict.fromkeys(tuple(example.words) for example in examples)
        counts = Counter(("word", word.lower()) for words in sentences for word in words)
        counts.update(("lemma", example.lemma) for example in examples)
        known = [key for key, count in counts.items() if count > 1]
        self._rows = {key: row for row, key in enumerate(known, start=MARKED + 1)}
        self.size = MARKED + 1 + len(known)
        self.labels = sorted({role for example in examples for role in example.roles})

    def encode(self, example: Example) -> np.ndarray:
        """Return a row for each word: its features, and then its tag."""
        words = [self._rows.get(("word", word.lower()), UNKNOWN) for word in example.words]
        at = example.predicate
        rows = np.empty((len(words), FEATURES + 1), np.int32)
        rows[:, 0] = words
        rows[:, 1:6] = [BEYOND, BEYOND, *words, BEYOND, BEYOND][at : at + 5]
        rows[:, 6] = self._rows.get(("lemma", example.lemma), UNKNOWN)
        rows[:, 7] = np.where(abs(np.arange(len(words)) - at) <= 2, MARKED, UNMARKED)
        rows[:, 8] = [self.labels.index(role) for role in example.roles]
        return rows


def pad(encoded: Sequence[np.ndarray], size: int) -> Batch:
    """A short batch is filled with sequences of length 0."""
    time = -(-max(map(len, encoded)) // STEP_MULTIPLE) * STEP_MULTIPLE
    rows = np.zeros((time, size, FEATURES + 1), np.int32)
    lengths = np.zeros(size, np.int32)
    for column, sequence in enumerate(encoded):
        rows[: len(sequence), column] = sequence
        lengths[column] = len(sequence)
    return Batch(rows[..., :FEATURES], rows[..., FEATURES], lengths)


def shuffled(encoded: Sequence[np.ndarray], size: int, seed: int) -> Iterator[Batch]:
    """Yield batches without end, in a new order on each pass."""
    rng = np.random.default_rng(seed)
    while True:
        order = rng.permutation(len(encoded))
        for first in range(0, len(order), size):
            yield pad([encoded[n] for n in order[first : first + size]], size)
