"""Examples as padded arrays of the discussion's eight features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpukit.tagger.corpus import Example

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
