"""Each verdict is linked to a figure that shows the cases behind it."""

from collections.abc import Callable

from gpukit.report.figures import times_behind
from gpukit.results.claims import Verdict
from gpukit.results.evidence import Used
from gpukit.results.record import Case

# This gives the keys of the cases that each figure shows, by its anchor, in the order of drawing.
Figures = dict[str, set[str]]


def link(
    verdict: Verdict, evidence: Used, figures: Figures, earlier: int, show: Callable[..., None]
) -> None:
    """Choose the last figure before the verdict that has its cases, or else a later one.

    ``earlier`` counts the figures that were drawn before the verdict. If no figure will do,
    ``show`` draws one and adds it to ``figures``.
    """
    used = [(case, name) for case, name in evidence if isinstance(case, Case)]
    keys = {case.key for case, _ in used}
    if not (verdict.measured and keys):
        return
    rests_on_times = any(name for _, name in used)
    if rests_on_times and not any(keys <= shown for shown in figures.values()):
        show(times_behind, verdict.claim, used)
    anchors = list(figures)
    nearest_first = [*reversed(anchors[:earlier]), *anchors[earlier:]]
    verdict.figure = next((anchor for anchor in nearest_first if keys <= figures[anchor]), "")
