"""How good predicted roles are, and a baseline that knows only positions."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpukit.tagger.corpus import NO_ROLE, Example


def labelled_scores(
    examples: Sequence[Example], predicted: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Return precision, recall and F1 of roles, leaving out ``_`` and the predicate itself."""
    right = given = guessed = 0
    for example, roles in zip(examples, predicted, strict=True):
        for position, (gold, guess) in enumerate(zip(example.roles, roles, strict=True)):
            if position != example.predicate:
                given += gold != NO_ROLE
                guessed += guess != NO_ROLE
                right += gold == guess != NO_ROLE
    return {
        "precision": right / max(guessed, 1),
        "recall": right / max(given, 1),
        "F1": 2 * right / max(given + guessed, 1),
    }


def by_distance(train: Sequence[Example], test: Sequence[Example]) -> list[list[str]]:
    """Guess the commonest role at each distance from the predicate, wherever guessing it pays.

    ``_`` is commonest nearly everywhere, so taking it literally would score next to nothing.
    A role is guessed where its share passes a threshold, the one that is best on ``train``.
    """
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for example in train:
        for position, role in enumerate(example.roles):
            counts[position - example.predicate][role] += 1

    def predict(examples: Sequence[Example], threshold: float) -> list[list[str]]:
        table = {
            distance: role
            for distance, seen in counts.items()
            for role, count in reversed(seen.most_common())
            if role != NO_ROLE and count >= threshold * seen.total()
        }
        return [
            [table.get(n - e.predicate, NO_ROLE) for n in range(len(e.words))] for e in examples
        ]

    thresholds = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
    return predict(
        test, max(thresholds, key=lambda t: labelled_scores(train, predict(train, t))["F1"])
    )
