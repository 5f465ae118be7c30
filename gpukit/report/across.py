"""One page with every claim on each of several GPUs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpukit import files
from gpukit.errors import UsageError
from gpukit.report.export import reports_in
from gpukit.report.templating import render
from gpukit.results.claims import Verdict

UNDECIDED = ("not measured", "inconclusive")


@dataclass
class Claim:
    """This is one claim, with each GPU's verdict and the page that has it."""

    report: str
    text: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    pages: dict[str, str] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[str]:
        return [each.outcome for each in self.verdicts.values() if each.outcome not in UNDECIDED]

    @property
    def differs(self) -> bool:
        return len(set(self.outcomes)) > 1


def page(folders: Sequence[Path], home: Path) -> str:
    """Return the page, to lie in ``home``, for folders that each hold one GPU's reports."""
    runs = {folder: reports_in(folder) for folder in dict.fromkeys(folders)}
    gpus = {}
    for folder, reports in runs.items():
        if not reports:
            raise UsageError(f"{folder} holds no report. `gpukit run --out {folder}` writes them.")
        gpus[folder], *others = {each.machine.gpu for each in reports.values()}
        if others:
            raise UsageError(f"{folder} holds reports from several GPUs: give each its own folder.")
    counts = Counter(gpus.values())

    claims: dict[tuple[str, str], Claim] = {}
    indexes = {}
    for number, (folder, reports) in enumerate(runs.items(), start=1):
        gpu = gpus[folder] + (f" (run {number})" if counts[gpus[folder]] > 1 else "")
        indexes[gpu] = os.path.relpath(files.index_in(folder), home)
        for file, summary in reports.items():
            for verdict in summary.verdicts:
                key = summary.title or summary.name, verdict.claim
                claim = claims.setdefault(key, Claim(*key))
                claim.verdicts[gpu] = verdict
                claim.pages[gpu] = os.path.relpath(folder / file, home)
    alike = [claim for claim in claims.values() if not claim.differs]
    return render(
        "across.html",
        title="Do the claims hold on other GPUs?",
        indexes=indexes,
        differing=[claim for claim in claims.values() if claim.differs],
        undecided=[claim for claim in alike if len(claim.outcomes) < 2],
        agreeing=[claim for claim in alike if len(claim.outcomes) >= 2],
    )
